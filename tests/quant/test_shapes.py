"""Any rank, empty inputs, scale layouts, `out=` and `from_parts`."""

import math

import ml_dtypes
import numpy as np
import pytest

import ferrule
from ferrule import Quantized
from ferrule.recipes import MX, NVFP4, Blockwise, Delayed
from tests.quant.cases import (
    FRAMEWORKS,
    STORAGES,
    assert_same_values,
    expected,
    expected_storage,
    normal,
    put,
    scale_layouts,
)
from tests.quant.vectors import SIDES, assert_same_bits, host
from tests.support import run_python

every_storage = pytest.mark.parametrize("recipe", STORAGES, ids=repr)
TENSORS = [
    ((2, 32, 64), -1),
    ((64, 2, 32), 1),
    ((2, 32, 2, 32), -2),
    ((1, 2, 1, 1, 32, 1, 1, 32), 5),
]


def check_against_its_matrix(x, given, recipe, axis, layouts):
    matrix = x.reshape(math.prod(x.shape[:axis]), -1)
    for side in SIDES:
        wanted = expected(matrix, recipe, side)
        for scale_layout in layouts:
            q = ferrule.quantize(given, recipe, side, scale_layout, axis)
            data, scale = expected_storage(wanted, recipe, side, scale_layout)
            assert q.shape == x.shape
            assert_same_bits(q.codes(), wanted.codes.reshape(x.shape))
            assert_same_bits(host(q.data).ravel(), data.ravel())
            assert_same_bits(q.block_scales().ravel(), wanted.scales.ravel())
            assert_same_values(q.dequantize(), wanted.values.reshape(x.shape))
            shape = ferrule.scale_shape(x.shape, recipe, side, scale_layout, axis)
            if q.scale is not None:
                assert_same_bits(host(q.scale), scale.reshape(shape))


@every_storage
def test_a_tensor_is_quantized_as_its_matrix(recipe):
    for shape, axis in TENSORS:
        x = normal(shape)
        check_against_its_matrix(x, x, recipe, axis, scale_layouts(recipe))


@pytest.mark.parametrize("framework", FRAMEWORKS[1:])
@pytest.mark.parametrize("recipe", ["mxfp8", "nvfp4"])
def test_every_framework_flattens_alike(framework, recipe):
    x = normal((2, 32, 2, 32), ml_dtypes.bfloat16)
    check_against_its_matrix(x, put(x, framework), ferrule.recipes.resolve(recipe), 2, ["padded"])


def test_transposed_data_has_the_trailing_axes_first():
    q = ferrule.quantize(normal((3, 32, 5, 7)), "nvfp4", "colwise", flatten_axis=2)
    assert (q.data.shape, q.scale.shape) == ((5, 7, 3, 16), (5, 7, 3, 2))
    assert q.block_scales().shape == (3, 2, 5, 7)


@pytest.mark.parametrize(
    ("shape", "axis", "rowwise", "colwise"),
    [
        ((256, 576), -1, (256, 20), (8, 640)),
        ((0, 32), -1, (0, 4), (0, 128)),
        ((2, 32, 64), 2, (4, 32, 4), (4, 1, 128)),
        ((64, 3, 32), 1, (128, 4, 1), (4, 4, 32)),
    ],
)
def test_padded_shapes_are_transformer_engines(shape, axis, rowwise, colwise):
    found = [ferrule.scale_shape(shape, "mxfp8", side, "padded", axis) for side in SIDES]
    assert found == [rowwise, colwise]


@pytest.mark.parametrize("recipe", STORAGES[:-1], ids=repr)
def test_a_vector_is_one_row(recipe):
    x = normal(160)
    for scale_layout in scale_layouts(recipe):
        for seed in (None, 1):
            q, row = (ferrule.quantize(a, recipe, 0, scale_layout, seed=seed) for a in (x, x[None]))
            assert_same_bits(q.dequantize(), row.dequantize()[0])
            assert_same_bits(q.block_scales().ravel(), row.block_scales().ravel())


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_empty_inputs(framework):
    for recipe in STORAGES if framework != "jax" else ["nvfp4"]:
        for shape in ((0, 32), (32, 0), (0, 32, 64)):
            x = put(np.zeros(shape, np.float32), framework)
            for q in ferrule.quantize(x, recipe, "both", "padded"):
                assert q.shape == tuple(q.dequantize().shape) == q.codes().shape == shape
                assert q.amax is None or host(q.amax).tolist() == [0]
                assert q.block_scales().size in (0, 1, 32, 64)


def test_strides_do_not_matter():
    x = normal((64, 2, 128))
    for view in (x[::-1, :, ::2], x.transpose(1, 2, 0), np.asfortranarray(x), x.astype(">f4")):
        found, wanted = (ferrule.fake_quantize(a, "nvfp4") for a in (view, view.astype("f4", "C")))
        assert_same_bits(found, wanted)


@every_storage
def test_scale_layouts_convert_exactly(recipe):
    x = normal((160, 2, 32))
    for side in SIDES:
        made = [ferrule.quantize(x, recipe, side, name, 1) for name in scale_layouts(recipe)]
        for source in made:
            for target in made:
                q = source.with_scale_layout(target.scale_layout)
                assert q.data is source.data
                assert repr(q) == repr(target)
                assert_same_bits(q.dequantize(), target.dequantize())
                if q.scale is not None:
                    assert_same_bits(host(q.scale), host(target.scale))


@pytest.mark.parametrize("framework", ["numpy", "torch", "paddle"])
@pytest.mark.parametrize("shape", [(32, 64), (2, 32, 64)])
def test_out_is_overwritten_in_place(framework, shape):
    first, second = (put(normal(shape, seed=seed), framework) for seed in (1, 2))
    delayed = Delayed("e4m3")
    for recipe in (*STORAGES, delayed):
        state = delayed.init() if recipe is delayed else None
        out = ferrule.quantize(first, recipe, "both", state=state)
        buffers, old_amax = [q.data for q in out], out[0].amax
        assert ferrule.quantize(second, recipe, "both", state=state, out=out) is out
        fresh = ferrule.quantize(second, recipe, "both", state=state)
        for q, buffer, wanted in zip(out, buffers, fresh, strict=True):
            assert_same_bits(host(buffer), host(wanted.data))
            values = put(np.zeros(shape, np.float32), framework)
            assert q.dequantize(out=values) is values
            assert_same_bits(host(values), host(wanted.dequantize()))
        if old_amax is not None:
            assert_same_bits(host(old_amax), host(ferrule.amax(first)))


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_from_parts_takes_plain_bytes(framework):
    x = normal((2, 32, 64))
    for recipe in STORAGES if framework != "jax" else [MX("e2m3"), NVFP4()]:
        for made in ferrule.quantize(x, recipe, "both", "padded"):
            data, scale = (
                p if p is None else put(host(p), framework) for p in (made.data, made.scale)
            )
            options = {"layout": made.layout, "scale_layout": "padded", "amax": made.amax}
            q = Quantized.from_parts(data, scale, recipe, **options)
            assert_same_values(q.dequantize(), made.dequantize())


def test_from_parts_packs_numpys_fp4():
    made = ferrule.quantize(normal((4, 64)), "mxfp4")
    q = Quantized.from_parts(made.codes().view(ml_dtypes.float4_e2m1fn), made.scale, "mxfp4")
    assert_same_bits(q.data, made.data)


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16])
def test_a_scale_survives_its_scale_dtype(dtype):
    made = ferrule.quantize(normal((5, 70)), Blockwise("e4m3", (1, None), False, scale_dtype=dtype))
    q = Quantized.from_parts(made.data, made.scale.astype(dtype), "fp8-channel")
    assert_same_bits(q.dequantize(), made.dequantize())


def test_nvfp4_takes_its_tensor_scale_in_three_ways():
    made = ferrule.quantize(np.full((1, 16), 0.75, np.float32), "nvfp4")
    assert (made.block_scales().item(), made.data.tobytes()) == (0x7E, b"\x77" * 8)
    divisor, factor = NVFP4().tensor_scale(made.amax)
    assert (divisor.item(), factor.item()) == (3584, np.float32(2.7901787e-4))
    for name, value in {"amax": 0.75, "global_scale": factor, "global_divisor": divisor}.items():
        q = Quantized.from_parts(made.data, made.scale, "nvfp4", **{name: value})
        assert getattr(q, name) == value
        assert [q.amax, q.global_scale, q.global_divisor].count(None) == 2
        np.testing.assert_allclose(q.dequantize(), 0.75, rtol=2e-7)


def test_raw_arrays_need_no_other_package():
    run_python("""
        import sys
        import numpy as np
        import ferrule
        from ferrule.core.memory import RawArray
        from ferrule.quant.ops.measure import measure

        x = RawArray(np.full((2, 32, 64), 0x3FC0, np.uint16), "bfloat16")
        for name in ferrule.recipes.PRESETS:
            for q in ferrule.quantize(x, name, "both", seed=1):
                parts = {"layout": q.layout, "amax": q.amax, "dtype": "bfloat16"}
                again = ferrule.Quantized.from_parts(q.data, q.scale, name, **parts)
                assert again.codes().shape == x.shape and again.block_scales().size
                assert measure(x, again.dequantize()).noise == 0
        assert not {"ml_dtypes", "torch", "jax", "paddle", "tvm_ffi"} & set(sys.modules)
    """)
