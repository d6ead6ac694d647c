"""Packed modules on their own, with no transformers model around them."""

import copy
import pickle

import numpy as np
import pytest

import ferrule
from tests.support import need

torch = need("torch")

from ferrule.nn.packed import pack  # noqa: E402
from ferrule.nn.parts import Packed, Part  # noqa: E402


class Doubled(torch.nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def packed(cls=torch.nn.Linear):
    torch.manual_seed(0)
    layer = cls(64, 32)
    q = ferrule.quantize(layer.weight.detach(), "nvfp4")
    pack(layer, {"weight": Packed((Part(q),))})
    return layer, q.dequantize()


def test_a_subclass_keeps_its_own_forward():
    layer, values = packed(Doubled)
    x = torch.randn(3, 64)

    torch.testing.assert_close(layer(x), 2 * (x @ values.T + layer.bias))
    assert isinstance(layer, Doubled) and "nvfp4" in repr(layer)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_code_that_reads_the_weight_gets_its_values(mode):
    layer, values = packed()
    x = torch.randn(3, 64)

    with mode():
        assert (layer.weight.shape, layer.weight.dtype) == ((32, 64), torch.float32)
        torch.testing.assert_close(x @ layer.weight.T, x @ values.T)
        assert torch.equal(layer.weight.chunk(2)[1].reshape(-1) + 0, values[16:].reshape(-1))
        assert torch.equal(layer.weight.to(torch.float16).add_(1), values.half() + 1)
    assert layer.half().weight.dtype == torch.float16


def test_the_weight_leaves_torch_with_its_values():
    layer, values = packed()

    def pickled(tensor):
        return pickle.loads(pickle.dumps(tensor))

    ways = [np.from_dlpack, torch.from_dlpack, np.asarray, copy.deepcopy, pickled]
    for way in (*ways, lambda w: w.detach().cpu().numpy(), lambda w: w.tolist()):
        np.testing.assert_array_equal(way(layer.weight), values)
        np.testing.assert_array_equal(way(layer.weight.T[3]), values[:, 3])
    with pytest.raises(ValueError, match="read-only"):
        layer.weight.numpy()[0] = 0


@pytest.mark.parametrize(
    "statement",
    [
        "layer.weight.data += 1",
        "layer.weight.data = values",
        "layer.weight[0].zero_()",
        "layer.weight.detach().T.copy_(values.T)",
        "torch.add(values, 1, out=layer.weight)",
        "layer.weight = torch.nn.Parameter(values)",
        "layer.weight.requires_grad_()",
        "layer.weight.requires_grad = True",
    ],
)
def test_no_write_to_the_weight_is_silently_lost(statement):
    layer, values = packed()

    with pytest.raises(ferrule.Error, match="cannot be changed or trained"):
        exec(statement, {"layer": layer, "values": values, "torch": torch})


def test_even_a_cast_of_every_tensor_spares_codes_and_scales():
    layer, values = packed()

    layer.type(torch.float16).float()

    assert torch.equal(layer.weight, values)
