"""Trains examples/train_lm in bfloat16 and in each preset, and plots the losses with matplotlib."""

import argparse
import dataclasses
import importlib
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from timing import print_table

from ferrule.recipes import TRAINING_PRESETS

EXAMPLE = Path(__file__).parent.parent / "examples" / "train_lm"
FRAMEWORKS = {"PyTorch": "in_torch", "Flax": "in_flax"}
NO_TRANSFORM = dataclasses.replace(TRAINING_PRESETS["nvfp4-training"], hadamard=False)
RECIPES = {"bfloat16": None, **TRAINING_PRESETS, "nvfp4-training, no transform": NO_TRANSFORM}
WINDOW = 25


def run(module, steps, seeds):
    """By recipe, the mean curve of the training loss, and each seed's held-out loss."""
    train, found = importlib.import_module(module).train, {}
    for name, recipe in RECIPES.items():
        if (module, name) != ("in_flax", "fp8-delayed-training"):  # dot_general keeps no state.
            curves, losses = zip(*(train(recipe, steps, s) for s in range(seeds)), strict=True)
            found[name] = np.mean(curves, 0), np.array(losses)
    return found


def cells(runs, name):
    if name not in runs:
        return "", ""
    losses = runs[name][1]
    gaps = losses / runs["bfloat16"][1] - 1
    gap = f"{gaps.mean():+.1%}"
    if len(gaps) > 1:
        gap += f" ({gaps.min():+.1%} to {gaps.max():+.1%})"
    return f"{losses.mean():.4f}", gap if RECIPES[name] else ""


def plot(results, path):
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "ferrule"})
    figure, grid = plt.subplots(
        2, 2, figsize=(9, 5.5), layout="constrained", sharex=True, sharey="row"
    )
    for (framework, runs), (top, bottom) in zip(results.items(), grid.T, strict=True):
        means = {name: curve.reshape(-1, WINDOW).mean(1) for name, (curve, _) in runs.items()}
        for name, curve in means.items():
            steps, color = WINDOW * np.arange(1, len(curve) + 1), f"C{[*RECIPES].index(name)}"
            top.plot(steps, curve, color, label=name, linewidth=1)
            bottom.plot(steps, 100 * (curve / means["bfloat16"] - 1), color, linewidth=1)
        top.set(title=framework)
        bottom.set(xlabel="Step")
    grid[0, 0].set(ylabel="Training loss")
    grid[1, 0].set(ylabel="% above bfloat16")
    grid[0, 0].legend(frameon=False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=800, help=f"a multiple of {WINDOW}")
    parser.add_argument("--seeds", type=int, default=1, help="how many runs to average")
    parser.add_argument("--plot", type=Path, help="an SVG file to write")
    arguments = parser.parse_args()
    sys.path.insert(0, str(EXAMPLE))
    results = {
        name: run(module, arguments.steps, arguments.seeds) for name, module in FRAMEWORKS.items()
    }
    header = [title for name in FRAMEWORKS for title in (name, "Above bfloat16")]
    rows = [
        [name, *(c for runs in results.values() for c in cells(runs, name))] for name in RECIPES
    ]
    print_table(["Recipe", *header], rows)
    if arguments.plot:
        plot(results, arguments.plot)


if __name__ == "__main__":
    main()
