"""Each family and dialect: the logits of the dequantized model, and the same bytes saved again."""

import math

import pytest

import ferrule
from ferrule import checkpoint
from tests.models.support import (
    FAMILIES,
    bytes_of,
    config_of,
    dequantized,
    error,
    load,
    logits,
    packed_values,
)

CT = "compressed-tensors"
FORMS = [
    *((recipe, CT) for recipe in ("fp8", "fp8-channel", "fp8-block", "mxfp8", "mxfp4", "nvfp4")),
    ("nvfp4", "modelopt"),
    ("fp8-block", "fp8"),
    ("mxfp8", "mxfp8"),
]
EVERY_FORM = ("llama", "qwen3_moe", "llama4")
STACKED = ("qwen3_5", "qwen3_vl", "gemma4", "granite")
OTHERS = ("tied", "mixtral", "llava", "gemma3", "bert", "t5", "falcon", "mamba", "gpt_oss")
CASES = [
    *((family, *form) for family in EVERY_FORM for form in FORMS),
    *((family, *form) for family in STACKED for form in FORMS[-4:]),
    *((family, "nvfp4", CT) for family in OTHERS),
    ("gpt_oss", "mxfp4", "mxfp4"),
]


@pytest.mark.parametrize(("family", "recipe", "dialect"), CASES)
def test_it_stays_packed_has_the_dequantized_logits_and_saves_the_same_bytes(
    quantized, tmp_path, family, recipe, dialect
):
    # For transformers' sake, the converter would leave some families' experts unquantized.
    folder = quantized(family, recipe, dialect=dialect, servers_only=True)
    stored = [w for w in checkpoint.open(folder).values() if isinstance(w, ferrule.Quantized)]

    model = load(folder, quantize_activations=False)
    report = ferrule.save_pretrained(model, tmp_path / "saved")

    assert not [warning for warning in report.warnings if "in the source" in warning]
    assert type(model).__name__ == FAMILIES[family][0]
    assert packed_values(model) == sum(math.prod(weight.shape) for weight in stored)
    if family != "gpt_oss" or dialect == "mxfp4":
        assert not [n for n, p in model.named_parameters() if "experts" in n and p.ndim == 3]
    assert error(logits(model), logits(dequantized(folder, tmp_path))) < 1e-4
    assert bytes_of(tmp_path / "saved") == bytes_of(folder)
    saved, source = config_of(tmp_path / "saved"), config_of(folder)
    assert saved["quantization_config"] == source["quantization_config"]
