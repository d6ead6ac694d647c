"""The grammar, and where its errors point."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ferrule
from ferrule.signature.parser import parse
from ferrule.signature.syntax import MAX_LENGTH, MAX_NAMES, MAX_NESTING

CANONICAL = [
    "demo::rms_norm(x: T[..., n], w: T[n], eps: float = 1e-06) -> (y: T[..., n])"
    " where T in {float32, bfloat16}",
    "demo::scale_(mut x: float32[*s], factor: float) -> ()",
    "demo::pack(x: float32[m, n]) -> "
    "(q: float4_e2m1fn[m, n], s: float8_e8m0fnu[align(m, 128), align(n / 32, 4)])",
    "a::b(mut strided x: int8[2, *s, n], y: bool[]?, k: int = -3, T: dtype = float16)"
    " -> (scratch w: T[(n + k) * 2 - (k - 1)], z: T[cdiv(n, k)])",
    "a::b(mode: str = 'say \"hi\"', on: bool = False, top: float = -inf) -> (y: float64[])",
    "a::attn(q: T[n, hq, d], k: T[m, hk, d], cuts: int32[b + 1], scale: float? = None,"
    " window: int[2] = (-1, -1)) -> (o: T[n, hq, d], aux lse: float32[hq, n])"
    " where hq % hk == 0, d in {64, 128}, -1 <= window[0] < min(n, m)",
    "a::step(mut ps: list[T[*s, 2 * n]], mut top: list[T[*s, n]]?, axes: int[], on: bool? = True)"
    " -> (ys: list[T[n // 3]]? if on, norms: float32[len(ps), next_power_of_2(len(ps))])",
    "a::b(aux: T[min], list: T[len]?, if: int = 1) -> (aux where: T[len]?)",
]


@pytest.mark.parametrize("text", CANONICAL)
def test_a_signature_prints_as_it_was_written(text):
    assert str(parse(text)) == text


def test_spacing_spelling_and_brackets_do_not_matter():
    loose = "a::b(\n  x : BF16[ (m), n ],\n) -> (y: half[m + (n * 2)],)"

    assert parse(loose) == parse("a::b(x: bfloat16[m, n]) -> (y: float16[m + n * 2])")


# The mark stands before the token that the error must point at.
@pytest.mark.parametrize(
    ("marked", "cause"),
    [
        ("add§(x: float32[n]) -> ()", "'::' after the namespace"),
        ("a::b(§x float32[n]) -> ()", "a name and ':'"),
        ("a::b(x: §float33[n]) -> ()", "no known dtype"),
        ("a::b(x: §float[n]) -> ()", "ambiguous"),
        ("a::b(x: float32[n§) -> ()", r"',' or '\]'"),
        ("a::b(x: float32[n])§", "expected '->', but got the end"),
        ("a::b(x: float32[n]) -> (y: float32[§m])", "no required argument fixes m"),
        ("a::b(x: float32[n]?) -> (y: float32[§n])", "no required argument fixes n"),
        ("a::b(x: float32[§n * n]) -> ()", "no required argument fixes n"),
        ("a::b(x: float32[§n // 2]) -> ()", "no required argument fixes n"),
        ("a::b(x: float32[§m + n]) -> ()", "no required argument fixes m"),
        ("a::b(x: float32[n + 1]?) -> (y: float32[§n])", "no required argument fixes n"),
        ("a::b(k: int?) -> (y: float32[§k])", "no required argument fixes k"),
        ("a::b(x: float32[§-1]) -> ()", "not negative"),
        ("a::b(x: float32[n]) -> (y: float32[§x.size])", "only a launch"),
        ("a::b(x: float32[n]) -> (y: float32[§len(x)])", "no list's length"),
        ("a::b(p: int[2]) -> (y: float32[§p[2]])", "no item of a tuple"),
        ("a::b(p: int[2] = §(1, 2, 3)) -> ()", "expected 2 numbers"),
        ("a::b(p: int[§n]) -> ()", "an array is int32"),
        ("a::b(p: float = §None) -> ()", "put '\\?' after"),
        ("a::b(xs: list[T[§...]]) -> ()", "write \\*s"),
        ("a::b(x: T[n]) -> (§ys: list[T[n]])", "takes its length from a list"),
        ("a::b(x: T[n]) -> (§y: T[n]?)", "say when y is there"),
        ("a::b(x: T[n]) -> (y: T[n] if §x)", "no bool argument"),
        ("a::b(x: T[n]) -> (aux scratch §y: T[n])", "cannot be aux"),
        ("a::b(x: T[n]) -> () where §m > 0", "no argument fixes m"),
        ("a::b(x: T[n], f: float) -> () where §f > 0", "declared as float"),
        ("a::b(x: T[n]) -> () where n % 2§", "'in', or one of"),
        ("a::b(x: T[n]) -> () where §n in {}", "allows no value"),
        ("a::b(x: float32[n]) -> (y: §T[n])", "no required argument fixes T"),
        ("a::b(x: float32[n], §x: int) -> ()", "declared twice"),
        ("a::b(x: float32[n, §...]) -> ()", "comes first"),
        ("a::b(x: float32[*s, §*t]) -> ()", "at most one"),
        ("a::b(x: float32[n], y: float32[*§n]) -> ()", "already a dim"),
        ("a::b(x: float32[§f], f: float) -> ()", "declared as float"),
        ("a::b(x: float32[1, 1, 1, 1, 1, 1, 1, 1, §1]) -> ()", "rank is at most 8"),
        ("a::b(x: float32[n]) -> (y: float32[n §/ 0])", "division by zero"),
        ("a::b(x: float32[n]) -> (y: float32[§pow(n, 1)])", "unknown function"),
        ("a::b(x: float32[§9223372036854775808]) -> ()", "64-bit"),
        ("a::b(mut §k: int) -> ()", "only an array can be mut"),
        ("a::b(x: float32[n]) -> (y: float32[§cdiv(n)])", "takes 2 arguments"),
        ("a::b(§out: float32[n]) -> ()", "cannot be named out"),
        ("a::b(k: int = §1.5) -> ()", "a default of type int"),
        ("a::b(x: T[n]) -> () where §U in {float32}", "not a type variable"),
        ("a::b(x: T[n]) -> () where §T in {}", "allows no type"),
        ("a::b(x: T[n]) -> () §;", "the end of the signature"),
    ],
)
def test_a_malformed_signature_points_at_the_column(marked, cause):
    with pytest.raises(ferrule.SignatureError, match=cause) as caught:
        ferrule.kernel(marked.replace("§", ""))

    *_, line, caret = str(caught.value).splitlines()
    assert caught.value.column == marked.index("§") + 1
    assert line[caret.index("^") :] == marked.partition("§")[2]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (" " * MAX_LENGTH + "a::b() -> ()", f"the limit is {MAX_LENGTH}"),
        (f"a::b(x: int8[n, {'(' * 1000}n{')' * 1000}]) -> ()", f"deeper than {MAX_NESTING}"),
        (f"a::b(x: int8[n, n{' + 1' * 500}]) -> ()", f"deeper than {MAX_NESTING}"),
        (f"a::b({''.join(f'k{i}: int,' for i in range(99))}) -> ()", f"more than {MAX_NAMES}"),
        (None, "a signature is a str"),
    ],
)
def test_the_limits_are_refused(text, cause):
    with pytest.raises(ferrule.SignatureError, match=cause):
        ferrule.kernel(text)


@settings(max_examples=800, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(CANONICAL), st.data())
def test_an_edited_signature_is_refused_or_survives_printing(text, data):
    start = data.draw(st.integers(0, len(text)))
    stop = data.draw(st.integers(start, start + 6))
    edited = text[:start] + data.draw(st.text("nT1,*.?()[]-/%<= '²\0", max_size=3)) + text[stop:]

    try:
        signature = parse(edited)
    except ferrule.SignatureError as error:
        assert 1 <= error.column <= len(edited) + 1
    else:
        assert parse(str(signature)) == signature
