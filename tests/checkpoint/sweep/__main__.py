"""Quantizes a tiny model of every architecture of transformers, and loads the result there.

Prints a line for each as it goes, and then the counts. Exits with 1 if one is wrong, or fails to
load without a warning, or if too few of the causal language models are right. The real models are
downloaded, and DETR needs timm.
"""

import argparse
import gc
import multiprocessing
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

import torch
import transformers

from ferrule.checkpoint.files import hub
from tests.checkpoint.sweep import tiny
from tests.checkpoint.sweep.verdicts import FAULTS, Verdict, describe, judge

REAL = {"facebook/detr-resnet-50": "DetrForObjectDetection", "facebook/dinov2-small": "Dinov2Model"}
CAUSAL = "causal language models"
LEAST_RIGHT = 0.9


def examine(name, options, folder):
    try:
        if name in REAL:
            cls, original = getattr(transformers, REAL[name]), hub.fetch(name).folder
        else:
            model = tiny.build(name)
            cls, original = type(model), folder / "original"
            model.save_pretrained(original)
    except Exception as error:
        return Verdict("fails" if name in REAL else "unbuilt", describe(error))
    verdict = judge(cls, original, folder, **options)
    is_excused = verdict.outcome == "unbuilt"
    return verdict._replace(outcome="fails") if is_excused and name in REAL else verdict


def in_child(name, options, seconds):
    """A fork has the imports done, and a model that hangs or crashes takes only it down."""

    def work():
        sys.stdout = sys.stderr
        sender.send(examine(name, options, Path(folder)))

    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    with tempfile.TemporaryDirectory() as folder:
        child = context.Process(target=work)
        child.start()
        multiprocessing.connection.wait([receiver, child.sentinel], seconds)
        if receiver.poll():
            verdict = receiver.recv()
        else:
            was_built = name in REAL or Path(folder, "quantized").exists()
            verdict = Verdict("fails" if was_built else "unbuilt", "it crashed or ran out of time")
        child.kill()
        child.join()
    return verdict


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.checkpoint.sweep", description=__doc__)
    parser.add_argument("names", nargs="*", help="model types, or real models; by default all")
    parser.add_argument("--recipe", default="nvfp4")
    parser.add_argument("--dialect")
    parser.add_argument("--causal", action="store_true", help=f"only the {CAUSAL}")
    parser.add_argument("--seconds", type=float, default=120, help="the limit for each model")
    arguments = parser.parse_args()
    options = {"recipe": arguments.recipe, "dialect": arguments.dialect}
    everything = [*tiny.CAUSAL] if arguments.causal else [*tiny.architectures(), *REAL]
    torch.set_num_threads(1)  # A pool of threads does not survive a fork.
    with tempfile.TemporaryDirectory() as folder:
        examine("llama", options, Path(folder))  # Imports what every child needs.
    gc.freeze()
    counts = defaultdict(Counter)
    for name in arguments.names or everything:
        verdict = in_child(name, options, arguments.seconds)
        print(name, *verdict, sep="\t", flush=True)
        kind = CAUSAL if name in tiny.CAUSAL else "real models" if name in REAL else "others"
        counts[kind][verdict.outcome] += 1
    for kind, outcomes in counts.items():
        print(f"{kind}: " + ", ".join(f"{n} {outcome}" for outcome, n in outcomes.most_common()))
    causal = counts[CAUSAL]
    is_short = causal["right"] < LEAST_RIGHT * (causal.total() - causal["unbuilt"])
    has_faults = any(outcomes[fault] for outcomes in counts.values() for fault in FAULTS)
    return 1 if has_faults or (is_short and not arguments.names) else 0


if __name__ == "__main__":
    sys.exit(main())
