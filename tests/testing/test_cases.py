"""What ferrule.testing.check generates from a signature, and the right kernels that it passes."""

import numpy as np
import pytest

import ferrule
from ferrule.testing import CheckError, check
from tests.sources.support import implemented
from tests.support import need

FRAMEWORKS = ("torch", "jax", "paddle")


def calls_of(rest, **options):
    """The arguments of every call that the check makes to a kernel with no outputs."""
    calls = []

    def record(*values):
        calls.append(
            [(v.shape, v.strides, v.dtype.name) if isinstance(v, np.ndarray) else v for v in values]
        )

    check(implemented(f"{rest} -> ()", record), lambda *values: None, frameworks=[], **options)
    return calls


def test_shapes_cover_ranks_ones_remainders_and_each_empty_axis():
    shapes = {x[0] for (x,) in calls_of("(x: float32[..., m, n])")}
    assert {len(shape) for shape in shapes} == {2, 3, 4}
    assert {(1, 1), (0, 2, 5, 7), (2, 3, 0, 7), (2, 3, 5, 0)} <= shapes
    assert any(shape[-1] > 64 and shape[-1] % 8 for shape in shapes)


def test_strides_cover_transposed_stepped_reversed_and_broadcast():
    strides = {x[1] for (x,) in calls_of("(strided x: int8[5, 7])")}
    assert strides == {(7, 1), (1, 5), (14, 2), (-7, -1), (0, 1)}


def test_sizes_satisfy_expressions_that_need_a_search():
    calls = calls_of("(x: float32[n], y: float32[(n - 9) / 4], z: float32[n / k], k: int)")
    assert len({x[0] for x, *_ in calls}) > 1


def test_scalars_vary_and_given_choices_are_all_used():
    rest = "(x: T[n], f: float = 2.0, b: bool = false, axis: int = -1, mode: str = 'a')"
    calls = calls_of(rest, values={"mode": list("abcdef"), "n": [3, 200], "T": ["int8", "bool"]})
    arrays, floats, bools, axes, modes = map(set, zip(*calls, strict=True))
    assert (floats, bools, axes, modes) == ({0.25, 2.0}, {True, False}, {-1}, set("abcdef"))
    assert {(x[0], x[2]) for x in arrays} == {((n,), t) for n in (3, 200) for t in ("int8", "bool")}


def test_every_allowed_type_is_tried_and_one_without_an_implementation_is_reported():
    rest = "(x: T[n]) -> (y: T[n]) where T in {float16, complex64, bool, int8}"
    kernel = implemented(
        rest, lambda x, y: np.copyto(y, x), dtypes=["float16", "complex64", "bool"]
    )
    report = check(kernel, lambda x: x, frameworks=[])
    assert [why for why in report.skipped if "no implementation" in why and "T = int8" in why]
    assert "passed: guarded cpu (30)" in str(report)


def test_the_same_seed_makes_the_same_values():
    def seen(seed):
        sums = []
        kernel = implemented("(x: float32[n]) -> ()", lambda x: sums.append(x.sum()))
        check(kernel, lambda x: None, frameworks=[], seed=seed)
        return sums

    assert seen(1) == seen(1) != seen(2)


def test_a_reference_may_see_the_real_types_or_be_a_kernel():
    bits = implemented("(x: float32[n]) -> (y: int32[n])", lambda x, y: np.copyto(y, x.view("i")))
    check(bits, lambda x: x.view(np.int32), widen=False, frameworks=[])
    check(bits, bits, frameworks=[])


def test_a_reference_with_no_answer_for_empty_arrays_skips_them():
    kernel = implemented("(x: float32[n]) -> (y: float32[])", lambda x, y: x.max(out=y))
    report = check(kernel, np.max, frameworks=[])
    assert "the reference has no answer for x: float32[0]" in report.skipped


def test_indices_come_from_a_function_of_the_sizes():
    rest = "(x: float32[n], at: int64[k]) -> (y: float32[k])"
    kernel = implemented(rest, lambda x, at, y: np.take(x, at, out=y))
    values = {"at": lambda rng, shape, sizes: rng.integers(0, sizes["n"], shape)}
    report = check(kernel, np.take, values=values, frameworks=[])
    assert "values= makes no arrays for an empty n" in report.skipped


def test_a_gradient_passes_at_a_kink():
    kernel = implemented("(x: float32[n]) -> (y: float32[n])", lambda x, y: np.abs(x, out=y))
    kernel.vjp(lambda inputs, outputs, dy: dy[0] * np.where(inputs[0] < 0, -1, 1))
    values = {"x": lambda rng, shape, sizes: rng.integers(-1, 2, shape) * 1e-4}
    assert check(kernel, np.abs, values=values, frameworks=[]).passed["numpy gradient"] == 1


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_mut_optional_64_bit_packed_and_scratch_arrays_pass_in_each_framework(framework):
    need(framework)

    def run(total, q, extra, low, scale, work):
        total += 1 if extra is None else extra
        low[...] = q
        scale.view(np.uint8)[...] = 127

    def reference(total, q, extra):
        return (
            total + (1 if extra is None else extra),
            q,
            np.ones((*q.shape[:-1], q.shape[-1] // 4)),
        )

    rest = (
        "(mut total: int64[...], q: float4_e2m1fn[..., n], extra: int64[]?) -> (low: "
        "float4_e2m1fn[..., n], scale: float8_e8m0fnu[..., n / 4], scratch work: int8[n])"
    )
    report = check(implemented(rest, run), reference, frameworks=[framework])
    assert report.passed[framework] == report.passed["numpy"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"values": {"m": 3}}, "values= takes x, mode, n, but got 'm'"),
        ({"values": {}}, "say what mode may be"),
        ({"values": {"mode": []}}, "is empty"),
        ({"values": {"mode": "a", "x": 1}}, "expected to be a function"),
        ({"values": {"mode": "a", "n": 3}}, "found no sizes"),
        ({"values": {"mode": "a", "n": [2, 3]}}, "found no sizes"),
        ({"values": {"mode": "a"}, "frameworks": ["mlx"]}, "unknown framework 'mlx'"),
        ({"values": {"mode": "a"}, "gradients": ["w"]}, "gradients= takes x"),
        ({"values": {"mode": "a"}, "reference": lambda x, mode: x}, "reference's y is expected"),
        ({"values": {"mode": "a"}, "reference": lambda x, mode: ()}, "to return 1 arrays"),
        ({"values": {"mode": "a"}, "reference": lambda x: x}, "reference raised TypeError"),
    ],
)
def test_a_mistake_of_the_callers_is_not_blamed_on_the_kernel(options, words):
    kernel = implemented("(x: float32[n], mode: str) -> (y: float32[n / 2])", print)
    with pytest.raises(ferrule.Error, match=words) as caught:
        check(kernel, **{"reference": lambda x, mode: x[::2], "frameworks": [], **options})
    assert not isinstance(caught.value, CheckError)


@pytest.mark.parametrize("strided", ["", "strided "])
@pytest.mark.parametrize("element", ["float32", "float4_e2m1fn"])
@pytest.mark.parametrize(
    "item", ["m, n", "k, m, n", "2, 1, 2, 1, 2, 1, n", "1, 1, 1, 1, 1, 1, m, n"]
)
def test_a_right_kernel_passes_whatever_axes_its_items_have(item, element, strided):
    array = f"{element}[..., {item}]"
    kernel = implemented(f"({strided}x: {array}) -> (y: {array})", lambda x, y: np.copyto(y, x))
    assert check(kernel, lambda x: x, frameworks=[]).passed["guarded cpu"] > 5


def test_a_right_kernel_passes_with_a_matrix_that_all_items_share():
    kernel = implemented(
        "(x: float32[..., m, k], w: float32[k, n]) -> (y: float32[..., m, n])",
        lambda x, w, y: np.matmul(x, w, out=y),
    )
    assert check(kernel, np.matmul, frameworks=[]).passed["guarded cpu"] > 5
