"""What the arithmetic instructions of PTX compute, on arrays with one entry for each thread.

This is a reading of the PTX manual, not a GPU. Every register is held as uint64.
"""

import functools
import operator

import ml_dtypes
import numpy as np

TYPES = {
    **{f"{kind}{bits}": np.dtype(f"u{bits // 8}") for kind in "bu" for bits in (8, 16, 32, 64)},
    **{f"s{bits}": np.dtype(f"i{bits // 8}") for bits in (8, 16, 32, 64)},
    "f16": np.dtype("f2"),
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "f32": np.dtype("f4"),
    "pred": np.dtype(bool),
}
# The type, the largest value, and what NaN becomes.
_NARROW = {
    "e4m3": (ml_dtypes.float8_e4m3fn, 448, 0x7F),
    "e5m2": (ml_dtypes.float8_e5m2, 57344, 0x7F),
    "e2m3": (ml_dtypes.float6_e2m3fn, 7.5, 0x1F),
    "e3m2": (ml_dtypes.float6_e3m2fn, 28, 0x1F),
    "e2m1": (ml_dtypes.float4_e2m1fn, 6, 0x07),
}
# Any other modifier, such as .ftz, .approx or .full, is refused: it would change the bits.
_UNDERSTOOD = {"rn", "lo"}
_COMPARISONS = {name: getattr(operator, name) for name in ("eq", "lt", "le", "gt", "ge")}


def typed(register, kind):
    return register.astype(f"u{TYPES[kind].itemsize}").view(TYPES[kind])


def bits(value):
    """Signed values are extended, as they are into a wider register."""
    if value.dtype.kind in "biu":
        return value.astype(np.uint64)
    return value.view(f"u{value.itemsize}").astype(np.uint64)


def _skipping_nan(choose):
    def apply(a, b):
        return np.where(a != a, b, np.where(b != b, a, choose(a, b)))

    return lambda *values: functools.reduce(apply, values)


def _divide(a, b):
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


_PLAIN = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "mad": lambda a, b, c: a * b + c,
    "div": _divide,
    "rem": np.fmod,
    "neg": operator.neg,
    "abs": np.abs,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "min": _skipping_nan(np.minimum),
    "max": _skipping_nan(np.maximum),
}


def _compare(how, a, b):
    unordered = (a != a) | (b != b)
    if how in ("nan", "num"):
        return unordered == (how == "nan")
    ordered = (a < b) | (a > b) if how[:2] == "ne" else _COMPARISONS[how[:2]](a, b)
    return ordered | unordered if how.endswith("u") else ordered


def _narrow(register, name):
    element, largest, nan = _NARROW[name]
    value = typed(register, "f32")
    codes = np.clip(value, -largest, largest).astype(element).view(np.uint8)
    return bits(np.where(value != value, np.uint8(nan), codes))


def _convert(words, *sources):
    *how, target, source = words
    if target[:4] in _NARROW and how == ["rn", "satfinite"]:
        upper, lower = (_narrow(register, target[:4]) for register in sources)
        return upper << (4 if target == "e2m1x2" else 8) | lower
    if source[:4] in _NARROW and target == "f16x2":
        codes = (typed(sources[0] >> shift, "u8") for shift in (8, 0))
        upper, lower = (
            bits(c.view(_NARROW[source[:4]][0]).astype("f4").astype("f2")) for c in codes
        )
        return upper << 16 | lower
    if target.endswith("x2"):
        upper, lower = (_convert([*how, target[:-2], source], register) for register in sources)
        return upper << 16 | lower
    assert how in ([], ["rn"], ["rzi"]), f"cvt.{words} is not modelled"
    return bits(typed(sources[0], source).astype(TYPES[target]))


def _permute(a, b, selector):
    pool = bits(typed(a, "u32")) | b << 32
    result = np.zeros_like(a)
    for place in range(4):
        choice = selector >> 4 * place
        byte = pool >> 8 * (choice & 7) & 0xFF
        result |= np.where(choice & 8, (byte >> 7) * 0xFF, byte) << 8 * place
    return result


def _on_bits(name, words, a, *rest):
    kind = words[-1]
    width = 8 * TYPES[kind].itemsize
    a, rest = bits(typed(a, kind)), [bits(typed(r, "u32")) for r in rest[-2:]] + list(rest[:-2])
    shifted = a.view(np.int64) if kind[0] == "s" else a
    match name, rest:
        case "shl", [count]:
            return a << count
        case "shr", [count]:
            return bits(shifted >> count.astype(shifted.dtype))
        case "bfe", [start, length]:
            top = np.minimum(start + length, width)
            kept = shifted << (64 - top).astype(shifted.dtype)
            return bits(kept >> (64 - top + start).astype(shifted.dtype))
        case "bfi", [start, length, into]:
            mask = ((np.uint64(1) << length) - 1) << start
            return into & ~mask | a << start & mask
        case "shf", [upper, count] if words[1] == "wrap":
            pool = upper << 32 | a
            return pool << (count & 31) >> 32 if words[0] == "l" else pool >> (count & 31)
    raise NotImplementedError(name)


def compute(name, words, sources):
    """The result of `name.words...` on source registers."""
    kind = words[-1]
    if name == "cvt":
        return _convert(words, *sources)
    if name == "prmt":
        return _permute(*sources)
    if name == "selp":
        return np.where(sources[2], sources[0], sources[1])
    if name in ("shl", "shr", "bfe", "bfi", "shf"):
        return _on_bits(name, words, *sources)
    if kind.endswith("x2"):
        width = 8 * TYPES[kind[:-2]].itemsize
        halves = ([register >> shift for register in sources] for shift in (width, 0))
        upper, lower = (compute(name, [*words[:-1], kind[:-2]], half) for half in halves)
        return upper << width | lower
    values = [typed(register, kind) for register in sources]
    if name == "setp":
        return bits(_compare(*words[:-1], *values))
    if words[0] == "wide":
        return bits(values[0]) * bits(values[1]) + (sources[2] if name == "mad" else 0)
    if words[0] == "hi" and name == "mul":
        exact = values[0].astype(object) * values[1].astype(object) >> 8 * values[0].itemsize
        return bits(exact.astype(TYPES[kind]))
    assert _UNDERSTOOD.issuperset(words[:-1]), f"{name}.{words} is not modelled"
    # Without a rounding mode, ptxas is free to fuse a product into a sum.
    assert not (name in ("add", "sub", "mul") and words == ["f32"]), f"{name}.f32 may be fused"
    return bits(_PLAIN[name](*values))
