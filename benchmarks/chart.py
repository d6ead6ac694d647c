"""Draws docs/performance.svg from the table of kernels in docs/performance.md. Needs matplotlib."""

import re
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

DOCS = Path(__file__).parent.parent / "docs"
LAYOUTS = ("rowwise", "colwise", "both")


def main():
    cell = r" [\d.]+ \((\d+)%\) \|"
    rows = re.findall(rf"^\| `([\w-]+)` \|{cell * 3}", (DOCS / "performance.md").read_text(), re.M)
    names, *shares = zip(*rows, strict=True)
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "ferrule"})
    figure, axes = plt.subplots(figsize=(9, 3.4), layout="constrained")
    places = np.arange(len(names))
    for index, (layout, column) in enumerate(zip(LAYOUTS, shares, strict=True)):
        axes.bar(places + 0.27 * (index - 1), list(map(int, column)), 0.27, label=layout)
    axes.set_xticks(places, names, rotation=30, ha="right")
    axes.set(ylabel="% of the limit", ylim=(0, 100), title="Quantizing bfloat16 8192 x 8192")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(ncols=3, frameon=False)
    figure.savefig(DOCS / "performance.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
