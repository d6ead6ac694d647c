"""Lists, optional values, tuples, solved dims and constraints, in the native call and in Python."""

import numpy as np
import pytest
from hypothesis import event, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import ferrule
from ferrule.core.native import NUMPY_BRIDGE
from ferrule.frameworks.numpy.adapter import DISPATCH
from ferrule.kernels.dispatch import unpack
from ferrule.signature.nesting import map_arrays
from tests.kernels.sample_kernels import declare, random
from tests.support import need


def ones(*shape):
    return np.ones(shape, np.float32)


def nothing(*_):
    pass


def outputs_of(kernel, *values):
    """Their shapes, or None if the call is refused. The native rules and Python's must agree."""
    native = kernel._plan.call(NUMPY_BRIDGE, values, None)
    try:
        specs = DISPATCH.bind(kernel, DISPATCH.arrange(kernel, values, {})[0]).outputs
    except ferrule.ShapeError:
        assert native is NotImplemented
        return None
    shapes = map_arrays(lambda spec: spec.shape, specs)
    assert map_arrays(np.shape, unpack(native, len(specs))) == shapes
    return shapes


# Python itself is the oracle, as the language is Python's but for these.
def _exact(a, b):
    assert a % b == 0
    return a // b


class Number(int):
    """Refuses what a signature does: a divisor that is not positive, and a remainder under /."""

    def _apply(operation, divides=False):
        def method(self, other):
            assert other > 0 or not divides
            return Number(operation(int(self), int(other)))

        return method

    __add__, __sub__, __mul__ = map(_apply, (int.__add__, int.__sub__, int.__mul__))
    __floordiv__, __mod__ = _apply(int.__floordiv__, True), _apply(int.__mod__, True)
    __truediv__ = _apply(_exact, True)

    def __neg__(self):
        return Number(-int(self))


ORACLE = {
    "cdiv": lambda a, b: -(-a // b),
    "align": lambda a, b: -(-a // b) * b,
    "next_power_of_2": lambda a: Number(next(2**n for n in range(99) if 2**n >= a)),
}
EXPRESSIONS = st.recursive(
    st.sampled_from("abc"),
    lambda part: st.one_of(
        st.builds("{} {} {}".format, part, st.sampled_from(["+", "-", "*", "/", "//", "%"]), part),
        st.builds(
            "{}({}, {})".format, st.sampled_from(["min", "max", "cdiv", "align"]), part, part
        ),
        st.builds("{}({})".format, st.sampled_from(["", "-", "next_power_of_2"]), part),
    ),
    max_leaves=5,
)
SMALL = st.integers(-4, 9)
QUICK = settings(max_examples=300, derandomize=True, deadline=None, database=None)


def computed(text, *numbers):
    try:
        return eval(text, {**ORACLE, **dict(zip("abc", map(Number, numbers), strict=True))})
    except (AssertionError, ZeroDivisionError):
        return None


@QUICK
@given(EXPRESSIONS, SMALL, SMALL, SMALL)
def test_an_expression_has_pythons_value(text, a, b, c):
    kernel = declare(f"(a: int, b: int, c: int) -> (y: bool[0, 999999 + ({text})])", nothing)
    value = computed(text, a, b, c)

    assert outputs_of(kernel, a, b, c) == (None if value is None else [(0, 999999 + int(value))])


@QUICK
@given(st.lists(EXPRESSIONS, min_size=3, max_size=3), st.data(), SMALL, SMALL, SMALL)
def test_a_constraint_has_pythons_truth(parts, data, a, b, c):
    signs = st.sampled_from(["==", "!=", "<", "<=", ">", ">="])
    form = data.draw(
        st.just("{} in {{{}, {}}}") | st.builds("{{}} {} {{}} {} {{}}".format, signs, signs)
    )
    text = form.format(*parts)
    kernel = declare(f"(a: int, b: int, c: int) -> () where {text}", nothing)
    has_value = all(computed(part, a, b, c) is not None for part in parts)

    assert (outputs_of(kernel, a, b, c) is not None) == (has_value and computed(text, a, b, c))


@QUICK
@given(
    st.sampled_from(["a + 1", "2 * a", "a / 4 - b", "b - a", "(a - 2) * b + c", "12 / a + b"]),
    st.integers(0, 12),
    st.integers(1, 6),
    SMALL,
)
def test_a_dim_is_solved_if_a_search_finds_it(text, size, b, c):
    kernel = declare(f"(x: float32[{text}], b: int, c: int) -> (y: bool[a])", nothing)
    found = [[(a,)] for a in range(99) if computed(text, a, b, c) == size]

    assert outputs_of(kernel, ones(size), b, c) == (found[0] if found else None)


LISTS = declare(
    "(xs: list[float32[m, n]], ys: list[float32[m + 1]]?, w: float32[k]?, pad: int[2]? = None)"
    " -> (zs: list[float32[2 * m]], each: float32[len(xs), n], dw: float32[k, pad[1]]?,"
    " copies: list[float32[m]] if ys) where m <= n, k != pad[0]",
    nothing,
)
SIZES = st.integers(0, 3)


@settings(QUICK, max_examples=600)
@given(st.lists(st.tuples(SIZES, st.just(2) | SIZES), max_size=3), st.data())
def test_lists_are_bound_item_by_item(shapes, data):
    ms, ns = [m for m, _ in shapes], {n for _, n in shapes}
    longer = data.draw(st.sampled_from([None, [m + 1 for m in ms]]) | st.lists(SIZES, max_size=3))
    k, pad = data.draw(st.none() | SIZES), data.draw(st.none() | st.tuples(SIZES, SIZES))
    fits = len(ns) == 1 and max(ms) <= max(ns) and longer in (None, [m + 1 for m in ms])
    fits = fits and (pad is None or k != pad[0])
    event(f"fits: {fits}")
    ys, w = longer and [*map(ones, longer)], None if k is None else ones(k)

    found = outputs_of(LISTS, [ones(*shape) for shape in shapes], ys, w, pad)

    assert (found is not None) == fits
    if fits:
        dw, copies = None if None in (k, pad) else (k, pad[1]), longer and [(m,) for m in ms]
        assert found == [[(2 * m,) for m in ms], (len(ms), *ns), dw, copies]


ATTENTION = declare(
    "(q: float32[hq, d], k: float32[hk, d], cuts: float32[2 * b + 1], window: int[2] = (-1, -1))"
    " -> (o: float32[b]) where hq % hk == 0, d in {2, 4}",
    nothing,
)
STEP = declare("(mut ps: list[float32[*s]], gs: list[float32[*s]]) -> ()", nothing)
X = ones(8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: ATTENTION(ones(6, 2), ones(4, 2), ones(3)),
            "the constraint hq % hk == 0 does not hold: hq = 6, fixed by q; hk = 4, fixed by k",
        ),
        (lambda: ATTENTION(ones(6, 3), ones(2, 3), ones(3)), "d in {2, 4} does not hold: d = 3"),
        (lambda: ATTENTION(ones(6, 2), ones(0, 2), ones(3)), "has no value, as the divisor 0"),
        (lambda: ATTENTION(ones(6, 2), ones(2, 2), ones(4)), "2 * b + 1 = 4 has no solution for b"),
        (lambda: ATTENTION(ones(6, 2), ones(2, 2), ones(3), (1,)), "window is expected to have 2"),
        (lambda: ATTENTION(ones(6, 2), ones(2, 2), ones(3), 1), "a tuple of ints, but got int"),
        (lambda: ATTENTION(ones(6, 2), ones(2, 2), ones(3), (1, 0.5)), "window[1] is expected"),
        (lambda: STEP([X], [X, X]), "length of gs is expected to be 1, but got 2 (fixed by ps)"),
        (
            lambda: STEP([X, ones(2)], [X, X]),
            "gs[1] is expected to be [*s], but got (8,): s = (2,)",
        ),
        (lambda: STEP(X, [X]), "ps is expected to be a list, but got ndarray"),
        (lambda: STEP([X], [None]), "gs[0] is expected to be a NumPy"),
        (lambda: STEP([X[:2], X[2:], X[7:]], [X[:2], X[2:], X[7:]]), "apart from ps[2]"),
        (
            lambda: STEP([X, X], [X, X]),
            "ps[0] is written, so it is expected to be apart from ps[1]",
        ),
        (lambda: LISTS([]), "depends on n, which nothing fixes, as the lists are empty"),
        (lambda: LISTS([ones(1, 2)], out=([ones(2)], ones(1, 2), X, None)), "dw is given, but is"),
        (lambda: LISTS([ones(1, 2)], out=([], ones(1, 2), None, None)), "length of zs"),
    ],
)
def test_a_bad_call_names_its_cause(call, message):
    with pytest.raises(ferrule.Error) as caught:
        call()

    assert message in str(caught.value)


def test_an_item_that_overlaps_a_written_one_is_copied_first():
    def shift(ps, gs):
        for p, g in zip(ps, gs, strict=True):
            p[...] = g

    memory = np.arange(2000, dtype=np.float32)
    ps = [*memory.reshape(-1, 2)]

    assert declare("(mut ps: list[T[n]], gs: list[T[n]]) -> ()", shift)(ps, ps[::-1]) is ps

    assert_array_equal(memory.reshape(-1, 2), np.arange(2000).reshape(-1, 2)[::-1])


def test_lists_and_tuples_are_tvm_ffis_own_array_and_shape():
    tvm_ffi, kept = need("tvm_ffi"), []

    def total(xs, pad, y):
        kept.append(xs)
        np.from_dlpack(y)[...] = sum(np.from_dlpack(x).sum() for x in xs) + pad[1]

    kernel = declare("(xs: list[float32[n]], pad: int[]) -> (y: float32[])", tvm_ffi.convert(total))

    assert kernel([random(3), ones(2)], [0, 7, 0]) == random(3).sum() + 9
    assert_array_equal(np.from_dlpack(kept[0][0]), random(3))
