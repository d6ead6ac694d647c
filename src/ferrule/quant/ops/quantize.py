"""From an array to a `Quantized`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, overload

from ferrule.core import cpu, saving
from ferrule.core.dtypes import DType, DTypeLike
from ferrule.core.errors import Error, ShapeError
from ferrule.core.tracing import never_rewritten
from ferrule.kernels.adapter import Adapter, Tensor, TensorT, adapter_for
from ferrule.quant import arrays
from ferrule.quant.delayed import DelayedState
from ferrule.quant.formats import FLOAT32, FLOAT_TYPES, PER_ROW, Format, Rule
from ferrule.quant.ops.amax import amax as find_amax
from ferrule.quant.ops.hadamard_amax import hadamard_amax
from ferrule.quant.ops.operation import (
    ANY_FLOAT,
    GRADIENT_ADVICE,
    Operation,
    declare_data,
    declare_matrix,
    declare_scales,
    kernel_name,
    layout_in_name,
    run_on_shards,
)
from ferrule.quant.ops.tensor_scale import TensorScale
from ferrule.quant.options import cache_by_options, choose, choose_dtype
from ferrule.quant.quantized import Quantized
from ferrule.quant.recipes import Delayed, Recipe, check_hadamard, resolve_single
from ferrule.quant.sharding import Blocks
from ferrule.quant.spec import ANY_RANK, QuantizedSpec, make_spec
from ferrule.quant.storage import (
    BothDirections,
    Direction,
    Layout,
    ScaleLayout,
    Storage,
    as_matrix,
    layout_name,
)
from ferrule.signature.binding import Shape
from ferrule.signature.sharding import ShardingRule

#: The blocks of float32 scales that the tuned CPU kernel has.
_TUNED_BLOCKS = (PER_ROW, (1, 128), (128, 128))


def output_names(storage: Storage) -> tuple[str, str]:
    """What the signature calls one direction's codes and block scales."""
    prefix = "colwise_" if storage.colwise else ""
    return f"{prefix}data", f"{prefix}scale"


@dataclass(frozen=True)
class Quantize(Operation):
    """`(x, [multiplier | amax], [seed]) -> (data, [scale] for each storage, [scale, amax])`.

    - No scales: `(x) -> (data)`.
    - One scale: `(x, multiplier) -> (data)`. The delayed rule also gives 1 / multiplier and the
      amax of x.
    - Block scales: `(x) -> (data, scale)`.
    - Block scales and a tensor scale: `(x, amax) -> (data, scale)`.

    `stochastic` adds `seed`, one 32-bit or 64-bit integer, as the last input. With `hadamard`, the
    colwise storage holds the transform of x, and has an amax of its own after the rowwise one's.
    """

    #: One direction, or the rowwise and then the colwise one.
    storages: tuple[Storage, ...]
    rule: Rule
    stochastic: bool = False
    hadamard: bool = False

    @property
    def format(self) -> Format:
        return self.storages[0].format

    @property
    def searches_float_scales(self) -> bool:
        return self.format.scale is FLOAT32 and self.rule.name == "search"

    @property
    def name(self) -> str:
        format = self.format
        is_tuned = not format.has_blocks or format.has_byte_scales or format.block in _TUNED_BLOCKS
        return "quantize" if is_tuned and not self.searches_float_scales else "quantize_blocks"

    @property
    def has_gpu_kernel(self) -> bool:
        return not self.searches_float_scales

    @property
    def batched(self) -> bool:
        if self.stochastic or self.rule.is_delayed:
            return False
        return all(storage.has_independent_rows for storage in self.storages)

    def signature(self) -> str:
        format, batched = self.format, self.batched
        inputs, outputs = [f"x: T[{declare_matrix(batched)}]"], []
        if format.has_one_scale:
            inputs.append("multiplier: float32[1]")
        elif format.has_tensor_scale:
            inputs.append("amax: float32[1]")
            if self.hadamard and len(self.storages) == 2:
                inputs.append("colwise_amax: float32[1]")
        for storage in self.storages:
            data, scale = output_names(storage)
            outputs.append(f"{data}: {declare_data(storage, batched)}")
            if format.has_blocks:
                outputs.append(f"{scale}: {declare_scales(storage, batched)}")
        if self.rule.is_delayed:
            outputs += ["scale: float32[1]", "amax: float32[1]"]
        first = self.storages[0]
        layout = "both" if len(self.storages) == 2 else first.layout
        name = kernel_name("quantize", format, self.rule, layout, layout_in_name(first))
        where = f"T in {ANY_FLOAT}"
        if self.hadamard:
            name += "_hadamard"
        if self.stochastic:
            inputs.append("seed: S[1]")
            name += "_stochastic"
            where += ", S in {int32, uint32, int64, uint64}"
        return f"{name}({', '.join(inputs)}) -> ({', '.join(outputs)}) where {where}"

    def cpu_options(self, types: Mapping[str, DType]) -> cpu.Options:
        return {**vars(self), "format": self.format}


@overload
def quantize(
    x: Tensor,
    recipe: Recipe | str,
    layout: Direction = "rowwise",
    scale_layout: ScaleLayout = "compact",
    flatten_axis: int = -1,
    state: DelayedState | None = None,
    amax: float | Tensor = None,
    out: Quantized | None = None,
    seed: int | Tensor = None,
    *,
    hadamard: bool = False,
) -> Quantized: ...


@overload
def quantize(
    x: Tensor,
    recipe: Recipe | str,
    layout: BothDirections,
    scale_layout: ScaleLayout = "compact",
    flatten_axis: int = -1,
    state: DelayedState | None = None,
    amax: float | Tensor = None,
    out: Sequence[Quantized] | None = None,
    seed: int | Tensor = None,
    *,
    hadamard: bool = False,
) -> tuple[Quantized, Quantized]: ...


@never_rewritten
@saving.saved_in("ferrule")
def quantize(
    x: Tensor,
    recipe: Recipe | str,
    layout: Direction | BothDirections = "rowwise",
    scale_layout: ScaleLayout = "compact",
    flatten_axis: int = -1,
    state: DelayedState | None = None,
    amax: float | Tensor = None,
    out: Quantized | Sequence[Quantized] | None = None,
    seed: int | Tensor = None,
    *,
    hadamard: bool = False,
) -> Quantized | Sequence[Quantized]:
    """Quantizes a float32, bfloat16 or float16 array of any framework to a `Quantized`.

    `x` has up to 8 axes and may be empty. The axes before `flatten_axis` make the rows of a matrix,
    and the others its columns; a vector is one row. Rowwise blocks lie along the last axis, and
    colwise ones along the axis before `flatten_axis`. The `layout` "both" returns a rowwise and a
    colwise result from one pass. `scale_layout` is "compact", "padded", or for MX and NVFP4
    "swizzled".

    `state` is for `Delayed`. `amax` replaces the tensor's own maximum in `Current` and `NVFP4`, and
    larger values saturate. Take it from `ferrule.amax`, as `x.max()` may be negative and
    `abs(x).max()` NaN. Such a number is refused, but checking an array would wait for the device.

    With `seed`, rounding is stochastic and the scales are unchanged. It is an integer below 2**64,
    an integer array of one value, or a JAX key, which stands for `jax.random.bits(key)`. JAX takes
    seeds from 2**32 on only in x64 mode.

    With `hadamard`, the colwise result holds the random Hadamard transform of `x`, and not `x`. It
    is for MX and 1x16 NVFP4, without `amax`.

    `out` is an earlier result of the same kind, which is returned. Its codes and block scales are
    overwritten in place, and its one-element arrays are replaced. It is not for JAX or for sharded
    arrays. Asking for the result's gradient is an error; `fake_quantize` has one.
    """
    options = (recipe, layout, scale_layout, flatten_axis, hadamard)
    adapter = adapter_for(x, "quantize: x")
    results = adapter.untraced(_quantize, options, (x, state, amax, seed, out))
    if out is None:
        return results[0] if len(results) == 1 else (results[0], results[1])
    for old, new in zip(_as_tuple(out), results):  # noqa: B905 (Paddle's tracer takes no `strict`.)
        old.data, old.scale, old._tensor_scale = new.data, new.scale, new._tensor_scale
    return out


@never_rewritten
@saving.saved_in("ferrule")
def fake_quantize(
    x: TensorT,
    recipe: Recipe | str,
    layout: Direction = "rowwise",
    flatten_axis: int = -1,
    state: DelayedState | None = None,
    amax: float | Tensor = None,
    seed: int | Tensor = None,
) -> TensorT:
    """`quantize(x, ...).dequantize()`, through which gradients pass unchanged.

    It works in every framework, and its options are those of `quantize`, for one direction.
    """
    adapter = adapter_for(x, "fake_quantize: x")
    options = (recipe, layout, flatten_axis)
    values: TensorT = adapter.untraced(_fake_quantize, options, (x, state, amax, seed))
    return values


def _fake_quantize(
    recipe: Recipe | str,
    layout: object,
    flatten_axis: int,
    x: Tensor,
    state: DelayedState | None,
    amax: float | Tensor,
    seed: int | Tensor,
) -> Tensor:
    if layout in ("both", Layout.BOTH):
        raise Error("fake_quantize: layout is expected to be 'rowwise' or 'colwise', not 'both'")
    adapter = adapter_for(x)
    if amax is not None:
        amax = adapter.stop_gradient(arrays.one_float(x, amax, "fake_quantize: amax"))

    def round_trip(values: Tensor) -> Tensor:
        options = (recipe, layout, "compact", flatten_axis, False)
        (q,) = _quantize(*options, values, state, amax, seed, None)
        return q.dequantize()

    return adapter.straight_through(x, round_trip)


def _quantize(
    recipe: Recipe | str,
    layout: object,
    scale_layout: object,
    flatten_axis: object,
    hadamard: object,
    x: Tensor,
    state: DelayedState | None,
    amax: float | Tensor,
    seed: int | Tensor,
    out: Quantized | Sequence[Quantized] | None,
) -> list[Quantized]:
    adapter, shape = adapter_for(x), x.shape
    options = (recipe, layout, scale_layout, flatten_axis, hadamard)
    call = _prepare(*options, len(shape), x.dtype, seed is not None)
    for axis, multiple in call.multiples:
        if shape[axis] % multiple != 0:
            for spec in call.specs:
                spec.check_blocks("quantize: x", adapter.describe(x).shape)
    if call.may_lose_gradient:
        message = f"quantize: {call.specs[0].label} has no gradient; {GRADIENT_ADVICE}"
        x = adapter.forbid_lost_gradient(x, call.format.element, call.flattens, message)

    operands, scale = [x], None
    if state is not None or amax is not None or (call.needs_amax and not hadamard):
        factor, scale, amax = call.tensor_scaling(x, state, amax)
        operands.append(factor)
    maxima = [amax, amax]
    if call.needs_amax and hadamard:
        maxima = [*hadamard_amax(x, call.specs[0].axis)[-len(call.specs) :]]
        operands += maxima
    if seed is not None:
        operands.append(arrays.one_seed(x, seed, "quantize: seed"))
    if adapter.is_sharded(x):
        rule = call.sharding_rule(tuple(shape), len(operands))
        outputs = run_on_shards("quantize", rule, call.run, operands, out)
    else:
        outputs = call.run(*operands, out=out)

    if call.is_delayed:
        scale, amax = outputs[-2:]
    if call.has_blocks:
        return [
            Quantized(spec, outputs[2 * index], outputs[2 * index + 1], maxima[index])
            for index, spec in enumerate(call.specs)
        ]
    return [Quantized(spec, outputs[index], scale, amax) for index, spec in enumerate(call.specs)]


class _Call:
    """The checked options of a call, and what follows from them. It is cached by the options."""

    def __init__(
        self,
        recipe: Recipe | str,
        layout: object,
        scale_layout: object,
        flatten_axis: object,
        hadamard: object,
        rank: int,
        dtype: DTypeLike,
        stochastic: bool,
    ) -> None:
        self._recipe = recipe = resolve_single(recipe)
        self.format = format = recipe._format
        layout = layout_name("quantize", layout)
        self._hadamard = choose("quantize: hadamard", hadamard, (True, False))
        if self._hadamard:
            check_hadamard("quantize", recipe)
            if layout == "rowwise":
                raise Error("quantize: hadamard=True needs the layout 'colwise' or 'both'")
        original = choose_dtype("quantize: dtype of x", dtype, FLOAT_TYPES)
        options = (scale_layout, flatten_axis, rank, original, "amax" if format.needs_amax else "")
        directions = ("rowwise", "colwise") if layout == "both" else (layout,)
        self.specs = [make_spec("quantize", recipe, each, *options) for each in directions]
        self.multiples = [pair for s in self.specs for pair in s.storage.multiples(s.axis)]
        self.has_blocks, self.needs_amax = format.has_blocks, format.needs_amax
        self.is_delayed, self._stochastic = recipe._rule.is_delayed, stochastic
        #: With no scale, FP6 and FP4 may be integers alone, where autodiff stops silently.
        self.may_lose_gradient = format.scale is None and format.element.bits < 8

        rule = recipe._rule
        if format.has_one_scale and not self.is_delayed:
            # The kernel is given the multiplier, so the recipes that choose one share it.
            self._tensor_scale, rule = TensorScale(format, rule).kernel(), Rule()
        storages = tuple(spec.storage for spec in self.specs)
        operation = Quantize(storages, rule, stochastic, self._hadamard)
        self._kernel = operation.kernel()
        #: Whether the kernel takes the input as a matrix, which it is not yet.
        self.flattens = rank != 2 and not (operation.batched and self.specs[0].rank == ANY_RANK)

    def tensor_scaling(
        self, x: Tensor, state: DelayedState | None, given: float | Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The kernel's second input, then the tensor's scale and maximum where they are known."""
        if given is not None and (self.is_delayed or not self.needs_amax):
            label = self.specs[0].label
            raise Error(f"quantize: amax= is for Current and NVFP4, but the recipe is {label}")
        if given is not None and self._hadamard:
            raise Error("quantize: amax= cannot go with hadamard=True, which changes the maximum")
        if isinstance(self._recipe, Delayed):
            state = self._recipe._check_state(state, "quantize")
            if len(state.history.shape) != 1:
                raise ShapeError("quantize: state is a batch of states; pass one, as state[i]")
            return arrays.to_framework_of(x, state.multiplier, "quantize: state"), None, None
        if state is not None:
            raise Error(f"quantize: state= is for Delayed, but the recipe is {self.specs[0].label}")
        if given is None:
            largest = find_amax(x)
        else:  # The result needs it to dequantize, while the caller's may be a running maximum.
            largest = adapter_for(x).copy(arrays.one_float(x, given, "quantize: amax"))
        if self.has_blocks:
            return largest, None, largest
        multiplier, scale = self._tensor_scale(largest)
        return multiplier, scale, largest

    def run(self, x: Tensor, *others: Tensor, out: Any = None) -> Sequence[Tensor]:
        """The kernel's outputs, in the rank of the input."""
        if not self.flattens and out is None:
            outputs = self._kernel(x, *others)
            return outputs if isinstance(outputs, tuple) else (outputs,)
        adapter = adapter_for(x)
        shape = tuple(adapter.describe(x).shape)
        if self.flattens:
            x = adapter.reshape(x, as_matrix(shape, self.specs[0].axis))
        buffers = None if out is None else self._buffers(adapter, shape, out, others)
        returned = self._kernel(x, *others, out=buffers)
        outputs = list(returned) if isinstance(returned, tuple) else [returned]
        if self.flattens:
            for index, (storage, axis) in enumerate((s.storage, s.axis) for s in self.specs):
                at = 2 * index if self.has_blocks else index
                stored = storage.data_shape(shape, axis)
                outputs[at] = arrays.reshape(adapter, outputs[at], stored, self.format.element)
                if self.has_blocks:
                    stored = storage.scale_shape(shape, axis)
                    outputs[at + 1] = arrays.reshape(adapter, outputs[at + 1], stored)
        return outputs

    def sharding_rule(self, shape: Shape, operand_count: int) -> ShardingRule:
        blocks, count = Blocks(self.specs, shape), 2 if self.has_blocks else 1
        results = [part for spec in self.specs for part in blocks.parts(spec, count)]
        # Delayed's scale is the same on all shards, so it can be treated as its amax is.
        maxima = (len(results), len(results) + 1) if self.is_delayed else ()
        if self._stochastic:  # The random bits depend on an element's index in the whole.
            return ShardingRule((), ((),) * operand_count, ((),) * (len(results) + len(maxima)))
        operands = (blocks.values(), *[()] * (operand_count - 1))
        return ShardingRule(blocks.factors, operands, (*results, *[()] * len(maxima)), maxima)

    def _buffers(
        self, adapter: Adapter, shape: Shape, out: object, others: Sequence[Tensor]
    ) -> tuple[Tensor, ...]:
        """The arrays of `out` for the kernel. One-element ones may be shared, so they are new."""
        given = _as_tuple(out)
        if len(given) != len(self.specs) or not all(isinstance(q, Quantized) for q in given):
            wanted = "a Quantized" if len(self.specs) == 1 else "a rowwise and a colwise Quantized"
            raise Error(f"quantize: out is expected to be {wanted}, but got {type(out).__name__}")
        buffers = []
        for spec, q in zip(self.specs, given, strict=True):
            if q._spec != spec:
                raise Error(
                    f"quantize: out is expected to be {_describe(spec)}, "
                    f"but is {_describe(q._spec)}"
                )
            data, scale = q.data, q.scale
            if self.flattens:
                if q.shape != shape:
                    raise ShapeError(
                        f"quantize: shape of out is expected to be {shape}, not {q.shape}"
                    )
                arrays.check_contiguous(adapter, data, "quantize: out.data")
                if self.has_blocks:
                    arrays.check_contiguous(adapter, scale, "quantize: out.scale")
                data, scale = spec.flatten(adapter, shape, data, scale)
            buffers += [data, scale] if self.has_blocks else [data]
        if self.is_delayed:
            multiplier = adapter.stop_gradient(others[0])
            buffers += [adapter.copy(multiplier), adapter.copy(multiplier)]
        return tuple(buffers)


_prepare = cache_by_options(_Call)


def _as_tuple(out: object) -> tuple[Any, ...]:
    return tuple(out) if isinstance(out, (tuple, list)) else (out,)


def _describe(spec: QuantizedSpec) -> str:
    rank = f", rank {spec.rank}" if spec.rank != ANY_RANK else ""
    tensor_scale = f" and its {spec.tensor_scale_kind}" if spec.tensor_scale_kind else ""
    return (
        f"{spec.storage.layout} {spec.label} from {spec.dtype} with {spec.storage.scale_layout} "
        f"scales, flatten_axis={spec.axis}{rank}{tensor_scale}"
    )
