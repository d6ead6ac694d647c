"""transformers' `generate` on a generated Llama of 1.1 billion parameters: NVFP4 against bfloat16.

    python benchmarks/generate.py [--folder KEEPS_THE_MODELS] [--quick]

Each model runs in a process of its own, and they take turns. The speed is the best of the rounds,
without the first token. Memory is the process's peak, less what it held after the imports.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from timing import machine, print_table, verdict

#: TinyLlama's shape, and one for trying the script.
SIZES = {
    "vocab_size": (32000, 256),
    "hidden_size": (2048, 128),
    "intermediate_size": (5632, 256),
    "num_hidden_layers": (22, 2),
    "num_attention_heads": (32, 4),
    "num_key_value_heads": (4, 2),
}
PROMPT_TOKENS = 16


def write(folder, quick):
    import torch
    import transformers

    config = transformers.LlamaConfig(**{name: sizes[quick] for name, sizes in SIZES.items()})
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)


def memory(field):
    """In bytes. Unlike `ru_maxrss`, these fields do not start at the parent's."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(1024 * int(line.split()[1]) for line in lines if line.startswith(field))


def measure(folder, is_ferrule, recipe, tokens):
    import torch
    from transformers import LlamaForCausalLM

    import ferrule.models.loading

    imports, start = memory("VmRSS"), time.perf_counter()
    if is_ferrule:
        model = ferrule.from_pretrained(folder, recipe=recipe)
    else:
        model = LlamaForCausalLM.from_pretrained(folder)
    loading, times = time.perf_counter() - start, []

    def clock(input_ids, scores):
        times.append(time.perf_counter())
        return scores

    prompt = torch.arange(3, 3 + PROMPT_TOKENS)[None]
    for count in (2, tokens):  # The first run warms up.
        times.clear()
        model.generate(prompt, min_new_tokens=count, max_new_tokens=count, logits_processor=[clock])
    return (tokens - 1) / (times[-1] - times[0]), memory("VmHWM") - imports, loading


def in_a_process(function, *arguments):
    code = f"import generate, json; print(json.dumps(generate.{function.__name__}(*{arguments})))"
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=Path(__file__).parent, capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout.splitlines()[-1])


def compare(options, folder):
    plain, packed = folder / ("tiny" if options.quick else "llama"), folder / options.recipe
    if not (plain / "config.json").exists():
        in_a_process(write, str(plain), options.quick)
    command = ["quantize", plain, packed, "--recipe", options.recipe, "--overwrite"]
    subprocess.run([sys.executable, "-m", "ferrule", *command], check=True, capture_output=True)
    cases = {
        "bfloat16, in transformers": (plain, False, None),
        f"{options.recipe} files": (packed, True, None),
        f'recipe="{options.recipe}"': (plain, True, options.recipe),
    }
    runs = {name: [] for name in cases}
    for _ in range(options.rounds):
        for name, (source, *others) in cases.items():
            runs[name].append(in_a_process(measure, str(source), *others, options.tokens))
    rows, baseline = [], max(speed for speed, _, _ in next(iter(runs.values())))
    for name, (_, is_ferrule, _) in cases.items():
        speeds, peaks, loadings = zip(*runs[name], strict=True)
        files = sum(
            f.stat().st_size for f in (packed if is_ferrule else plain).glob("*.safetensors")
        )
        faster, share = max(speeds) / baseline, max(peaks) / files
        rows.append(
            [
                name,
                f"{min(loadings):.1f}",
                f"{max(speeds):.1f}",
                f"{faster:.2f}: {verdict(faster >= 2)}" if is_ferrule else "",
                f"{files / 1e6:.0f}",
                f"{max(peaks) / 1e6:.0f}",
                f"{share:.2f}: {verdict(share <= 1.2)}" if is_ferrule else "",
            ]
        )
    header = ["Model", "Loading, s", "Tokens/s", "Times faster (at least 2)", "Files, MB"]
    print_table([*header, "Peak, MB", "Of the files (at most 1.2)"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recipe", default="nvfp4")
    parser.add_argument("--tokens", type=int, default=32, help="how many to generate")
    parser.add_argument("--folder", type=Path, help="keeps the models for the next run")
    parser.add_argument("--rounds", type=int, help="by default 2")
    parser.add_argument("--quick", action="store_true", help="one round of a tiny model")
    options = parser.parse_args()
    options.rounds = options.rounds or (1 if options.quick else 2)
    print(f"{machine()}\n")
    with tempfile.TemporaryDirectory() as scratch:
        compare(options, (options.folder or Path(scratch)).absolute())


if __name__ == "__main__":
    main()
