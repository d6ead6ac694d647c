"""The same block scales in another layout."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from ferrule.core import cpu
from ferrule.core.dtypes import DType
from ferrule.kernels.adapter import Tensor, adapter_for
from ferrule.quant import arrays
from ferrule.quant.ops.operation import (
    Operation,
    declare_data,
    declare_scales,
    kernel_name,
    run_on_shards,
    usual_rule,
)
from ferrule.quant.options import cache_by_options
from ferrule.quant.sharding import Blocks
from ferrule.quant.spec import QuantizedSpec, make_spec
from ferrule.quant.storage import Storage
from ferrule.signature.sharding import ShardingRule


@dataclass(frozen=True)
class Relayout(Operation):
    """`data` only fixes m and n, and the padding of `scale` is never read."""

    source: Storage
    target: Storage
    name = "relayout"

    def signature(self) -> str:
        source, target = self.source, self.target
        options = (source.layout, source.scale_layout, target.scale_layout)
        return (
            f"{kernel_name('relayout', source.format, usual_rule(source.format), *options)}"
            f"(data: {declare_data(source, False)}, scale: {declare_scales(source, False)})"
            f" -> (result: {declare_scales(target, False)})"
        )

    def cpu_options(self, types: Mapping[str, DType]) -> cpu.Options:
        return vars(self)


def relayout(
    spec: QuantizedSpec, scale_layout: object, data: Tensor, scale: Tensor
) -> tuple[QuantizedSpec, Tensor]:
    """The new spec, and the scales for it."""
    call = _prepare(spec, scale_layout, len(data.shape))
    if not call.moves_scales:
        return call.target, scale
    if not adapter_for(data).is_sharded(data):
        return call.target, call.run(data, scale)[0]
    blocks = Blocks([spec, call.target], spec.shape_of(data))
    rule = ShardingRule(blocks.factors, blocks.parts(spec, 2), (blocks.scale(call.target),))
    return call.target, run_on_shards("with_scale_layout", rule, call.run, [data, scale])[0]


class _Call:
    """The checked options of a call, and what follows from them. It is cached by the options."""

    def __init__(self, spec: QuantizedSpec, scale_layout: object, rank: int) -> None:
        spec.check_rank(rank)
        options = (spec.storage.layout, scale_layout, spec.axis, rank, spec.dtype)
        self._source = spec
        self.target = make_spec("with_scale_layout", spec.recipe, *options, spec.tensor_scale_kind)
        old, new = spec.storage, self.target.storage
        self.moves_scales = old != new and (old.is_padded or new.is_padded)

    def run(self, data: Tensor, scale: Tensor) -> list[Tensor]:
        source, target = self._source, self.target
        adapter, shape = adapter_for(data), source.shape_of(data)
        kernel = Relayout(source.storage, target.storage).kernel()
        moved = kernel(*source.flatten(adapter, shape, data, scale))
        return [arrays.reshape(adapter, moved, target.storage.scale_shape(shape, target.axis))]


_prepare = cache_by_options(_Call)
