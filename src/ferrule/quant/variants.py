"""The contract between `quant` and its back ends: one frozen description per kernel.

A variant's `signature()` declares the kernel. Every argument is an array; all that is static is
in the variant, from which a back end builds its implementation. `x` is float32, bfloat16 or
float16. Where `batched` is true the matrix is declared `[..., n]`, and m is the product of the
leading axes; the bytes are the same as for `[m, n]`. Any size may be 0. Every byte of every output
is written, padding included. docs/recipes.md gives the arithmetic.
"""

from __future__ import annotations

import struct
from dataclasses import dataclass

from ferrule.quant.scheme import WHOLE, WIDE, Scheme, Side, side_of

_ANY_WIDE = "{" + ", ".join(WIDE) + "}"
_WHERE = f" where T in {_ANY_WIDE}"


@dataclass(frozen=True)
class Amax:
    """`(x) -> (amax)`: the largest magnitude, starting from 0 and skipping NaN."""

    def signature(self) -> str:
        return f"ferrule::amax(x: T[*s]) -> (amax: float32[1]){_WHERE}"


@dataclass(frozen=True)
class TensorScale:
    """`(amax) -> (multiplier, scale)`: Current's m and 1 / m, or NVFP4's G and 1 / G."""

    scheme: Scheme

    def signature(self) -> str:
        return (
            f"{_name('tensor_scale', self.scheme)}(amax: float32[1])"
            " -> (multiplier: float32[1], scale: float32[1])"
        )


@dataclass(frozen=True)
class Quantize:
    """`(x, [multiplier | amax], [seed]) -> (data, [scale] for each side, [scale, amax])`.

    - cast: `(x) -> (data)`.
    - current: `(x, multiplier) -> (data)`, after `Amax` and `TensorScale`.
    - delayed: `(x, multiplier) -> (data, scale, amax)`: also 1 / multiplier, and the amax of x.
    - mx, blockwise: `(x) -> (data, scale)`.
    - nvfp4: `(x, amax) -> (data, scale)`; the kernel derives G from the tensor's amax.

    With layout "both" the rowwise `data` (and block `scale`) comes first, then the colwise one.
    `stochastic` adds `seed`, one 32-bit or 64-bit integer, as the last input.
    """

    scheme: Scheme
    #: "rowwise", "colwise" or "both".
    layout: str
    #: "compact", "padded" or "swizzled".
    scale_layout: str
    stochastic: bool = False

    @property
    def sides(self) -> tuple[Side, ...]:
        directions = {"rowwise": (False,), "colwise": (True,), "both": (False, True)}[self.layout]
        return tuple(side_of(self.scheme, colwise, self.scale_layout) for colwise in directions)

    @property
    def batched(self) -> bool:
        if self.stochastic or self.scheme.kind == "delayed":
            return False
        return all(_rows_are_independent(self.scheme, side) for side in self.sides)

    def signature(self) -> str:
        scheme, batched = self.scheme, self.batched
        inputs = [f"x: T[{_matrix(batched)}]"]
        if scheme.kind in ("current", "delayed"):
            inputs.append("multiplier: float32[1]")
        elif scheme.kind == "nvfp4":
            inputs.append("amax: float32[1]")
        outputs = []
        for side in self.sides:
            prefix = "colwise_" if side.colwise else ""
            outputs.append(f"{prefix}data: {_data(scheme, side, batched)}")
            if scheme.has_blocks:
                outputs.append(f"{prefix}scale: {_scales(scheme, side, batched)}")
        if scheme.kind == "delayed":
            outputs += ["scale: float32[1]", "amax: float32[1]"]
        name, where = _name("quantize", scheme, self.layout, self.scale_layout), _WHERE
        if self.stochastic:
            inputs.append("seed: S[1]")
            name += "_stochastic"
            where += ", S in {int32, uint32, int64, uint64}"
        return f"{name}({', '.join(inputs)}) -> ({', '.join(outputs)}){where}"


@dataclass(frozen=True)
class Dequantize:
    """`(data, [scale], [tensor]) -> (y)`, with y in the input's orientation.

    y is `value(code) * factor` in float32, rounded to nearest even in `output`. Cast has no
    `scale`. The factor is the scale's value (NaN for E8M0 255 and E4M3 0x7F), except that NVFP4
    combines the block's s with `tensor`, as `tensor_scale` says:

    - "amax": `(s * tensor) * rcp(2688)`
    - "factor": `s * tensor`
    - "divisor": `s / tensor`

    Which NaN comes out is not specified.
    """

    scheme: Scheme
    colwise: bool
    scale_layout: str
    output: str
    #: Empty except for NVFP4.
    tensor_scale: str = ""

    @property
    def side(self) -> Side:
        return side_of(self.scheme, self.colwise, self.scale_layout)

    @property
    def batched(self) -> bool:
        return _rows_are_independent(self.scheme, self.side)

    def signature(self) -> str:
        scheme, side, batched = self.scheme, self.side, self.batched
        inputs = [f"data: {_data(scheme, side, batched)}"]
        if scheme.has_blocks:
            inputs.append(f"scale: {_scales(scheme, side, batched)}")
        elif scheme.kind != "cast":
            inputs.append("scale: float32[1]")
        if self.tensor_scale:
            inputs.append("tensor: float32[1]")
        options = (_direction(side), self.scale_layout, self.tensor_scale, self.output)
        name = _name("dequantize", scheme, *options)
        return f"{name}({', '.join(inputs)}) -> (y: {self.output}[{_matrix(batched)}])"


@dataclass(frozen=True)
class Relayout:
    """`(data, scale) -> (result)`: the same block scales in another layout.

    `data` only fixes m and n, and the padding of `scale` is never read.
    """

    scheme: Scheme
    colwise: bool
    source_layout: str
    target_layout: str

    @property
    def source(self) -> Side:
        return side_of(self.scheme, self.colwise, self.source_layout)

    @property
    def target(self) -> Side:
        return side_of(self.scheme, self.colwise, self.target_layout)

    def signature(self) -> str:
        scheme, source = self.scheme, self.source
        name = _name("relayout", scheme, _direction(source), self.source_layout, self.target_layout)
        return (
            f"{name}(data: {_data(scheme, source, False)}, scale: {_scales(scheme, source, False)})"
            f" -> (result: {_scales(scheme, self.target, False)})"
        )


@dataclass(frozen=True)
class DelayedUpdate:
    """`(multiplier, history, amax) -> (new_multiplier, new_history)`, for a batch of states."""

    element: str
    margin: int
    #: "max" or "most_recent".
    algo: str
    hold_on_zero: bool

    def signature(self) -> str:
        margin = f"margin{self.margin}".replace("-", "minus")
        hold = "hold" if self.hold_on_zero else ""
        name = _name("update", Scheme("delayed", self.element), margin, self.algo, hold)
        return (
            f"{name}(multiplier: float32[..., 1], history: float32[..., h], amax: float32[..., 1])"
            " -> (new_multiplier: float32[..., 1], new_history: float32[..., h])"
        )


@dataclass(frozen=True)
class Measure:
    """`(x, y) -> (sums)`: the four fields of `quant.error.Measurement`. On the CPU only."""

    def signature(self) -> str:
        return (
            f"ferrule::measure(x: T[*s], y: U[*s]) -> (sums: float64[4]){_WHERE}, U in {_ANY_WIDE}"
        )


Variant = Amax | TensorScale | Quantize | Dequantize | Relayout | DelayedUpdate | Measure


def _rows_are_independent(scheme: Scheme, side: Side) -> bool:
    if side.colwise:
        return False
    plain = side.padding == (1, 1) and not side.scale_transposed
    return not scheme.has_blocks or (plain and side.block[0] == 1)


def _name(verb: str, scheme: Scheme, *options: str) -> str:
    """Spells out the variant, so that an exported program names the same kernel in any process."""
    words = [verb, scheme.kind, scheme.element.partition("_")[2]]
    if scheme.has_blocks:
        words.append("x".join(str(extent or "all") for extent in scheme.block))
    words += [scheme.rule, "pow2" if scheme.pow2 else ""]
    if scheme.epsilon:
        words.append("epsilon" + struct.pack(">f", scheme.epsilon).hex())
    if scheme.scale_dtype != "float32":
        words.append(scheme.scale_dtype)
    return "ferrule::" + "_".join(word for word in (*words, *options) if word)


def _direction(side: Side) -> str:
    return "colwise" if side.colwise else "rowwise"


def _matrix(batched: bool) -> str:
    return "..., n" if batched else "m, n"


def _data(scheme: Scheme, side: Side, batched: bool) -> str:
    return f"{scheme.element}[{'n, m' if side.transposed else _matrix(batched)}]"


def _scales(scheme: Scheme, side: Side, batched: bool) -> str:
    dims = [_cells(scheme, *axis) for axis in zip("mn", side.cell, side.block, strict=True)]
    if side.scale_transposed:
        dims.reverse()
    dims = [d if p == 1 else f"align({d}, {p})" for d, p in zip(dims, side.padding, strict=True)]
    if batched:
        dims[0] = "..."
    return f"{scheme.stored_scale}[{(' * ' if side.swizzled else ', ').join(dims)}]"


def _cells(scheme: Scheme, axis: str, cell: int, block: int) -> str:
    if cell == WHOLE:
        return "1"
    if cell == 1:
        return axis if block == 1 else f"{axis} / {block} * {block}"
    return f"{axis} / {cell}" if scheme.has_byte_scales else f"cdiv({axis}, {cell})"
