"""A signature is refused with a SignatureError, or prints as text that parses to the same."""

from harness import fuzz

import ferrule.signature.parser  # noqa: F401 (loaded now, so that it is instrumented)
from ferrule import SignatureError
from ferrule.signature.parser import parse

SEEDS = [
    b"demo::norm(x: T[..., n], w: T[n]?, eps: float = 1e-6) -> (y: T[..., n]) "
    b"where T in {f32, bf16}",
    b"demo::scale_(mut strided x: float32[*s], k: int = -2, on: bool = True, s2: str = 'a') -> ()",
    b"demo::pack(x: float32[m, n], T: dtype = float16) -> (q: T[m * (n + 1)], "
    b"scratch s: uint8[align(m, 128), cdiv(n / 32, 4) - 1])",
    b"demo::attn(q: T[n, h], cuts: int32[b + 1], scale: float? = None, w: int[2] = (-1, -1)) -> "
    b"(o: T[n // 2, min(h, w[0])], aux lse: f32[h % 3]? if scale) where 0 < b <= n, h in {64, 128}",
    b"demo::step(mut ps: list[T[*s]], mut vs: list[T[*s, 2 * n]]?) -> "
    b"(ys: list[T[*s]], z: T[len(ps)])",
]
WORDS = [
    "...",
    "*s",
    "->",
    "::",
    "mut ",
    "scratch ",
    "strided ",
    "where ",
    " in ",
    "cdiv(",
    "align(",
    *("list[", "aux ", " if ", "len(", "min(", "int[", "//", "==", "<=", "0x", "1_0"),
]
WORDS += [
    "(" * 50,
    "+1" * 50,
    "9" * 20,
    "1e999",
    "inf",
    "nan",
    "None",
    '"',
    "\\",
    "²",
    "float4_e2m1fn",
]


def target(data):
    try:
        signature = parse(data.decode(errors="replace"))
    except SignatureError:
        return
    assert str(parse(str(signature))) == str(signature)


if __name__ == "__main__":
    fuzz(target, SEEDS, WORDS)
