"""`checkpoint.open`."""

import numpy as np
import pytest

import ferrule
from ferrule import checkpoint
from tests.checkpoint.support import (
    BF16,
    LLAMA,
    NORM,
    RECIPES,
    UP,
    decode,
    layer,
    load,
    noise,
    save,
)
from tests.support import need


@pytest.mark.parametrize("framework", ["numpy", "torch", "jax", "paddle"])
@pytest.mark.parametrize(
    ("recipe", "dialect"), [*((r, "compressed-tensors") for r in RECIPES), ("nvfp4", "modelopt")]
)
def test_weights_come_as_quantized_objects_of_the_framework(tmp_path, framework, recipe, dialect):
    need(framework)
    source = save(tmp_path / "source", layer(), LLAMA, shards=2)
    checkpoint.quantize(source, tmp_path / "out", recipe, dialect=dialect)

    with checkpoint.open(tmp_path / "out", framework) as weights:
        quantized, norm = weights[UP], weights[NORM]

    values = quantized.dequantize("float32")
    assert isinstance(quantized, ferrule.Quantized)
    assert type(values) is type(norm) is type(ferrule.to(np.ones(1, np.float32), framework))
    np.testing.assert_array_equal(ferrule.to(values, "numpy"), decode(load(tmp_path / "out"), UP))
    assert ferrule.to(norm, "numpy").tobytes() == layer()[NORM].tobytes()
    assert (quantized.shape, quantized.dtype.name) == ((256, 128), "bfloat16")


def test_it_is_a_mapping_of_the_unquantized_names(tmp_path):
    checkpoint.quantize(save(tmp_path / "source", layer(), LLAMA), tmp_path / "out", "nvfp4")

    weights = checkpoint.open(tmp_path / "out")

    assert sorted(weights) == sorted(layer())
    assert weights.config["model_type"] == "llama"
    assert weights[NORM].dtype == BF16
    assert weights.get(f"{UP}_scale") is None
    with pytest.raises(ferrule.Error, match="unknown framework 'tensorflow'"):
        checkpoint.open(tmp_path / "out", "tensorflow")


def test_gpt_oss_experts_come_as_they_are_stored(tmp_path):
    name = "model.layers.0.mlp.experts.down_proj"
    source = save(tmp_path / "source", {name: noise(2, 64, 96)})
    checkpoint.quantize(source, tmp_path / "out", "mxfp4", dialect="mxfp4")

    values = checkpoint.open(tmp_path / "out")[name].dequantize("float32")

    np.testing.assert_array_equal(values, decode(load(tmp_path / "out"), name).swapaxes(1, 2))
