"""Joins the ranks' quantized tensors, which travel as they are."""

from __future__ import annotations

from typing import Any

from ferrule.core.adapters import adapter_for
from ferrule.core.dtypes import UINT8
from ferrule.core.errors import Code, Error, ShapeError
from ferrule.core.splitting import is_sharded
from ferrule.distributed.maxima import from_bits, to_bits
from ferrule.distributed.team import TIMEOUT, Team, team_for, uncompiled
from ferrule.quant.form import Form, form_of
from ferrule.quant.quantized import Quantized, from_leaves, leaves_of
from ferrule.quant.sharding_rules import Blocks
from ferrule.quant.static import is_integer


@uncompiled
def all_gather(
    q: Quantized, group: Any = None, *, axis: int = 0, timeout: float = TIMEOUT
) -> Quantized:
    """Every rank's `q`, joined in the order of the ranks along `axis` of the original.

    It has the bits that quantizing the joined tensor gives. A recipe with a scale for the whole
    tensor needs the same one on all ranks: quantize with `amax=ferrule.distributed.amax(x)`.
    A `q` of DTensors is gathered over their own mesh, to plain tensors.
    """
    if not isinstance(q, Quantized):
        raise Error(f"all_gather: q is expected to be a Quantized, but got {type(q).__name__}")
    if adapter_for(q.data).name == "torch" and is_sharded(q.data) and (group, axis) == (None, 0):
        from ferrule.frameworks.torch.sharding import gathered

        return from_leaves(q._key, [gathered(leaf) for leaf in leaves_of(q)[0].values()])
    team = team_for("all_gather", q.data, group, timeout)
    with team.checking():
        axis = checked_axis("all_gather", axis, q.shape)
        description = f"of {q!r}, flatten_axis={q.flatten_axis}, along axis {axis}"
        # Padding need not travel, and may lie where the shards meet.
        sent = q if _joins(q, axis, team.size) else q.with_scale_layout("compact")
        if not _joins(sent, axis, team.size):
            raise ShapeError(
                f"all_gather: {q!r} cannot be joined along axis {axis}, because its blocks would "
                "not be those of the whole; use another axis, or shards of whole blocks"
            )
    sent = _with_shared_scales(team, sent, f"{description} {form_of(q._key).tensor}")
    return join(team, sent, axis).with_scale_layout(q.scale_layout)


def checked_axis(caller: str, axis: Any, shape: tuple[int, ...]) -> int:
    if not is_integer(axis) or not -len(shape) <= axis < len(shape):
        raise ShapeError(f"{caller}: the shape {shape} has no axis {axis!r}")
    return int(axis) % len(shape)


def _blocks_of_whole(q: Quantized, axis: int, count: int) -> Blocks:
    shape = [size or 1 for size in q.shape]  # Only the axes matter if it is empty.
    shape[axis] *= count
    return Blocks([form_of(q._key)], tuple(shape))


def _joins(q: Quantized, axis: int, count: int) -> bool:
    if count == 1:
        return True
    blocks = _blocks_of_whole(q, axis, count)
    if axis not in blocks.axes:
        return False
    return q.shape[axis] % blocks.factors[blocks.axes.index(axis)].multiple == 0


def _with_shared_scales(team: Team, q: Quantized, description: str) -> Quantized:
    """Checks what decoding needs to be the same on all ranks, and takes the largest amax."""
    form = form_of(q._key)
    if form.scheme.kind not in ("current", "delayed", "nvfp4"):
        team.agree(description)
        return q
    is_nvfp4 = form.scheme.kind == "nvfp4"
    factor = q._tensor if is_nvfp4 else q.scale
    problem = _scales_differ(form)
    # Delayed's scale comes from the kernel that reads x, so its type always varies.
    if form.scheme.kind != "delayed" and team.varies(factor):
        raise Error(f"all_gather: {problem}", code=Code.FAILED_PRECONDITION)
    own = to_bits(team, factor)
    tensor = own if q._tensor is None else to_bits(team, q._tensor)
    largest = team.agree(description, team.xp.concatenate([own, ~own, tensor]))
    factor = team.shared(from_bits(team, largest[:1]), largest[0] != ~largest[1], problem)
    if is_nvfp4:
        return Quantized(q._key, q.data, q.scale, factor)
    amax = None if q._tensor is None else from_bits(team, largest[2:])
    return Quantized(q._key, q.data, factor, amax)


def _scales_differ(form: Form) -> str:
    advice = "quantize with amax=ferrule.distributed.amax(x, group)"
    if form.scheme.kind == "delayed":
        advice = "update their states with ferrule.distributed.amax(q, group)"
    return f"the ranks' {form.label} tensors each have a scale of their own; {advice}"


def parts_of(team: Team, q: Quantized) -> list[Any]:
    """The codes and block scales, in types that every engine moves unchanged."""
    parts = [q.data, q.scale][: 1 + form_of(q._key).scheme.has_blocks]
    parts = [team.adapter.stop_gradient(part) for part in parts]
    return [team.adapter.bitcast(p, UINT8) if p.dtype.itemsize == 1 else p for p in parts]


def with_parts(team: Team, q: Quantized, parts: list[Any]) -> Quantized:
    """Undoes `parts_of`."""
    data, scale = q.data, q.scale
    data = team.adapter.bitcast(parts[0], team.adapter.describe(data).dtype)
    if len(parts) > 1:
        scale = team.adapter.bitcast(parts[1], team.adapter.describe(scale).dtype)
    return Quantized(q._key, data, scale, q._tensor)


def join(team: Team, q: Quantized, axis: int) -> Quantized:
    """Gathers what the ranks have agreed on."""
    form, stacks = form_of(q._key), team.gather(parts_of(team, q))
    if team.size == 1:
        return with_parts(team, q, [stack[0] for stack in stacks])
    blocks = _blocks_of_whole(q, axis, team.size)
    parts = []
    for stack, ties in zip(stacks, blocks.leaves(form), strict=False):
        at, shape = ties[blocks.axes.index(axis)].axis, list(stack.shape[1:])
        shape[at] *= team.size
        parts.append(team.xp.moveaxis(stack, 0, at).reshape(shape))
    return with_parts(team, q, parts)
