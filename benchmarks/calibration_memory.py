"""The peak memory of `ferrule quantize --calibrate --text`, as a model's depth doubles."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import checkpoint_quality
import checkpoint_rival
import torch
import transformers
from checkpoint_commands import race
from timing import print_table, verdict


def write_model(folder, layers):
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint_rival.MODEL)
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=1024,
        intermediate_size=2816,
        num_hidden_layers=layers,
        num_attention_heads=16,
        tie_word_embeddings=True,
    )
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(
        folder
    )
    tokenizer.save_pretrained(folder)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--tokens", default="1024")
    parser.add_argument("--write", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.write:
        write_model(options.write, options.layers)
        return
    with tempfile.TemporaryDirectory() as scratch:
        text, out, commands = Path(scratch, "text.txt"), Path(scratch, "out"), {}
        text.write_text(checkpoint_quality.REFERENCE)
        for layers in (options.layers, 2 * options.layers):
            # In another process, because a child inherits this one's peak.
            model = Path(scratch, str(layers))
            subprocess.run(
                [sys.executable, __file__, f"--layers={layers}", f"--write={model}"], check=True
            )
            flags = ["--recipe=nvfp4", "--calibrate", "--text", text, "--tokens", options.tokens]
            commands[layers] = [sys.executable, "-m", "ferrule", "quantize", model, out, *flags]
        peaks = {layers: peak for layers, (_, peak) in race(commands, out, 1).items()}
    print_table(("Layers", "Peak, MB"), ((layers, f"{peak:.0f}") for layers, peak in peaks.items()))
    growth = peaks[2 * options.layers] / peaks[options.layers] - 1
    print(f"It grows by {growth:.1%}; under 10%: {verdict(growth < 0.1)}")


if __name__ == "__main__":
    main()
