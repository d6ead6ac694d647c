"""Small Triton kernels, as a user would write them."""

import itertools

import triton
import triton.language as tl

import ferrule

_serial = itertools.count()
SCALE = "(x: T[..., n], factor: float) -> (y: T[..., n]) where T in {float32, bfloat16}"


@triton.jit
def scale(x, factor, y, size, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + index, tl.load(x + index, index < size) * factor, index < size)


@triton.jit
def row_sums(x, bias, y, n, row_step, step, negate: tl.constexpr, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    total = tl.sum(tl.load(x + tl.program_id(0) * row_step + columns * step, columns < n, 0.0))
    if bias is not None:
        total += tl.load(bias)
    tl.store(y + tl.program_id(0), -total if negate else total)


@triton.jit
def count(x, total):
    tl.atomic_add(total, tl.load(x + tl.program_id(0)))


@triton.jit
def takes(x, a: tl.int32, b: tl.float64, c, d=5):
    pass


@triton.jit
def broken(x):
    tl.arange(0, 3)


def declare(signature, function, **launch):
    """A kernel of its own for each test, so that nothing is loaded yet."""
    kernel = ferrule.kernel(f"samples::{function.__name__}{next(_serial)}{signature}")
    kernel.implement(ferrule.triton(function, **launch), backend="cuda")
    return kernel


def scaling():
    return declare(SCALE, scale, grid="cdiv(size, BLOCK)", values={"size": "x.size", "BLOCK": 512})
