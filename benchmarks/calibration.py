"""Calibrated checkpoints beside llm-compressor's: their KL divergence, and the time to make them.

    python benchmarks/calibration.py --rival PYTHON_WITH_LLMCOMPRESSOR --folder KEEPS_THE_RESULTS

Both tools get the same tokens, which the model wrote. Stock transformers loads each checkpoint, and
it is judged on two other texts that come with Python: the language reference, and source code.
Times are of whole commands. What `--folder` has is not made again, as all rows take an hour.
"""

import argparse
import functools
import inspect
import json
import random
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path

import calibration_rival
import checkpoint_quality
import checkpoint_rival
import torch
import transformers
from timing import machine, print_table, verdict

from ferrule import checkpoint
from ferrule.checkpoint.conversion.calibration import TOKENS
from ferrule.checkpoint.files.source import open_source
from ferrule.checkpoint.model.families import fused_group
from ferrule.models import text

BITS = 5.5
CALIBRATE = ["--calibrate", "--recipe"]
#: The flags of each of Ferrule's rows.
OURS = {
    "nvfp4-data-free": ["--recipe", "nvfp4"],
    "nvfp4": [*CALIBRATE, "nvfp4"],
    "mxfp4": [*CALIBRATE, "mxfp4"],
    "budget": [*CALIBRATE, "nvfp4", "--bits", BITS],
    "random-budget": [*CALIBRATE, "nvfp4"],
    "w4a4": [*CALIBRATE, "nvfp4", "--dynamic-activations"],
}
ROWS = (
    *("nvfp4-data-free", "nvfp4-gptq", "nvfp4-gptq-imatrix", "nvfp4", "mxfp4-gptq", "mxfp4"),
    *("budget", "random-budget", "w4a4-gptq", "w4a4"),
)
#: A row's KL divergence is to be at most this share of another's.
TARGETS = [
    ("nvfp4", "nvfp4-gptq-imatrix", 0.8),
    ("mxfp4", "mxfp4-gptq", 0.75),
    ("budget", "nvfp4", 0.6),
    ("budget", "random-budget", 1),
    ("w4a4", "w4a4-gptq", 1),
]


def write_text(original, folder):
    """As a file for Ferrule, and for the rival as the tokens that Ferrule reads from it."""
    if (folder / "tokens.pt").exists():
        return
    tokenizer = transformers.AutoTokenizer.from_pretrained(original)
    model = checkpoint_quality.load(original)
    windows = text.write(model, tokenizer, TOKENS, text.LENGTH, text.CALIBRATION_SEED)
    (folder / "text.txt").write_text("".join(tokenizer.batch_decode(windows)).replace("\0", ""))
    torch.save(text.read(folder / "text.txt", tokenizer, TOKENS), folder / "tokens.pt")


def random_choice(original, folder):
    """Flags that keep fused groups in FP8, in a random order, while they fit the budget."""
    plan = functools.partial(checkpoint.quantize, original, folder / "plan", dry_run=True)
    narrow, wide = plan("nvfp4"), plan("fp8-channel")
    groups = defaultdict(list)
    for before, after in zip(narrow.tensors, wide.tensors, strict=True):
        if before.action == "quantized":
            group = fused_group(before.name.removesuffix(".weight"))
            groups[group].append((before.name, before.bytes_after, after.bytes_after))
    size = sum(before for group in groups.values() for _, before, _ in group)
    left, flags = size * (BITS / narrow.bits - 1), []
    for group in random.Random(0).sample([*groups.values()], len(groups)):
        if (added := sum(after - before for _, before, after in group)) <= left:
            left -= added
            flags += [f"--recipe-for={name}=fp8-channel" for name, _, _ in group]
    return flags


def command(row, original, options):
    folder = options.folder
    if row not in OURS:
        arguments = original, folder / row, row, folder / "tokens.pt"
        return calibration_rival.command(options.rival, *arguments)
    flags = [*OURS[row], *(random_choice(original, folder) if row == "random-budget" else [])]
    flags += ["--text", folder / "text.txt"] if "--calibrate" in flags else []
    return [sys.executable, "-m", "ferrule", "quantize", original, folder / row, *map(str, flags)]


def make(row, original, options):
    start = time.perf_counter()
    done = subprocess.run(command(row, original, options), capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{row} failed:\n{done.stderr[-4000:]}")
    return time.perf_counter() - start


def remembered(path, measure):
    if not path.exists():
        path.write_text(json.dumps(measure()))
    return json.loads(path.read_text())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rival", metavar="PYTHON", help="a Python that has llmcompressor")
    parser.add_argument("--folder", type=Path, required=True)
    parser.add_argument("--model", default=checkpoint_rival.MODEL)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS)
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    folder, original = options.folder, open_source(options.model).folder
    folder.mkdir(parents=True, exist_ok=True)
    write_text(original, folder)
    code = inspect.getsource(argparse) + inspect.getsource(subprocess)
    texts = {"reference": checkpoint_quality.REFERENCE, "code": code}

    @functools.cache
    def judge(name):
        passages = checkpoint_quality.windows(original, 20, texts[name])
        return checkpoint_quality.Judge(original, passages)

    def divergences(row):
        return [judge(name).divergences(folder / row).tolist() for name in texts]

    seconds, found = {}, {}

    def rows():
        for row in (row for row in options.rows if options.rival or row in OURS):
            making = functools.partial(make, row, original, options)
            seconds[row] = remembered(folder / f"{row}.seconds", making)
            judging = functools.partial(divergences, row)
            found[row] = torch.tensor(remembered(folder / f"{row}.kl", judging))
            cells = (f"{kl.mean():.4f} ± {kl.std() / len(kl) ** 0.5:.4f}" for kl in found[row])
            yield row, "Ferrule" if row in OURS else "llm-compressor", f"{seconds[row]:.0f}", *cells

    def targets():
        for row, other, most in TARGETS:
            if row in found and other in found:
                shares = (found[row].mean(1) / found[other].mean(1)).tolist()
                yield row, other, most, *(f"{s:.2f}: {verdict(s <= most)}" for s in shares)
        for row, other in ((row, f"{row}-gptq") for row in ("nvfp4", "mxfp4")):
            if row in seconds and other in seconds:
                share = seconds[row] / seconds[other]
                yield f"{row}, time", other, 1, f"{share:.2f}: {verdict(share <= 1)}", ""

    print(f"{options.model} on {machine()}\n")
    print_table(("Row", "Tool", "Seconds", *(f"KL on the {name}" for name in texts)), rows())
    print_table(("Row", "Against", "At most", *texts), targets())


if __name__ == "__main__":
    main()
