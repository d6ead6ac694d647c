"""Whole commands, start-up included: SmolLM2 against llm-compressor, and 10 GB against a copy.

    python benchmarks/checkpoint_commands.py small --rival PYTHON_WITH_LLMCOMPRESSOR
    python benchmarks/checkpoint_commands.py large [--folder ON_THE_DISK_TO_TEST]

The commands take turns, and each row is the best of the rounds. Ferrule and the copy both wait
until their output is on the disk; llm-compressor does not.
"""

import argparse
import compileall
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import checkpoint_rival
from timing import machine, print_table, verdict

FERRULE = [sys.executable, "-m", "ferrule"]
COPY = ["sh", "-c", 'cp -rL --reflink=never "$0" "$1" && sync "$1"/*']
LARGE_RECIPES = (["mxfp8"], ["fp8-block"], ["nvfp4", "--rule", "amax"])


def race(commands, out, rounds):
    """For each command that writes `out`: its best time in seconds, and its peak memory in MB."""
    results = dict.fromkeys(commands, (float("inf"), 0.0))
    for _ in range(rounds):
        for name, command in commands.items():
            os.sync()
            with tempfile.TemporaryFile("w+") as log:
                start = time.perf_counter()
                process = subprocess.Popen(command, stdout=log, stderr=log)
                _, process.returncode, usage = os.wait4(process.pid, 0)
                seconds = time.perf_counter() - start
                if process.returncode:
                    log.seek(0)
                    sys.exit(f"{name} failed:\n{log.read()}")
            best, peak = results[name]
            results[name] = min(best, seconds), max(peak, usage.ru_maxrss * 1024 / 1e6)
            shutil.rmtree(out)
    return results


def small(options, scratch):
    out, model = scratch / "out", checkpoint_rival.MODEL
    # Both get the same files, and llm-compressor is spared asking the hub about them.
    script = f"from ferrule.checkpoint.files.hub import fetch; print(fetch({model!r}).folder)"
    folder = subprocess.check_output([sys.executable, "-c", script], text=True).strip()

    def rows(recipe):
        commands = {"ours": [*FERRULE, "quantize", model, out, "--recipe", recipe]}
        if options.rival:
            commands["theirs"] = checkpoint_rival.command(options.rival, folder, out, recipe)
        results = race(commands, out, options.rounds)
        seconds, peak = results["ours"]
        rival = ["", "", "no --rival"]
        if options.rival:
            their_seconds, their_peak = results["theirs"]
            ratio = their_seconds / seconds
            rival = [
                f"{their_seconds:.2f}",
                f"{their_peak:.0f}",
                f"{ratio:.1f}: {verdict(ratio >= 10)}",
            ]
        return [recipe, f"{seconds:.2f}", f"{peak:.0f}: {verdict(peak < 300)}", *rival]

    header = ["Recipe", "Ferrule, s", "MB (under 300)", "llm-compressor, s", "MB"]
    print_table([*header, "Times faster (at least 10)"], map(rows, options.recipes))


def large(options, scratch):
    side = 1024 if options.quick else 32768
    model, out, size = scratch / "model", scratch / "out", 5 * 2 * side**2
    if shutil.disk_usage(scratch).free < 2.1 * size:
        sys.exit(f"{scratch} needs {2.1 * size / 1e9:.0f} GB free; choose another with --folder")
    generate(model, side)
    commands = {"copy": [*COPY, model, out], "cp": ["cp", "-r", "--reflink=never", model, out]}
    for recipe in LARGE_RECIPES:
        commands[" ".join(recipe)] = [*FERRULE, "quantize", model, out, "--recipe", *recipe]
    results = race(commands, out, options.rounds)
    copies = {"cp and sync": results.pop("copy")[0], "cp alone": results.pop("cp")[0]}
    copy_seconds = min(copies.values())
    rows = [
        [
            name,
            f"{seconds:.2f}",
            f"{seconds / copy_seconds:.2f}: {verdict(seconds <= 2 * copy_seconds)}",
            f"{peak:.0f}: {verdict(peak < 512)}",
        ]
        for name, (seconds, peak) in results.items()
    ]
    print_table(
        [f"{size / 1e9:.1f} GB", "Seconds", "Of the faster copy's (at most 2)", "MB (under 512)"],
        [*([name, f"{seconds:.2f}", "", ""] for name, seconds in copies.items()), *rows],
    )


def generate(folder, side):
    """Five shards of bfloat16: one is a single tensor of side x side, and the others hold 32."""
    # A child's peak memory starts at its parent's, so this process imports nothing large.
    script = (
        "import sys, numpy; x = numpy.random.default_rng(0).standard_normal(1 << 20, 'f4') / 50; "
        "sys.stdout.buffer.write((x.view('u4') >> 16).astype('u2').tobytes())"
    )
    values = subprocess.check_output([sys.executable, "-c", script])
    folder.mkdir()
    files = {}
    for shard in range(5):
        count, shape = (32, [side // 4, side // 8]) if shard else (1, [side, side])
        size, name = 2 * side**2 // count, f"model-{shard + 1:05}-of-00005.safetensors"
        header = {
            f"model.layers.{32 * shard + number}.mlp.down_proj.weight": {
                "dtype": "BF16",
                "shape": shape,
                "data_offsets": [number * size, (number + 1) * size],
            }
            for number in range(count)
        }
        files |= dict.fromkeys(header, name)
        text = json.dumps(header).encode()
        with (folder / name).open("wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            for _ in range(count * size // len(values)):
                file.write(values)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "dtype": "bfloat16"}))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("size", choices=["small", "large"])
    parser.add_argument("--rival", metavar="PYTHON", help="a Python that has llmcompressor")
    parser.add_argument("--recipes", nargs="+", default=["mxfp8", "nvfp4"], help="for small")
    parser.add_argument("--folder", help="where to write; by default the temporary folder")
    parser.add_argument("--rounds", type=int, help="by default 3 for small and 2 for large")
    parser.add_argument("--quick", action="store_true", help="one round, and 10 MB for 10 GB")
    options = parser.parse_args()
    options.rounds = options.rounds or (1 if options.quick else 3 if options.size == "small" else 2)
    print(f"{machine()}\n")
    # pip compiles what it installs, llm-compressor included; a source tree may not be.
    compileall.compile_dir(Path(importlib.util.find_spec("ferrule").origin).parent, quiet=1)
    with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
        (small if options.size == "small" else large)(options, Path(scratch))


if __name__ == "__main__":
    main()
