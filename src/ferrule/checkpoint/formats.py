"""How a weight's values are stored, whatever a dialect calls its tensors."""

from __future__ import annotations

from typing import Literal, NamedTuple

E4M3 = "float8_e4m3fn"
E5M2 = "float8_e5m2"
E2M1 = "float4_e2m1fn"
E8M0 = "float8_e8m0fnu"
DENSE = ("bfloat16", "float16", "float32")

#: Rows and columns that share a scale. None spans the whole axis.
Block = tuple[int | None, int | None]
ScaleKind = Literal["float", "e8m0", "e4m3"]
PER_TENSOR: Block = (None, None)
PER_ROW: Block = (1, None)


class Format(NamedTuple):
    element: str
    block: Block
    scale: ScaleKind

    @property
    def name(self) -> str:
        if self in _NAMES:
            return _NAMES[self]
        rows, columns = (size or "all" for size in self.block)
        return f"{self.element} with {self.scale} scales per {rows}x{columns}"

    @property
    def is_packed(self) -> bool:
        return self.element == E2M1

    @property
    def has_global_scale(self) -> bool:
        return self.scale == "e4m3"

    @property
    def needs_amax(self) -> bool:
        """Whether all of a weight must be seen before any of it can be quantized."""
        return self.has_global_scale or self.block == PER_TENSOR

    @property
    def is_tiled(self) -> bool:
        """Whether it is FP8 in blocks of several rows, as fp8-block is."""
        return (self.block[0] or 1) > 1

    def grid(self, rows: int, columns: int) -> tuple[int, int]:
        """The shape of the scales of a matrix."""
        height, width = self.block
        return (-(-rows // height) if height else 1, -(-columns // width) if width else 1)

    def refines(self, other: Format) -> bool:
        """Whether it has the same codes, and each of its blocks lies in one block of `other`."""
        pairs = zip(self.block, other.block, strict=True)
        return self.element == other.element and all(
            coarse is None or (fine is not None and coarse % fine == 0) for fine, coarse in pairs
        )

    def fits(self, columns: int) -> bool:
        """Only float scales may cover a partial block."""
        return self.scale == "float" or self.is_tiled or columns % (self.block[1] or 1) == 0


FP8 = Format(E4M3, PER_TENSOR, "float")
FP8_CHANNEL = Format(E4M3, PER_ROW, "float")
FP8_BLOCK = Format(E4M3, (128, 128), "float")
MXFP8 = Format(E4M3, (1, 32), "e8m0")
MXFP4 = Format(E2M1, (1, 32), "e8m0")
NVFP4 = Format(E2M1, (1, 16), "e4m3")

RECIPES = {
    "fp8": FP8,
    "fp8-channel": FP8_CHANNEL,
    "fp8-block": FP8_BLOCK,
    "mxfp8": MXFP8,
    "mxfp4": MXFP4,
    "nvfp4": NVFP4,
}
_NAMES = {form: name for name, form in RECIPES.items()}

#: The rules that choose a block's scale. The first, the default, has the least KL divergence.
RULES = {
    FP8_CHANNEL: ("search", "amax"),
    MXFP8: ("up", "floor", "threshold", "search"),
    MXFP4: ("threshold", "up", "floor", "search"),
    NVFP4: ("search", "amax"),
}
