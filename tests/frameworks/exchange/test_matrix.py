"""Every ordered pair of frameworks, by every type that both hold."""

import collections
import functools
import itertools

import pytest

import ferrule
from tests.frameworks.exchange.at_hand import FRAMEWORKS, WIDE, at_hand, random_codes
from tests.support import ROOT, need

PAIRS = list(itertools.permutations(FRAMEWORKS, 2))


def outcome(source, target, element, shape=(3, 8), copy=None):
    """ "shared", "copied" or "refused". Anything but the right type, shape and bits fails."""
    codes = random_codes(element, shape)
    x = source.make(codes, element)
    try:
        y = ferrule.to(x, target.name, copy=copy)
    except ferrule.Error:
        return "refused"
    assert target.describe(y) == (element, shape)
    assert target.content(y) == target.stored(codes, element), element
    return "shared" if target.address(y) == source.address(x) else "copied"


@functools.cache
def cells(source, target):
    ends = at_hand(source), at_hand(target)
    return {d: outcome(*ends, d) for d in ferrule.DType if all(end.holds(d) for end in ends)}


def expected(source, target, element):
    if target.name == "jax" and element.name in WIDE:
        return "refused"
    # JAX adopts no memory below a byte, and lends only that of FP4.
    withheld = target.name == "jax" or (source.name == "jax" and element.name != "float4_e2m1fn")
    if source.packs(element) != target.packs(element) or (element.bits < 8 and withheld):
        return "copied"
    return "shared"


@pytest.mark.parametrize(("source", "target"), PAIRS)
def test_every_cell_is_bit_correct_and_shared_where_both_store_the_type_alike(source, target):
    found = cells(source, target)

    assert len(found) >= 15
    assert found == {d: expected(at_hand(source), at_hand(target), d) for d in found}


@pytest.mark.parametrize(("source", "target"), PAIRS)
def test_copy_false_refuses_exactly_the_cells_that_copy(source, target):
    ends = at_hand(source), at_hand(target)
    for element, usual in cells(source, target).items():
        assert outcome(*ends, element, copy=False) == usual.replace("copied", "refused"), element


@pytest.mark.parametrize(("source", "target"), list(itertools.product(FRAMEWORKS, repeat=2)))
def test_copy_true_never_shares(source, target):
    ends = at_hand(source), at_hand(target)
    for name in ("float32", "uint16", "bool", "float8_e4m3fn", "float4_e2m1fn", "int4"):
        if all(end.holds(ferrule.dtype(name)) for end in ends):
            assert outcome(*ends, ferrule.dtype(name), copy=True) == "copied", name


@pytest.mark.parametrize("name", FRAMEWORKS)
def test_an_array_of_the_target_comes_back_as_it_is(name):
    element = ferrule.dtype("float32")
    x = at_hand(name).make(random_codes(element, (4,)), element)

    assert ferrule.to(x, name) is x


@pytest.mark.parametrize("source", [name for name in FRAMEWORKS if name != "jax"])
def test_wide_types_enter_jax_once_x64_is_on(source):
    ends = at_hand(source), at_hand("jax")
    with need("jax").enable_x64():
        for element in filter(ends[0].holds, map(ferrule.dtype, sorted(WIDE))):
            assert outcome(*ends, element) == "shared"


@pytest.mark.parametrize("target", list(FRAMEWORKS)[1:])
def test_a_type_that_the_target_lacks_is_refused_by_name(target):
    lacking = [d for d in ferrule.DType if not at_hand(target).holds(d)]

    assert lacking
    for element in lacking:
        x = at_hand("numpy").make(random_codes(element, (8,)), element)
        with pytest.raises(ferrule.DTypeError, match=f"{target} has no arrays of {element}"):
            ferrule.to(x, target)


@pytest.mark.parametrize("name", ["float4_e2m1fn", "int4", "uint2", "float6_e2m3fn", "int1"])
def test_rows_that_end_inside_a_byte_are_right_or_refused(name):
    element = ferrule.dtype(name)
    for source, target in itertools.permutations(map(at_hand, FRAMEWORKS), 2):
        # torch counts FP4 in pairs, so it has no such array.
        if source.holds(element) and target.holds(element):
            paired = [end.name == "torch" and end.packs(element) for end in (source, target)]
            if not paired[0]:
                assert (outcome(source, target, element, (3, 5)) == "refused") == paired[1]


def test_the_manual_counts_this_matrix():
    total = collections.Counter(result for pair in PAIRS for result in cells(*pair).values())

    assert (
        f"Of {total.total()} combinations of source, target and type, {total['shared']} share "
        f"memory, {total['copied']} are copied and {total['refused']} are refused."
    ) in (ROOT / "docs" / "exchange.md").read_text()
