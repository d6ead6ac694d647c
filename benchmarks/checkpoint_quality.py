"""KL divergence of quantized SmolLM2 from its original: each recipe and rule, and llm-compressor.

    python benchmarks/checkpoint_quality.py --rival PYTHON_WITH_LLMCOMPRESSOR

transformers loads and expands every checkpoint, and then computes in float32. The text is the
Python language reference that comes with Python. Each row takes about a minute of one core.
"""

import argparse
import hashlib
import subprocess
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import calibration_rival
import checkpoint_rival
import torch
import transformers
from huggingface_hub import snapshot_download
from timing import print_table, verdict
from torch.nn.functional import kl_div

import ferrule
from ferrule.checkpoint.conversion.defaults import NAMED_FORMATS, RULES

WINDOW = 512
REFERENCE = "\n".join(dict.fromkeys(" ".join(topics[name].split()) for name in sorted(topics)))


def windows(folder, count, text=REFERENCE):
    """Passages spread evenly over the text."""
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(text).input_ids
    starts = range(0, len(tokens) - WINDOW, len(tokens) // count)[:count]
    return [torch.tensor([tokens[start : start + WINDOW]]) for start in starts]


def load(folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    groups = [*getattr(config, "quantization_config", {}).get("config_groups", {}).values()]
    # That option knows only one format, and quantizes no activations.
    if len(groups) == 1 and not groups[0].get("input_activations"):
        config.quantization_config["dequantize"] = True
    elif groups:  # Without it, FP4 is expanded to bfloat16 whatever the model's type.
        config.dtype = torch.bfloat16
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, config=config)
    model(torch.tensor([[0]]))  # Otherwise the first call expands the weights.
    return torch.nn.Module.float(model).requires_grad_(False)


class Judge:
    def __init__(self, original, passages):
        self._passages = passages
        self._expected = [*self._log_probabilities(load(original))]
        self._known = {}

    def divergences(self, folder):
        """The mean over the tokens of each passage. Equal weights are judged once."""
        model, digest = load(folder), hashlib.sha256()
        for parameter in model.parameters():
            digest.update((parameter + 0.0).numpy())  # Adding zero makes -0 and 0 alike.
        if digest.digest() not in self._known:
            pairs = zip(self._log_probabilities(model), self._expected, strict=True)
            self._known[digest.digest()] = torch.stack(
                [kl_div(q, p, reduction="batchmean", log_target=True) for q, p in pairs]
            )
        return self._known[digest.digest()]

    def _log_probabilities(self, model):
        for passage in self._passages:
            yield model(passage, use_cache=False).logits[0].log_softmax(-1)


def rows(recipe, options, original, measure):
    theirs = None
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "model")
        if options.rival:
            command = checkpoint_rival.command(options.rival, original, folder, recipe)
            subprocess.run(command, check=True, capture_output=True)
            theirs = measure(folder)
            yield recipe, "llm-compressor", "", f"{theirs.mean():.5f}", "", ""
        default = theirs
        if options.rival and recipe == "nvfp4" and not options.quick:
            searched = Path(scratch, "searched")
            command = calibration_rival.command(options.rival, original, searched, "nvfp4-mse")
            subprocess.run(command, check=True, capture_output=True)
            theirs = measure(searched)
            yield recipe, "llm-compressor, `nvfp4_expanded_mse`", "", f"{theirs.mean():.5f}", "", ""
        rules = RULES[NAMED_FORMATS[recipe]] or (None,)
        for rule in rules[: 1 if options.quick else None]:
            report = ferrule.checkpoint.quantize(
                original, folder, recipe, rule=rule, overwrite=True
            )
            ours = measure(folder)
            ratio = target = ""
            if theirs is not None:
                spread = (ours - theirs).std() / len(ours) ** 0.5 / theirs.mean()
                ratio = f"{ours.mean() / theirs.mean():.3f} ± {spread:.3f}"
                met = verdict(ours.mean() <= theirs.mean())
                target = f"at most 1: {met}" if rule == rules[0] else ""
                if target and recipe == "nvfp4":
                    met = verdict(ours.mean() <= 0.9 * default.mean())
                    target += f"; at most 0.9 of its default's: {met}"
            name = f"Ferrule, `{rule}`" if rule else "Ferrule"
            yield recipe, name, f"{report.snr_db:.2f}", f"{ours.mean():.5f}", ratio, target


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rival", metavar="PYTHON", help="a Python that has llmcompressor")
    parser.add_argument("--recipes", nargs="+", choices=NAMED_FORMATS, default=[*NAMED_FORMATS])
    parser.add_argument("--quick", action="store_true", help="two passages, default rules")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    files = ["*.json", "*.txt", "model.safetensors"]
    original = snapshot_download(checkpoint_rival.MODEL, allow_patterns=files)
    passages = windows(original, 2 if options.quick else 20)
    measure = Judge(original, passages).divergences
    print(f"{checkpoint_rival.MODEL}, {len(passages) * WINDOW:,} tokens\n")
    print_table(
        ["Recipe", "Tool", "Signal-to-noise, dB", "KL", "Of llm-compressor's", "Target"],
        (row for recipe in options.recipes for row in rows(recipe, options, original, measure)),
    )


if __name__ == "__main__":
    main()
