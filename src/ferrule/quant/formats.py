"""A `Format` says what a quantized tensor holds, and a `Rule` how its scales were chosen."""

from __future__ import annotations

from typing import Final, NamedTuple, TypeAlias

from ferrule.core.dtypes import DType, lanes

E4M3: Final = DType["float8_e4m3fn"]
E5M2: Final = DType["float8_e5m2"]
E2M3: Final = DType["float6_e2m3fn"]
E3M2: Final = DType["float6_e3m2fn"]
E2M1: Final = DType["float4_e2m1fn"]
E8M0: Final = DType["float8_e8m0fnu"]
FLOAT32: Final = DType["float32"]
BFLOAT16: Final = DType["bfloat16"]
FLOAT16: Final = DType["float16"]
#: The types of unquantized values.
FLOAT_TYPES: Final = (FLOAT32, BFLOAT16, FLOAT16)

#: The rows and columns that share a scale.
Block: TypeAlias = tuple[int, int]
#: As the extent of a block: the whole axis.
WHOLE: Final = 0
PER_TENSOR: Final[Block] = (WHOLE, WHOLE)
PER_ROW: Final[Block] = (1, WHOLE)


class Format(NamedTuple):
    """A value is its code, times its block's scale, times the tensor scale if there is one."""

    element: DType
    block: Block = PER_TENSOR
    #: The type of the blocks' scales, or None if there are no scales.
    scale: DType | None = None
    #: Whether a float32 for the whole tensor comes on top of the blocks' scales, as in NVFP4.
    has_tensor_scale: bool = False

    @property
    def name(self) -> str:
        if self in _NAMES:
            return _NAMES[self]
        if self.scale is None:
            return f"{self.element} without scales"
        if not self.has_blocks:
            return f"{self.element} with one {self.scale} scale"
        rows, columns = (size or "all" for size in self.block)
        return f"{self.element} with {self.scale} scales per {rows}x{columns}"

    @property
    def is_packed(self) -> bool:
        """Whether a byte holds two codes."""
        return lanes(self.element) > 1

    @property
    def has_blocks(self) -> bool:
        return self.block != PER_TENSOR

    @property
    def has_2d_blocks(self) -> bool:
        return self.block[0] > 1

    @property
    def has_byte_scales(self) -> bool:
        """Such scales may be swizzled, and their blocks must divide the axis."""
        return self.scale is not None and self.scale.bits == 8

    @property
    def has_one_scale(self) -> bool:
        """Whether a single float32 is the only scale."""
        return self.scale is not None and not self.has_blocks

    @property
    def needs_amax(self) -> bool:
        """Whether the scales depend on the maximum of a whole tensor."""
        return self.has_tensor_scale or self.has_one_scale

    def grid(self, rows: int, columns: int) -> tuple[int, int]:
        """How many blocks a matrix has along each axis."""
        height, width = self.block
        return (-(-rows // height) if height else 1, -(-columns // width) if width else 1)

    def fits(self, columns: int) -> bool:
        """Whether a row may be this long. Only MX and NVFP4 need whole blocks."""
        return not self.has_byte_scales or self.has_2d_blocks or columns % self.block[1] == 0

    def refines(self, other: Format) -> bool:
        """Whether it has the same codes, and each of its blocks lies in one block of `other`."""
        pairs = zip(self.block, other.block, strict=True)
        return self.element is other.element and all(
            coarse == WHOLE or (fine != WHOLE and coarse % fine == 0) for fine, coarse in pairs
        )


class Rule(NamedTuple):
    """How a maximum becomes a scale. docs/recipes.md gives the arithmetic."""

    #: "amax", "delayed" or "search"; for E8M0 scales "up", "floor", "threshold" or "search".
    name: str = "amax"
    #: The last three are for float32 scales. `epsilon` is exactly a float32.
    pow2: bool = False
    epsilon: float = 0.0
    scale_dtype: DType = FLOAT32

    @property
    def is_delayed(self) -> bool:
        return self.name == "delayed"


FP8: Final = Format(E4M3, PER_TENSOR, FLOAT32)
FP8_CHANNEL: Final = Format(E4M3, PER_ROW, FLOAT32)
FP8_BLOCK: Final = Format(E4M3, (128, 128), FLOAT32)
MXFP8: Final = Format(E4M3, (1, 32), E8M0)
MXFP6: Final = Format(E2M3, (1, 32), E8M0)
MXFP4: Final = Format(E2M1, (1, 32), E8M0)
NVFP4: Final = Format(E2M1, (1, 16), E4M3, has_tensor_scale=True)

FORMATS: Final = {
    "fp8": FP8,
    "fp8-channel": FP8_CHANNEL,
    "fp8-block": FP8_BLOCK,
    "mxfp8": MXFP8,
    "mxfp6": MXFP6,
    "mxfp4": MXFP4,
    "nvfp4": NVFP4,
}
_NAMES: Final = {format: name for name, format in FORMATS.items()}
