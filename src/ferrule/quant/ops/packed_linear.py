"""Linear layers on a `Quantized` weight: their checks, their gradient and their sharding."""

from __future__ import annotations

from collections.abc import Sequence

from ferrule.core.dtypes import DTypeLike, lanes
from ferrule.core.errors import Code, DeviceError, Error, ShapeError
from ferrule.kernels.adapter import Adapter, Differentiable, Tensor, adapter_for
from ferrule.quant import arrays, groups, stacks
from ferrule.quant.formats import FLOAT32, FLOAT_TYPES, WHOLE
from ferrule.quant.ops import slabs
from ferrule.quant.ops.dequantize import tensor_scale_role
from ferrule.quant.ops.matmul import NO_WEIGHT_GRADIENT, Matmul, Operands
from ferrule.quant.ops.operation import run_on_shards
from ferrule.quant.ops.quantize import fake_quantize
from ferrule.quant.options import cache_by_options, choose_dtype
from ferrule.quant.quantized import Quantized
from ferrule.quant.recipes import Recipe, resolve_single
from ferrule.quant.sharding import Blocks
from ferrule.quant.spec import ANY_RANK, QuantizedSpec
from ferrule.signature.sharding import AxisMapping, AxisMappings, Factor, ShardingRule


def packed_linear(
    recipe: Recipe | str | None, x: Tensor, q: Quantized, sizes: Tensor, bias: Tensor
) -> Tensor:
    """`linear`, or with `sizes`, `grouped_linear`."""
    adapter, grouped = adapter_for(x), sizes is not None
    label = "grouped_linear" if grouped else "linear"
    _check_weight(label, adapter, q, 3 if grouped else 2)
    if grouped:
        sizes = arrays.to_framework_of(x, sizes, f"{label}: sizes")
    if bias is not None:
        bias = arrays.to_framework_of(x, bias, f"{label}: bias")
    groups.check_operands(label, x, q.shape, sizes, bias)

    stacked = grouped and stacks.is_stack(q._spec, q.data, q.scale, q._tensor_scale)
    output = adapter.autocast_type(x) or x.dtype
    if recipe is not None:
        if resolve_single(recipe)._rule.is_delayed:
            raise Error(f"{label}: Delayed needs a state, which {label} does not keep")
        # No narrower type holds every code times its scales.
        x = fake_quantize(arrays.as_float32(x, f"{label}: dtype of x"), recipe)
    elif output != x.dtype:
        x = adapter.astype(x, choose_dtype(f"{label}: dtype of x", output, FLOAT_TYPES))
    product = _product(q._spec, grouped, stacked, False, x.dtype, output)
    scale = q.scale
    if product.operation.has_flat_scales:
        scale = q._spec.flatten(adapter, q.shape, q.data, scale)[1]
    tensor_scale = q._tensor_scale if q._spec.format.has_tensor_scale else None
    return adapter.custom_gradient(product, x, q.data, scale, tensor_scale, sizes, bias)


def _check_weight(label: str, adapter: Adapter, q: Quantized, rank: int) -> None:
    other = adapter_for(q.data)
    if other is not adapter:
        raise DeviceError(
            f"{label}: the weight is expected to hold {adapter.name} arrays like x, but holds "
            f"{other.name} arrays; ferrule.to converts either of them"
        )
    if q._spec.storage.colwise or q._spec.axis != -1:
        raise ShapeError(
            f"{label}: the weight is expected to be rowwise with flatten_axis=-1, but is "
            f"{q.layout} with flatten_axis={q.flatten_axis}"
        )
    if len(q.data.shape) != rank:
        wanted = "[experts, out, in]" if rank == 3 else "[out, in]"
        raise ShapeError(f"{label}: the weight is expected to be {wanted}, but got {q.shape}")


class _Product(Differentiable):
    """Its inputs are the `Operands`."""

    def __init__(
        self,
        spec: QuantizedSpec,
        grouped: bool,
        stacked: bool,
        backward: bool,
        x_dtype: DTypeLike,
        output: DTypeLike,
    ) -> None:
        self._label = "grouped_linear" if grouped else "linear"
        self._x_dtype = arrays.float_type(f"{self._label}: dtype of x", x_dtype)
        self._output = arrays.float_type(f"{self._label}: dtype of x", output)
        self._spec = spec if spec.rank == ANY_RANK else spec._replace(rank=2)
        self._kind = (grouped, stacked, backward)
        self.operation = Matmul(spec.storage, self._output, tensor_scale_role(spec), *self._kind)
        self._kernel, self._present = self.operation.kernel(), self.operation.present()

    def forward(self, *operands: Tensor) -> Tensor:
        adapter = adapter_for(operands[0])
        if adapter.is_sharded(operands[0]) or adapter.is_sharded(operands[1]):
            return self._on_shards(Operands(*operands))
        return self._on_one_device(adapter, operands)

    def saves(self, needed: Sequence[bool]) -> tuple[bool, ...]:
        return False, True, True, True, True, False

    def backward(
        self, inputs: Sequence[Tensor], dy: Tensor, needed: Sequence[bool]
    ) -> tuple[Tensor, ...]:
        if any(needed[1:4]):
            raise Error(f"{self._label}: {NO_WEIGHT_GRADIENT}", code=Code.UNIMPLEMENTED)
        adapter, sizes, dx, dbias = adapter_for(dy), inputs[4], None, None
        if needed[0]:
            grouped, stacked, backward = self._kind
            other = _product(self._spec, grouped, stacked, not backward, dy.dtype, self._x_dtype)
            dx = adapter.custom_gradient(other, dy, *inputs[1:5], None)
        if needed[5] and sizes is not None and adapter.is_sharded(dy):
            columns = (AxisMapping(1, 0, dy.shape[1]),)
            rule = ShardingRule((Factor(dy.shape[1]),), (columns, ()), (columns,))
            (dbias,) = run_on_shards(self._label, rule, _sum_rows, (dy, sizes))
        elif needed[5]:
            dbias = groups.sum_rows(dy, sizes)
        return dx, None, None, None, None, dbias

    def _on_one_device(self, adapter: Adapter, operands: Sequence[Tensor]) -> Tensor:
        if not adapter.is_on_gpu(operands[1]):
            pairs = zip(operands, self._present, strict=True)
            return self._kernel(*[array for array, taken in pairs if taken])
        return slabs.multiply(self.operation, self._spec, Operands(*operands))

    def _on_shards(self, operands: Operands) -> Tensor:
        """The shards' sums are float32, so that the result is rounded once, after the bias."""
        partial = _product(self._spec, *self._kind, self._x_dtype, FLOAT32)
        rule, bias_mappings = _sharding_rule(self.operation, self._spec, operands)
        given = [array for array in operands[:5] if array is not None]
        (y,) = run_on_shards(self._label, rule, partial._shard_sums, given)
        if operands.bias is None:
            return adapter_for(y).astype(y, self._output)
        given = [array for array in (y, operands.bias, operands.sizes) if array is not None]
        mappings = (rule.results[0], bias_mappings, ())[: len(given)]
        rule = ShardingRule(rule.factors, mappings, rule.results)
        return run_on_shards(self._label, rule, self._shard_result, given)[0]

    def _shard_sums(self, *shards: Tensor) -> tuple[Tensor]:
        given = iter(shards)
        operands = [next(given) if taken else None for taken in self._present[:5]]
        return (self._on_one_device(adapter_for(shards[0]), [*operands, None]),)

    def _shard_result(self, y: Tensor, bias: Tensor, sizes: Tensor = None) -> tuple[Tensor]:
        return (groups.add_bias(y, bias, sizes, self._output),)


_product = cache_by_options(_Product)


def _sum_rows(dy: Tensor, sizes: Tensor) -> tuple[Tensor]:
    return (groups.sum_rows(dy, sizes),)


def _sharding_rule(
    operation: Matmul, spec: QuantizedSpec, operands: Operands
) -> tuple[ShardingRule, AxisMappings]:
    """The rule for the product without its bias, and the mappings of the bias.

    The factors are the weight's rows and columns where its blocks allow, and then the rows of x
    unless they are grouped.
    """
    *count, height, width = arrays.shape_of(operands.data, spec.format.element)
    is_flat = operation.has_flat_scales
    blocks = Blocks([spec], (count[0] * height if is_flat else height, width))
    factors, values = list(blocks.factors), list(blocks.values())
    data, scale = list(blocks.data(spec)), list(blocks.scale(spec))
    if blocks.axes == [0] and spec.format.block[1] == WHOLE:
        # Every shard of a row can use the row's one scale.
        factors.append(Factor(width))
        values.append(AxisMapping(1, 1, width))
        data.append(AxisMapping(1, 1, width // lanes(spec.format.element)))
    if is_flat and blocks.axes[:1] == [0]:  # Those scales would be cut between the groups.
        factors, values, data, scale = factors[1:], *map(_without_first, (values, data, scale))

    batch = () if operation.grouped else tuple(operands.x.shape[:-1])
    rows = [AxisMapping(axis, len(factors) + axis, size) for axis, size in enumerate(batch)]

    def along(weight_axis: int, axis: int) -> list[AxisMapping]:
        return [mapping._replace(axis=axis) for mapping in values if mapping.axis == weight_axis]

    def behind(mappings: Sequence[AxisMapping], axes: int) -> AxisMappings:
        return tuple(mapping._replace(axis=mapping.axis + axes) for mapping in mappings)

    inner, last = 0 if operation.backward else 1, len(operands.x.shape) - 1
    x, y = (*rows, *along(inner, last)), (*rows, *along(1 - inner, last))
    each = (x, behind(data, len(count)), behind(scale, 0 if is_flat else len(count)), (), ())
    pairs = zip(each, operands[:5], strict=True)
    mappings = tuple(own for own, array in pairs if array is not None)
    rule = ShardingRule((*factors, *map(Factor, batch)), mappings, (y,), sums=(0,))
    return rule, tuple(along(0, len(count)))


def _without_first(mappings: Sequence[AxisMapping]) -> list[AxisMapping]:
    return [mapping._replace(factor=mapping.factor - 1) for mapping in mappings if mapping.factor]
