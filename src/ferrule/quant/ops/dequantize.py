"""From codes and scales to values."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Final

from ferrule.core import cpu
from ferrule.core.dtypes import DType, DTypeLike
from ferrule.core.errors import ShapeError
from ferrule.kernels.adapter import Tensor, adapter_for
from ferrule.quant import arrays, stacks
from ferrule.quant.formats import FLOAT_TYPES, Rule
from ferrule.quant.ops.operation import (
    Operation,
    declare_data,
    declare_matrix,
    declare_scales,
    kernel_name,
    layout_in_name,
    run_on_shards,
    usual_rule,
)
from ferrule.quant.options import cache_by_options, choose_dtype
from ferrule.quant.sharding import Blocks
from ferrule.quant.spec import ANY_RANK, QuantizedSpec
from ferrule.quant.storage import Storage, as_matrix
from ferrule.signature.sharding import ShardingRule

#: How NVFP4's tensor scale is applied, for each way to give it.
_ROLES: Final = {"amax": "amax", "global_scale": "factor", "global_divisor": "divisor"}


@dataclass(frozen=True)
class Dequantize(Operation):
    """`(data, [scale], [tensor]) -> (y)`, with y in the input's orientation.

    y is `value(code) * factor` in float32, rounded to nearest even in `output`. The factor is the
    scale's value (NaN for E8M0 255 and E4M3 0x7F), except that NVFP4 combines the block's s with
    `tensor`, as `tensor_scale` says:
    - "amax": `(s * tensor) * rcp(2688)`
    - "factor": `s * tensor`
    - "divisor": `s / tensor`

    rcp(c) is 1 / c rounded to float32. On a CPU, every NaN in y is the positive quiet one.
    """

    storage: Storage
    output: DType
    tensor_scale: str = ""
    #: Only the name differs, and exported programs hold it.
    is_delayed: bool = False
    name = "dequantize"

    def signature(self) -> str:
        storage, format = self.storage, self.storage.format
        batched = storage.has_independent_rows
        inputs = [f"data: {declare_data(storage, batched)}"]
        if format.has_blocks:
            inputs.append(f"scale: {declare_scales(storage, batched)}")
        elif format.has_one_scale:
            inputs.append("scale: float32[1]")
        if self.tensor_scale:
            inputs.append("tensor: float32[1]")
        rule = Rule("delayed") if self.is_delayed else usual_rule(format)
        options = (storage.layout, layout_in_name(storage), self.tensor_scale, self.output.name)
        name = kernel_name("dequantize", format, rule, *options)
        return f"{name}({', '.join(inputs)}) -> (y: {self.output}[{declare_matrix(batched)}])"

    def cpu_options(self, types: Mapping[str, DType]) -> cpu.Options:
        return {**vars(self), "format": self.storage.format}


def tensor_scale_role(spec: QuantizedSpec) -> str:
    return _ROLES[spec.tensor_scale_kind] if spec.format.has_tensor_scale else ""


def dequantize_parts(
    spec: QuantizedSpec,
    dtype: DTypeLike | None,
    data: Tensor,
    scale: Tensor,
    tensor_scale: Tensor,
    out: Tensor,
) -> Tensor:
    if stacks.is_stack(spec, data, scale, tensor_scale):
        if out is not None:
            arrays.check_contiguous(adapter_for(data), out, "dequantize: out")
        each = stacks.matrices(data, scale, tensor_scale, out)
        values = [dequantize_parts(spec, dtype, *matrix) for matrix in each]
        return stacks.stack(values) if out is None else out
    call = _prepare(spec, dtype, len(data.shape))
    operands = [data] if spec.format.scale is None else [data, scale]
    if spec.format.has_tensor_scale:
        operands.append(tensor_scale)
    if not adapter_for(data).is_sharded(data):
        return call.run(*operands, out=out)[0]
    blocks = Blocks([spec], spec.shape_of(data))
    rule = ShardingRule(blocks.factors, blocks.parts(spec, len(operands)), (blocks.values(),))
    return run_on_shards("dequantize", rule, call.run, operands, out)[0]


class _Call:
    """The checked options of a call, and what follows from them. It is cached by the options."""

    def __init__(self, spec: QuantizedSpec, dtype: DTypeLike | None, rank: int) -> None:
        spec.check_rank(rank)
        wanted = spec.dtype if dtype is None else dtype
        output = choose_dtype("dequantize: dtype", wanted, FLOAT_TYPES)
        role = tensor_scale_role(spec)
        self._kernel = Dequantize(spec.storage, output, role, spec.recipe._rule.is_delayed).kernel()
        self._spec = spec

    def run(self, *operands: Tensor, out: Tensor = None) -> list[Tensor]:
        spec = self._spec
        if spec.rank in (ANY_RANK, 2):
            return [self._kernel(*operands, out=out)]
        adapter, shape = adapter_for(operands[0]), spec.shape_of(operands[0])
        data, *scales = operands
        if spec.format.has_blocks:
            data, scales[0] = spec.flatten(adapter, shape, data, scales[0])
        else:
            data, _ = spec.flatten(adapter, shape, data, None)
        if out is None:
            return [adapter.reshape(self._kernel(data, *scales), shape)]
        arrays.check_contiguous(adapter, out, "dequantize: out")
        if tuple(out.shape) != shape:
            raise ShapeError(f"dequantize: shape of out is expected to be {shape}, not {out.shape}")
        view = adapter.reshape(out, as_matrix(shape, spec.axis))
        values = self._kernel(data, *scales, out=view)
        return [out if values is view else adapter.reshape(values, shape)]


_prepare = cache_by_options(_Call)
