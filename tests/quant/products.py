"""Products on packed weights against float64, for every build of the kernels to pass."""

import itertools

import ml_dtypes
import numpy as np

import ferrule
from ferrule import Quantized, quantize
from ferrule.quant.ops.dequantize import tensor_scale_role
from ferrule.quant.ops.matmul import Matmul
from ferrule.recipes import MX, NVFP4, Blockwise, Cast, Current
from tests.quant.cases import STORAGES, WIDE, expected, normal, put, scale_layouts

BFLOAT16 = ml_dtypes.bfloat16
RECIPES = [
    *STORAGES,
    *(Cast("e4m3"), Current("e5m2"), MX("e3m2")),
    *(Blockwise("e4m3", block, pow2=False) for block in ((3, 50), (4, 32), (2, 16))),
]


def weight(*shape, seed=1):
    """Magnitudes that differ from block to block, so that a misplaced scale shows."""
    sizes = np.exp(normal((*shape[:-1], -(-shape[-1] // 16)), seed=seed + 1) / 2)
    return normal(shape, seed=seed) * sizes.repeat(16, -1)[..., : shape[-1]] / 4


def as_float64(array):
    array = array.detach() if hasattr(array, "detach") else array
    return np.asarray(ferrule.to(array, "numpy")).astype(np.float64)


@np.errstate(all="ignore")
def assert_product(y, x, w, bias=None, case="", slack=1):
    """Within y's rounding, plus a small share of what the terms would add up to at random."""
    dtype = ferrule.dtype(y.dtype)
    y, x, w = map(as_float64, (y, x, w))
    wanted = np.einsum("...k,nk->...n", x, w) + (0 if bias is None else as_float64(bias))
    assert y.shape == wanted.shape, case
    finite = np.isfinite(wanted)
    np.testing.assert_array_equal(y[~finite], wanted[~finite], case)
    rounding = 2.0 ** -(dtype.mantissa_bits + 1)
    spread = np.sqrt(np.einsum("...k,nk->...n", x * x, w * w))
    allowed = (
        rounding * np.abs(wanted)
        + max(1e-5, rounding / 4) * spread
        + 2.0 ** (1 - dtype.bias - dtype.mantissa_bits)
    )
    worst = np.max((np.abs(y - wanted) / allowed)[finite], initial=0)
    assert worst <= slack, f"{case}: {worst:.3g} times the allowed error"


def assert_grouped(y, x, w, sizes, bias=None, case="", slack=1):
    edges = np.cumsum([0, *sizes])
    assert tuple(y.shape) == (x.shape[0], w.shape[1])
    for group, rows in enumerate(map(slice, edges, edges[1:])):
        own = None if bias is None else bias[group]
        assert_product(y[rows], x[rows], w[group], own, f"{case} group {group}", slack)


def stack_of(matrices, recipe, scale_layout="compact"):
    each = [quantize(matrix, recipe, scale_layout=scale_layout) for matrix in matrices]
    data, scale, amax = (
        None if getattr(each[0], part) is None else np.stack([getattr(q, part) for q in each])
        for part in ("data", "scale", "amax")
    )
    stack = Quantized.from_parts(data, scale, recipe, scale_layout=scale_layout, amax=amax)
    return stack, np.stack([q.dequantize() for q in each])


def put_weight(q, framework):
    """The same codes and scales in another framework."""

    def moved(part):
        array = getattr(q, part)
        if array is None:
            return None
        is_rare = "float6" in array.dtype.name or "e8m0" in array.dtype.name
        return put(array.view(np.uint8) if is_rare else array, framework)

    options = {"scale_layout": q.scale_layout, "amax": moved("amax")}
    return Quantized.from_parts(moved("data"), moved("scale"), q.recipe, **options)


def backward(dy, q):
    """NumPy has no gradients, so this calls their kernel."""
    role = tensor_scale_role(q._spec)
    operation = Matmul(q._spec.storage, ferrule.dtype(dy.dtype), role, backward=True)
    arrays = [q.data, q.scale, q._tensor_scale if role else None]
    return operation.kernel()(dy, *[array for array in arrays if array is not None])


def check_every_recipe():
    for index, recipe in enumerate(RECIPES):
        w = weight(48, 416)
        values = expected(w, recipe).values
        for turn, layout in enumerate(scale_layouts(recipe)):
            q = quantize(w, recipe, scale_layout=layout)
            for rows, dtype in [*((index % 7 + 1, d) for d in WIDE), (70, WIDE[1 - turn])]:
                x, bias = normal((rows, 416), dtype), normal(48, WIDE[rows % 3], seed=5)
                case = f"{q} with {rows} rows of {x.dtype}"
                assert_product(ferrule.linear(x, q, bias=bias), x, values, bias, case)
            dy = normal((index + 1, 48), WIDE[index % 3])
            assert_product(backward(dy, q), dy, values.T, case=f"backward of {q}")


def check_any_size():
    sizes = [(1, 1, 32), (2, 3, 64), (9, 131, 288), (17, 5, 96), (67, 99, 544), (300, 7, 256)]
    cases = [*itertools.product(("nvfp4", "mxfp4", "mxfp8"), sizes)]
    cases += [("nvfp4", (3, 9, 16)), ("nvfp4", (5, 17, 272)), ("nvfp4", (4, 3, 9232))]
    for recipe in ("fp8", "fp8-channel", "fp8-block"):
        odd = [(1, 1, 1), (3, 200, 77), (66, 130, 301), (2, 270, 160), (4, 2, 5216)]
        cases += [(recipe, size) for size in odd]
    for turn, (recipe, (rows, out, inner)) in enumerate(cases):
        q = quantize(weight(out, inner), recipe)
        for dtype in (BFLOAT16, WIDE[turn % 2 * 2]):
            x, case = normal((rows, inner), dtype), f"{rows} rows of {dtype} with {q}"
            assert_product(ferrule.linear(x, q), x, q.dequantize(), case=case)
        dy = normal((rows, out), dtype)
        assert_product(backward(dy, q), dy, q.dequantize().T, case=f"backward, {case}")


def check_empty_sizes():
    for recipe, (rows, out, inner) in itertools.product(
        ("nvfp4", "fp8", "fp8-block"), [(0, 4, 32), (2, 0, 32), (2, 4, 0), (70, 4, 0)]
    ):
        q, bias = quantize(weight(out, inner), recipe), normal(out)
        y = ferrule.linear(normal((rows, inner)), q, bias=bias)
        np.testing.assert_array_equal(y, np.broadcast_to(bias, (rows, out)), strict=True)
        if out == 0:
            np.testing.assert_array_equal(backward(y, q), np.zeros((rows, inner)))


def check_outliers():
    """An outlier's weights are zeros, so any harm to its neighbours shows."""
    for recipe, dtype, size in itertools.product(("nvfp4", "mxfp4", "fp8"), WIDE, (1e3, 1e4, 1e9)):
        w, x = weight(16, 1024), normal((6, 1024))
        columns = [3, 4, 200, 517, 1023]
        x[1:, columns] *= min(size, ml_dtypes.finfo(dtype).max / 5)
        w[::2, columns] = 0
        w[1::2, columns] /= 64
        q, x = quantize(w, recipe), x.astype(dtype)
        for rows in (x[:1], x[1:2], x):
            assert_product(ferrule.linear(rows, q), rows, q.dequantize(), case=f"{q} {size}")


def check_extreme_magnitudes():
    for recipe, (x_size, w_size) in itertools.product(
        ("nvfp4", "mxfp4", "mxfp8", "fp8-channel"),
        [(1e-30, 1e20), (1e-20, 1), (1e30, 1e-20), (1e20, 1e-37), (0, 1), (1, 0)],
    ):
        q = quantize(weight(8, 256) * np.float32(w_size), recipe)
        values = q.dequantize()
        if recipe in ("nvfp4", "fp8-channel") and 0 < w_size < 1e-30:
            continue  # Their float32 scales would be subnormal.
        x = normal((2, 256)) * np.float32(x_size)
        assert_product(ferrule.linear(x, q), x, values, case=f"{q} {x_size} {w_size}")


def check_every_code_and_scale():
    """Each row has one scale, and one code that meets a 1 in x. NaN and infinity are among them."""
    x = np.zeros((1, 256), BFLOAT16)
    x[0, 37] = 1
    every = np.arange(256, dtype=np.uint8)
    for recipe in (NVFP4(), MX("e2m1"), *map(MX, ("e4m3", "e5m2", "e2m3", "e3m2"))):
        like = quantize(np.zeros((512, 256), np.float32), recipe)
        data, scale = like.data.view(np.uint8).copy(), like.scale.view(np.uint8).copy()
        codes = every % 64 if recipe.element.bits == 6 else every
        data[:, 37 * data.shape[1] // 256] = np.concatenate([codes, np.full(256, 0x12)])
        scale[:256] = 0x38 if recipe == NVFP4() else 127
        # Beyond these, a product of a code and its scale leaves the normal numbers.
        scale[256:] = (
            every if recipe == NVFP4() else np.where(every < 255, every.clip(20, 230), every)
        )[:, None]
        options = {"global_divisor": 4.0} if recipe == NVFP4() else {}
        q = Quantized.from_parts(data, scale, recipe, **options)
        for rows in (x, x.repeat(65, 0)):
            np.testing.assert_array_equal(
                as_float64(ferrule.linear(rows, q)[-1]),
                np.einsum("k,nk->n", as_float64(x[0]), as_float64(q.dequantize())),
                str(q),
            )


def check_nan_and_infinity_in_x():
    for recipe, rows in itertools.product(("nvfp4", "fp8-block"), (5, 69)):
        q, x = quantize(weight(20, 288), recipe), normal((rows, 288), BFLOAT16)
        x[0, 200], x[2, 287], x[4, 0] = np.nan, np.inf, -np.inf
        assert_product(ferrule.linear(x, q), x, q.dequantize(), case=str(q))


def check_groups():
    sizes = np.int32([2, 0, 67, 1, 0])
    for index, recipe in enumerate(STORAGES):
        layout, dtype = scale_layouts(recipe)[-(index % 2)], WIDE[index % 2]
        w = weight(5, 48, 288) * np.float32([1, 2, 4, 0.125, 1])[:, None, None]
        x, bias = normal((70, 288), dtype), normal((5, 48), dtype)
        whole = quantize(w, recipe, scale_layout="compact" if layout == "padded" else layout)
        for q, values in ((whole, whole.dequantize()), stack_of(w, recipe, layout)):
            y = ferrule.grouped_linear(x, q, sizes, bias=bias)
            assert_grouped(y, x, values, sizes, bias, str(q))


CHECKS = [check for name, check in vars().items() if name.startswith("check_")]
