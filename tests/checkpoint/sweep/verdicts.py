"""Whether transformers holds the values that a quantized checkpoint stands for."""

import re
from typing import NamedTuple

import torch

from ferrule import CheckpointError, checkpoint

TOKENS = torch.arange(3, 19).reshape(1, -1)
#: FP4 is off by 0.12 at most. A weight that is random, transposed or unscaled is off by 1 or more.
QUANTIZATION_ERROR = 0.2
#: Expanding in another order, or through bfloat16.
ROUNDING_ERROR = 0.01
OUTPUT_ERROR = 0.05
FAULTS = ("fails", "wrong")
_LLAMA4_EXPERT = re.compile(r"(.*\.feed_forward\.experts)\.0\.gate_proj\.weight")


class Verdict(NamedTuple):
    #: right, refused, warned, fails (with an error), wrong (silently), or unbuilt.
    outcome: str
    detail: str = ""


class WrongError(Exception):
    pass


def load(cls, folder):
    config = cls.config_class.from_pretrained(folder)
    if getattr(config, "quantization_config", {}).get("quant_method") == "mxfp4":
        config.quantization_config["dequantize"] = True  # Or it would download kernels.
    model, problems = cls.from_pretrained(folder, config=config, output_loading_info=True)
    return model, set(problems["missing_keys"])


def judge(cls, original, folder, recipe, **options):
    """Quantizes the checkpoint `original` into `folder`, and loads the result as `cls`."""
    try:
        report = checkpoint.quantize(original, folder / "quantized", recipe, **options)
    except CheckpointError as error:
        return Verdict("refused", str(error))
    try:
        compared = _compare(cls, original, folder)
    except _UnbuiltError as error:
        return Verdict("unbuilt", describe(error.__cause__))
    except Exception as error:
        warnings = [text for text in report.warnings if text.startswith("transformers would")]
        if warnings and "transformers" not in report.loads_in:
            return Verdict("warned", warnings[0])
        return Verdict("wrong" if isinstance(error, WrongError) else "fails", describe(error))
    if "transformers" not in report.loads_in:
        return Verdict("right", f"{compared}, despite a warning")
    return Verdict("right", compared)


def describe(error):
    return f"{type(error).__name__}: {' '.join(str(error).split()):.240}"


class _UnbuiltError(Exception):
    """transformers cannot load even the original."""


@torch.no_grad()
def _compare(cls, original, folder):
    """Says what it compared. The original vouches for `dequantize`, and that for the loader."""
    try:
        before, absent = load(cls, original)
    except Exception as error:
        raise _UnbuiltError from error
    checkpoint.dequantize(folder / "quantized", folder / "plain", before.dtype)
    plain, _ = load(cls, folder / "plain")
    _require_near(_weights(plain), _weights(before), absent, QUANTIZATION_ERROR, "dequantized")
    loaded, _ = load(cls, folder / "quantized")
    try:
        expected = _output(plain)
    except Exception:  # It needs other inputs, or its shrunk sizes disagree.
        expected = None
    if expected is not None:
        actual = _output(loaded)
    elif hasattr(loaded, "ct_decompress_hook"):
        loaded.hf_quantizer.compressor.decompress_model(loaded)
    _require_near(_weights(loaded), _weights(plain), absent, ROUNDING_ERROR, "loaded")
    if expected is None or absent or not expected.isfinite().all():
        return "weights"
    if not distance(actual, expected) <= OUTPUT_ERROR:
        raise WrongError(f"the output is off by {distance(actual, expected):.2g}")
    return "weights and output"


def _output(model):
    torch.manual_seed(0)
    if model.main_input_name == "pixel_values":
        size = getattr(model.config, "image_size", 64)
        inputs = {"pixel_values": torch.randn(1, 3, min(size, 224), min(size, 224)).to(model.dtype)}
    else:
        inputs = {"input_ids": TOKENS}
        if model.config.is_encoder_decoder:
            inputs["decoder_input_ids"] = TOKENS
    return model(**inputs)[0].float()


def _weights(model):
    """Its state, with Llama 4's experts stacked, which they are not in a quantized model."""
    state = model.state_dict()
    for match in filter(None, map(_LLAMA4_EXPERT.fullmatch, [*state])):
        experts = model.get_submodule(match[1])
        if model.config.model_type.startswith("llama4"):
            fused = [torch.cat([e.gate_proj.weight, e.up_proj.weight]).T for e in experts]
            state[f"{match[1]}.gate_up_proj"] = torch.stack(fused)
            state[f"{match[1]}.down_proj"] = torch.stack([e.down_proj.weight.T for e in experts])
    return state


def _require_near(actual, expected, absent, limit, what):
    for name, tensor in expected.items():
        if name in absent or not tensor.isfinite().all():
            continue
        if name not in actual or actual[name].shape != tensor.shape:
            raise WrongError(f"{name} is missing or misshapen when {what}")
        if not distance(actual[name], tensor) <= limit:
            raise WrongError(f"{name} is off by {distance(actual[name], tensor):.2g} when {what}")


@torch.no_grad()
def distance(actual, expected):
    return float((actual.float() - expected.float()).norm() / (expected.float().norm() + 1e-30))
