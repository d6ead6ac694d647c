"""The quantization kernels in Triton's interpreter, through the public calls and the launcher."""

import functools

import numpy as np
import pytest

import ferrule
from ferrule import recipes
from ferrule.quant.ops.hadamard_amax import HadamardAmax
from tests.cuda.device_arrays import put
from tests.cuda.stand_in import INTERPRETER
from tests.quant import reference as quant_reference
from tests.quant import vectors as quant_vectors
from tests.quant.triton import cases

pytestmark = pytest.mark.usefixtures("driver")
on_device = functools.partial(put, index=INTERPRETER)


def in_one_pass(x, recipe, flatten_axis, state=None):
    """`quant_vectors.compute` with fewer launches: the scales are unswizzled on the host."""
    if not isinstance(recipe, recipes.MX | recipes.NVFP4) or len(x.shape) > 2 or cases.FULL:
        return quant_vectors.compute(x, recipe, flatten_axis, state)
    found = {}
    pair = ferrule.quantize(x, recipe, "both", "swizzled")
    for side, q in zip(quant_vectors.SIDES, pair, strict=True):
        found[side], found[f"{side}.swizzled"] = q, q.scale
        q.data, q.scale = q.data.host, q.scale.host
    if q.amax is not None:
        found["multiplier"] = recipe.tensor_scale(q.amax)[0]
    return found


@pytest.mark.parametrize("vector", quant_vectors.load(), ids=lambda vector: vector.name)
def test_golden_vector(vector, driver):
    quant_vectors.assert_matches(vector, quant_vectors.steps(vector, on_device, in_one_pass))
    assert driver.launches


@pytest.mark.parametrize("variant", cases.covering_variants(), ids=cases.name_of)
def test_variant_matches_the_cpu(variant):
    cases.assert_matches_cpu(variant, on_device)


@pytest.mark.parametrize("shape", [(0, 32), (32, 0)])
@pytest.mark.parametrize("recipe", cases.STORAGES[5::2], ids=str)
def test_empty_tensors(recipe, shape):
    variant = cases.quantizer(recipe, "both", cases.scale_layouts(recipe)[-1])
    cases.assert_matches_cpu(variant, on_device, shape)
    cases.assert_matches_cpu(cases.dequantizers(recipe)[-1], on_device, shape)


@pytest.mark.parametrize("element", ["e4m3", "e5m2"])
def test_power_of_two_scales_need_no_division(element):
    """In every binade, an amax on each side of where the quotient crosses a power of two."""
    crossing = np.arange(255, dtype=np.uint32)[:, None] << 23 | 0x600000
    x = (crossing + np.uint32([0, 1])).view(np.float32).reshape(-1, 1)
    found = ferrule.quantize(on_device(x), recipes.Blockwise(element)).block_scales()
    quant_vectors.assert_same_bits(found, quant_reference.float_scale(x, element, pow2=True)[1])


@pytest.mark.parametrize("block", [(1, 32), (64, 64), (32, 128), (1, 48), (3, 5), (256, 256)])
def test_other_blocks_match_the_cpu(block):
    recipe = cases.blockwise(block)
    cases.assert_matches_cpu(cases.quantizer(recipe, "both", "padded"), on_device)
    cases.assert_matches_cpu(cases.dequantizer(recipe, True, "compact", "float32"), on_device)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize(
    ("name", "kind", "element", "layout", "width", "kernels"),
    [
        ("mxfp8", "mx", "e4m3", "colwise", 37, ["quantize_tiles"]),
        ("nvfp4", "nvfp4", "e2m1", "colwise", 37, ["hadamard_amax", "quantize_tiles"]),
        ("nvfp4", "nvfp4", "e2m1", "both", 48, ["hadamard_amax", "quantize_tiles"]),
    ],
)
def test_the_hadamard_transform_matches_the_reference(
    driver, name, kind, element, layout, width, kernels, dtype
):
    x = cases.hadamard_matrix((32, width), dtype)
    if layout == "both":  # Finite maxima, which differ between the directions.
        x[:, 4] = x[:, 6:8] = 0
    found = ferrule.quantize(on_device(x), name, layout, hadamard=True)
    assert [launch.name for launch in driver.launches] == kernels
    with np.errstate(all="ignore"):
        sources = {False: x, True: quant_reference.hadamard(x)}
    for q in found if layout == "both" else [found]:
        colwise = q.layout == "colwise"
        wanted = quant_reference.quantize(sources[colwise], kind, element, colwise=colwise)
        stored = quant_reference.stored(wanted, kind, element, colwise=colwise)
        for actual, expected in zip((q.data, q.scale), stored, strict=True):
            quant_vectors.assert_same_bits(quant_vectors.host(actual).view(np.uint8), expected)
        if kind == "nvfp4":
            largest = quant_reference.amax(sources[colwise].astype(np.float32))
            assert quant_vectors.host(q.amax) == largest


def test_the_hadamard_transform_sums_in_the_order_of_the_reference():
    """Codes are too coarse to show the order, but a float32 maximum has every bit."""
    for x in np.random.default_rng(0).standard_normal((16, 16, 1), np.float32):
        _, found = HadamardAmax().kernel()(on_device(x))
        assert quant_vectors.host(found) == quant_reference.amax(quant_reference.hadamard(x))


@pytest.mark.parametrize("shape", [(0, 32), (32, 0)])
def test_the_hadamard_transform_of_an_empty_tensor(shape):
    variant = cases.quantizer(cases.nvfp4(), "both", "swizzled", hadamard=True)
    cases.assert_matches_cpu(variant, on_device, shape)
    cases.assert_matches_cpu(HadamardAmax(), on_device, shape)


def test_a_row_longer_than_one_block():
    variant = cases.quantizer(cases.blockwise((1, None)), "rowwise", "compact", stochastic=True)
    cases.assert_matches_cpu(variant, on_device, (3, 9001))


@pytest.mark.parametrize(
    ("recipe", "kernels"),
    [
        ("mxfp8", ["quantize_tiles"]),
        ("nvfp4", ["tensor_amax", "quantize_tiles"]),
        ("fp8", ["tensor_amax", "tensor_scale", "quantize_tiles"]),
        ("fp8-block", ["quantize_tiles"]),
        (recipes.Blockwise("e4m3"), ["quantize_tiles"]),
    ],
)
def test_both_directions_and_their_scales_take_one_pass(driver, recipe, kernels):
    scale_layout = "swizzled" if recipe in ("mxfp8", "nvfp4") else "compact"
    ferrule.quantize(on_device(np.ones((32, 32), np.float32)), recipe, "both", scale_layout)
    assert [launch.name for launch in driver.launches] == kernels
    assert not {"cuStreamSynchronize", "cuMemAlloc"}.intersection(driver.names())
