"""torchao as an outside oracle, and the exchange of its tensors."""

import ml_dtypes
import numpy as np
import pytest

import ferrule
from ferrule import Quantized
from ferrule.recipes import MX, NVFP4
from tests.quant.cases import assert_same_values, normal, put
from tests.quant.vectors import SIDES, assert_same_bits, host
from tests.support import need

torch = need("torch")
mx = need("torchao.prototype.mx_formats.mx_tensor")
nvfp4 = need("torchao.prototype.mx_formats.nvfp4_tensor")

ELEMENTS = {
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
    "e2m3": "fp6_e2m3",
    "e3m2": "fp6_e3m2",
    "e2m1": torch.float4_e2m1fn_x2,
}
RULES = {"floor": mx.ScaleCalculationMode.FLOOR, "up": mx.ScaleCalculationMode.RCEIL}


def sample(shape, dtype=np.float32, seed=0):
    sizes = 2.0 ** np.random.default_rng(seed).integers(-3, 3, (*shape[:-1], 1))
    return put((normal(shape, seed=seed) * sizes).astype(dtype), "torch")


@pytest.mark.parametrize("element", ELEMENTS)
@pytest.mark.parametrize("rule", RULES)
def test_mx_equals_torchaos(element, rule):
    for seed, dtype in enumerate((np.float32, ml_dtypes.bfloat16)):
        x = sample((130, 160), dtype, seed) * 2.0 ** (40 * seed - 20)
        theirs = mx.MXTensor.to_mx(x, ELEMENTS[element], 32, RULES[rule], is_swizzled_scales=True)
        ours = ferrule.quantize(x, MX(element, rule), scale_layout="swizzled")
        assert_same_bits(host(ours.data), host(theirs.qdata))
        assert_same_bits(host(ours.scale), host(theirs.scale).ravel())


def test_nvfp4_equals_torchaos_away_from_ties():
    x = sample((130, 160))
    theirs = nvfp4.NVFP4Tensor.to_nvfp4(x, per_tensor_scale=x.abs().max() / 2688)
    ours = ferrule.quantize(x, "nvfp4")
    assert_same_bits(host(ours.scale), host(theirs.scale))
    assert_same_bits(host(ours.data), host(theirs.qdata))


def their_tensors(x, swizzled):
    for element in ELEMENTS.values():
        yield mx.MXTensor.to_mx(x, element, is_swizzled_scales=swizzled)
    for factor in (None, x.abs().max() / 2688):
        yield nvfp4.NVFP4Tensor.to_nvfp4(x, 16, factor, is_swizzled_scales=swizzled)


@pytest.mark.parametrize("swizzled", [False, True])
@pytest.mark.parametrize("shape", [(130, 96), (2, 128, 64)])
def test_from_torchao_and_back(shape, swizzled):
    for made in their_tensors(sample(shape), swizzled):
        for theirs in (made, made.t()) if len(shape) == 2 else (made,):
            q = Quantized.from_torchao(theirs)
            assert q.layout == ("rowwise" if theirs is made else "colwise")
            assert_same_values(q.dequantize(), theirs.dequantize().numpy())
            again = q.to_torchao()
            assert (type(again), again.shape, again.dtype) == (type(made), theirs.shape, made.dtype)
            assert again.is_swizzled_scales == swizzled
            assert_same_bits(host(again.scale), host(theirs.scale))
            assert_same_bits(host(again.qdata), host(theirs.qdata))
            if theirs is made:
                assert again.qdata.data_ptr() == q.data.data_ptr() == made.qdata.data_ptr()


@pytest.mark.parametrize("recipe", ["mxfp8", "mxfp6", "mxfp4", "nvfp4", NVFP4((16, 16))], ids=str)
@pytest.mark.parametrize("scale_layout", ["compact", "padded", "swizzled"])
def test_torchao_reads_ours(recipe, scale_layout):
    cases = [(sample((160, 96)), side) for side in SIDES] + [(sample((2, 32, 64)), "rowwise")]
    for x, side in cases:
        q = ferrule.quantize(x, recipe, side, scale_layout)
        # torchao multiplies NVFP4's two scales in another order.
        tolerance = 0 if q.amax is None else 4e-7
        torch.testing.assert_close(
            q.to_torchao().dequantize(), q.dequantize(), rtol=tolerance, atol=0
        )


def test_experts_keep_a_scale_each():
    x = sample((2, 32, 64)).float() * torch.tensor([1, 100])[:, None, None]
    scales = x.abs().amax((1, 2), keepdim=True) / 2688
    experts = nvfp4.NVFP4Tensor.to_nvfp4(x, per_tensor_scale=scales)

    q = Quantized.from_torchao(experts)

    torch.testing.assert_close(q.dequantize(), experts.dequantize(), rtol=1e-6, atol=0)
    torch.testing.assert_close(q.to_torchao().dequantize(), experts.dequantize(), rtol=0, atol=0)


def test_what_has_no_counterpart_is_refused():
    x = sample((2, 32, 64))
    for call, words in [
        (ferrule.quantize(x, "fp8").to_torchao, "MX or NVFP4, but got fp8"),
        (ferrule.quantize(x.numpy(), "mxfp8").to_torchao, "a torch array"),
        (ferrule.quantize(x, "mxfp8", "colwise").to_torchao, "must be a matrix"),
        (lambda: Quantized.from_torchao(x), "an MXTensor or an NVFP4Tensor, but got Tensor"),
        (lambda: Quantized.from_torchao(mx.MXTensor.to_mx(x, ELEMENTS["e4m3"], 16)), "be 32"),
    ]:
        with pytest.raises(ferrule.Error, match=words):
            call()
