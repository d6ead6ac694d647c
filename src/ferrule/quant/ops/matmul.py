"""The product of activations and a quantized weight, which is never expanded."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Final, NamedTuple

from ferrule.core import cpu
from ferrule.core.dtypes import DType
from ferrule.core.errors import Code, Error
from ferrule.kernels.adapter import Tensor, adapter_for
from ferrule.kernels.kernel import Kernel
from ferrule.quant import groups
from ferrule.quant.formats import FLOAT32
from ferrule.quant.ops.operation import (
    ANY_FLOAT,
    Operation,
    declare_scales,
    kernel_name,
    layout_in_name,
    usual_rule,
)
from ferrule.quant.storage import Storage

NO_WEIGHT_GRADIENT: Final = (
    "a Quantized weight has no gradient; stop the gradient before quantizing it, or pass the "
    "unquantized weight and a recipe to ferrule.linear"
)


class Operands(NamedTuple):
    """The arrays of a product. Those that it lacks are None."""

    x: Tensor
    data: Tensor
    scale: Tensor
    tensor_scale: Tensor
    sizes: Tensor
    bias: Tensor


@dataclass(frozen=True)
class Matmul(Operation):
    """`(x, data, [scale], [tensor], [sizes], bias) -> (y)`, for a rowwise weight w[m, n].

    y is `x @ w.T + bias`, summed in float32. With `grouped`, w is [e, m, n], and its matrix i takes
    the next `sizes[i]` rows of x.
    """

    storage: Storage
    output: DType
    #: As for `Dequantize`.
    tensor_scale: str
    grouped: bool = False
    #: Whether w is a stack, whose matrices have arrays of their own.
    stacked: bool = False
    #: Whether y is `x @ w` instead, with no bias.
    backward: bool = False
    name = "matmul"
    has_gpu_kernel = False

    @property
    def has_flat_scales(self) -> bool:
        """Whether the block scales are those of one matrix with the rows of all groups."""
        return self.grouped and not self.stacked and not self.storage.has_independent_rows

    def signature(self) -> str:
        storage, format = self.storage, self.storage.format
        rows, each = ("r", "e, ") if self.grouped else ("...", "")
        number = "float32[e, 1]" if self.stacked else "float32[1]"
        inner, outer = "mn" if self.backward else "nm"
        inputs = [f"x: T[{rows}, {inner}]", f"data: {format.element}[{each}m, n]"]
        if self.has_flat_scales:
            inputs.append(f"scale: {declare_scales(storage, False, rows='e * m')}")
        elif format.has_blocks:
            inputs.append(f"scale: {declare_scales(storage, False).replace('[', '[' + each)}")
        elif format.has_one_scale:
            inputs.append(f"scale: {number}")
        if self.tensor_scale:
            inputs.append(f"tensor: {number}")
        types = [f"T in {ANY_FLOAT}"]
        if self.grouped:
            inputs.append("sizes: I[e]")
            types.append("I in {int32, int64}")
        if not self.backward:
            inputs.append(f"bias: B[{each}m]?")
            types.append(f"B in {ANY_FLOAT}")
        flags = [flag for flag in ("grouped", "stacked", "backward") if getattr(self, flag)]
        options = (layout_in_name(storage), self.tensor_scale, *flags, self.output.name)
        name = kernel_name("matmul", format, usual_rule(format), *options)
        result = f"y: {self.output}[{rows}, {outer}]"
        return f"{name}({', '.join(inputs)}) -> ({result}) where {', '.join(types)}"

    def cpu_options(self, types: Mapping[str, DType]) -> cpu.Options:
        return {**vars(self), "format": self.storage.format, "B": types.get("B", FLOAT32)}

    @functools.cache  # noqa: B019 (Kernels are declared for good.)
    def kernel(self) -> Kernel:
        declared = super().kernel()
        declared.vjp(self._vjp)
        return declared

    def reversed(self, output: DType) -> Matmul:
        """The product that gives the gradient of x."""
        return replace(self, backward=not self.backward, output=output)

    def present(self) -> list[bool]:
        """Which of the `Operands` the kernel takes."""
        has_scale, has_tensor = self.storage.format.scale is not None, bool(self.tensor_scale)
        return [True, True, has_scale, has_tensor, self.grouped, not self.backward]

    def _vjp(self, inputs: Sequence[Tensor], _: object, cotangents: Sequence[Tensor]) -> Any:
        """For Paddle and exported programs. Others use a rule that saves neither x nor y."""
        given = iter(inputs)
        operands = Operands(*[next(given) if taken else None for taken in self.present()])
        adapter, (dy,) = adapter_for(operands.x), cotangents
        if any(a is not None and adapter.needs_gradient(a) for a in operands[1:4]):
            raise Error(f"linear: {NO_WEIGHT_GRADIENT}", code=Code.UNIMPLEMENTED)
        weight = [array for array in operands[1:5] if array is not None]
        dx = self.reversed(adapter.describe(operands.x).dtype).kernel()(dy, *weight)
        gradients = [dx, *[None] * len(weight)]
        if operands.bias is not None:
            total = groups.sum_rows(dy, operands.sizes)
            gradients.append(adapter.astype(total, adapter.describe(operands.bias).dtype))
        return (*gradients, *[None] * (len(inputs) - len(gradients)))
