"""Joins the ranks' quantized tensors, which travel as they are."""

from __future__ import annotations

from ferrule.core.dtypes import UINT8
from ferrule.core.errors import Code, Error, ShapeError
from ferrule.distributed.group import TIMEOUT, connect, uncompiled
from ferrule.distributed.maxima import from_bits, to_bits
from ferrule.frameworks.collectives import Communicator
from ferrule.kernels.adapter import Tensor, adapter_for
from ferrule.quant.options import is_integer
from ferrule.quant.quantized import Quantized
from ferrule.quant.sharding import Blocks


@uncompiled
def all_gather(
    q: Quantized, group: object = None, *, axis: int = 0, timeout: float = TIMEOUT
) -> Quantized:
    """Every rank's `q`, joined in the order of the ranks along `axis` of the original.

    It has the bits that quantizing the joined tensor gives. The shards have one shape, and end on
    block edges. A recipe with a scale for the whole tensor needs the same one on all ranks:
    quantize with `amax=ferrule.distributed.amax(x)`. Different ones are an error, or give a NaN
    scale where the types of `shard_map` cannot show that they differ.

    A `q` of DTensors, even or not, is gathered over their own mesh, to plain tensors.
    """
    if not isinstance(q, Quantized):
        raise Error(f"all_gather: q is expected to be a Quantized, but got {type(q).__name__}")
    if (group, axis) == (None, 0) and adapter_for(q.data).has_own_ranks(q.data):
        leaves, spec = q._flatten()
        return Quantized(spec, *map(adapter_for(q.data).gathered, leaves.values()))
    ranks = connect("all_gather", q.data, group, timeout)
    with ranks.checking():
        axis = checked_axis("all_gather", axis, q.shape)
        description = f"of {q!r}, flatten_axis={q.flatten_axis}, along axis {axis}"
        # Padding need not travel, and may lie where the shards meet.
        sent = q if _joins(q, axis, ranks.size) else q.with_scale_layout("compact")
        if not _joins(sent, axis, ranks.size):
            raise ShapeError(
                f"all_gather: {q!r} cannot be joined along axis {axis}, because its blocks would "
                "not be those of the whole; use another axis, or shards of whole blocks"
            )
    sent = _with_shared_scales(ranks, sent, f"{description} {q._spec.tensor_scale_kind}")
    return join(ranks, sent, axis).with_scale_layout(q.scale_layout)


def checked_axis(caller: str, axis: object, shape: tuple[int, ...]) -> int:
    if not is_integer(axis) or not -len(shape) <= axis < len(shape):
        raise ShapeError(f"{caller}: the shape {shape} has no axis {axis!r}")
    return int(axis) % len(shape)


def _blocks_of_whole(q: Quantized, axis: int, count: int) -> Blocks:
    shape = [size or 1 for size in q.shape]  # Only the axes matter if it is empty.
    shape[axis] *= count
    return Blocks([q._spec], tuple(shape))


def _joins(q: Quantized, axis: int, count: int) -> bool:
    if count == 1:
        return True
    blocks = _blocks_of_whole(q, axis, count)
    if axis not in blocks.axes:
        return False
    return q.shape[axis] % blocks.factors[blocks.axes.index(axis)].multiple == 0


def _with_shared_scales(ranks: Communicator, q: Quantized, description: str) -> Quantized:
    """Checks what decoding needs to be the same on all ranks, and takes the largest amax."""
    format = q._spec.format
    if not format.needs_amax:
        ranks.agree(description)
        return q
    factor = q._tensor_scale if format.has_tensor_scale else q.scale
    problem = _scales_differ(q)
    # Delayed's scale comes from the kernel that reads x, so its type always varies.
    if not q.recipe._rule.is_delayed and ranks.varies(factor):
        raise Error(f"all_gather: {problem}", code=Code.FAILED_PRECONDITION)
    own = to_bits(ranks, factor)
    tensor = own if q._tensor_scale is None else to_bits(ranks, q._tensor_scale)
    largest = ranks.agree(description, ranks.xp.concatenate([own, ~own, tensor]))
    factor = ranks.shared(from_bits(ranks, largest[:1]), largest[0] != ~largest[1], problem)
    if format.has_tensor_scale:
        return Quantized(q._spec, q.data, q.scale, factor)
    amax = None if q._tensor_scale is None else from_bits(ranks, largest[2:])
    return Quantized(q._spec, q.data, factor, amax)


def _scales_differ(q: Quantized) -> str:
    advice = "quantize with amax=ferrule.distributed.amax(x, group)"
    if q.recipe._rule.is_delayed:
        advice = "update their states with ferrule.distributed.amax(q, group)"
    return f"the ranks' {q._spec.label} tensors each have a scale of their own; {advice}"


def parts_of(ranks: Communicator, q: Quantized) -> list[Tensor]:
    """The codes and block scales, in types that every engine moves unchanged."""
    parts = [q.data, q.scale] if q._spec.format.has_blocks else [q.data]
    parts = [ranks.adapter.stop_gradient(part) for part in parts]
    return [ranks.adapter.bitcast(p, UINT8) if p.dtype.itemsize == 1 else p for p in parts]


def with_parts(ranks: Communicator, q: Quantized, parts: list[Tensor]) -> Quantized:
    """Undoes `parts_of`."""
    data, scale = q.data, q.scale
    data = ranks.adapter.bitcast(parts[0], ranks.adapter.describe(data).dtype)
    if len(parts) > 1:
        scale = ranks.adapter.bitcast(parts[1], ranks.adapter.describe(scale).dtype)
    return Quantized(q._spec, data, scale, q._tensor_scale)


def join(ranks: Communicator, q: Quantized, axis: int) -> Quantized:
    """Gathers what the ranks have agreed on."""
    stacks = ranks.gather(parts_of(ranks, q))
    if ranks.size == 1:
        return with_parts(ranks, q, [stack[0] for stack in stacks])
    blocks = _blocks_of_whole(q, axis, ranks.size)
    parts = []
    for stack, mappings in zip(stacks, blocks.parts(q._spec, len(stacks)), strict=True):
        at, shape = mappings[blocks.axes.index(axis)].axis, list(stack.shape[1:])
        shape[at] *= ranks.size
        parts.append(ranks.xp.moveaxis(stack, 0, at).reshape(shape))
    return with_parts(ranks, q, parts)
