"""The quantization kernels on a GPU, bit for bit."""

import ml_dtypes
import numpy as np
import pytest

import ferrule
from tests.quant import reference as quant_reference
from tests.quant import vectors as quant_vectors
from tests.quant.triton import cases


# Each case is a test of its own, so that many processes can share the compiling.
@pytest.mark.parametrize("vector", quant_vectors.load(), ids=lambda vector: vector.name)
def test_golden_vector(on_gpu, vector):
    quant_vectors.assert_matches(vector, quant_vectors.steps(vector, on_gpu))


@pytest.mark.parametrize("variant", cases.covering_variants(), ids=cases.name_of)
def test_variant_matches_the_cpu(torch, device, variant):
    def convert(array):
        carried = array.view(np.uint8) if array.dtype.name.startswith("float6") else array
        return ferrule.to(carried, "torch").to(device)

    for shape in (cases.ragged_shape(variant), (256, 384)):
        cases.assert_matches_cpu(variant, convert, shape)


def test_every_bfloat16_in_every_format(on_gpu):
    x = np.arange(2**16, dtype=np.uint16).view(ml_dtypes.bfloat16).reshape(256, 256)
    for element in quant_reference.FORMATS:
        codes = ferrule.quantize(on_gpu(x), ferrule.recipes.Cast(element)).codes()
        np.testing.assert_array_equal(codes, quant_reference.cast(x.astype("f4"), element), element)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_the_hadamard_transform_of_extreme_values(on_gpu, dtype):
    x = cases.hadamard_matrix((160, 77), dtype)
    found, wanted = (ferrule.quantize(a, "mxfp8", "colwise", hadamard=True) for a in (on_gpu(x), x))
    quant_vectors.assert_same_bits(quant_vectors.host(found.data), wanted.data)
    quant_vectors.assert_same_bits(quant_vectors.host(found.scale), wanted.scale)


def test_a_large_round_trip_under_jax_jit_matches_the_cpu(jax):
    x = np.random.default_rng(0).standard_normal((2048, 4096)).astype(ml_dtypes.bfloat16)

    def round_trips(x):
        recipes = ("fp8", "fp8-channel", "fp8-block", "mxfp8", "mxfp6", "mxfp4", "nvfp4")
        return [q.dequantize() for recipe in recipes for q in ferrule.quantize(x, recipe, "both")]

    for found, wanted in zip(jax.jit(round_trips)(x), round_trips(x), strict=True):
        quant_vectors.assert_same_bits(np.asarray(found), wanted)


def test_offsets_beyond_32_bits(real_gpu, torch):
    if torch.cuda.mem_get_info()[0] < 20 * 2**30:
        pytest.skip("this needs 20 GiB of free GPU memory")
    x = torch.zeros(2**17 + 128, 2**15, dtype=torch.bfloat16, device="cuda")
    x[-128:].normal_()
    pair, wanted = (ferrule.quantize(part, "mxfp8", "both") for part in (x, x[-128:].cpu()))
    for q, tail in zip(pair, wanted, strict=True):
        assert torch.equal(q.data[-128:].view(torch.uint8).cpu(), tail.data.view(torch.uint8))
