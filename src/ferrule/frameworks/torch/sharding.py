"""Runs a function on each rank's shard of DTensors. It is imported when the first one arrives."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from ferrule.core.errors import DeviceError
from ferrule.frameworks.torch import autograd, compat
from ferrule.frameworks.torch.failures import peer_failure
from ferrule.frameworks.torch.gradients import straight_through
from ferrule.frameworks.torch.tensors import DISPATCH, as_integers, replicated
from ferrule.kernels.dispatch import unpack, unwrap_single
from ferrule.kernels.kernel import Kernel
from ferrule.signature.nesting import Nesting, arrays_in
from ferrule.signature.sharding import AxisMappings, ShardingRule, batch_rule

#: For each axis of the mesh: the factor that it cuts and a placement that does so, or None.
Cuts = list[tuple[int, Any] | None]
_StridedShard: Any = compat.strided_shard_class()


def redistribute(tensor: Any, placements: Sequence[Any]) -> Any:
    if tuple(tensor.placements) == tuple(placements):
        return tensor
    if tensor.dtype.itemsize > 1 or (tensor.requires_grad and torch.is_grad_enabled()):
        return tensor.redistribute(placements=placements)
    # Neither gloo nor the padding of uneven shards takes every narrow type.
    return _viewed(_viewed(tensor, torch.uint8).redistribute(placements=placements), tensor.dtype)


def gathered(tensor: Any) -> torch.Tensor:
    return redistribute(tensor, [Replicate()] * tensor.device_mesh.ndim).to_local()


def sharded_like(tensor: Any, like: Any) -> Any:
    return redistribute(tensor, [Replicate() if p.is_partial() else p for p in like.placements])


def _viewed(tensor: Any, dtype: torch.dtype) -> Any:
    if any(placement.is_partial() for placement in tensor.placements):
        return tensor
    local = tensor.detach().to_local().view(dtype)
    return _joined(local, tensor.device_mesh, tensor.placements, tensor.shape)


def _joined(local: torch.Tensor, mesh: Any, placements: Sequence[Any], shape: Any) -> Any:
    strides = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * max(shape[axis], 1)
    local, shape = local.contiguous(), torch.Size(shape)
    return DTensor.from_local(local, mesh, placements, shape=shape, stride=tuple(strides))


def _chunk_edges(size: int, counts: Sequence[int]) -> list[int]:
    """Where shards begin and end when each count in turn divides them, as `torch.chunk` does."""
    edges = [0, size]
    for count in counts:
        finer = []
        for index in range(len(edges) - 1):
            start, end = edges[index], edges[index + 1]
            length = (end - start + count - 1) // count
            finer += [min(start + length * part, end) for part in range(count)]
        edges = [*finer, size]
    return edges


def _can_cut(rule: ShardingRule, index: int, cuts: Sequence[tuple[int, Any]]) -> bool:
    """Whether these mesh axes, each a size and a placement, cut all mapped axes alike."""
    size, multiple = rule.factors[index]
    mappings = [
        mapping
        for mappings in (*rule.operands, *rule.results)
        for mapping in mappings
        if mapping.factor == index
    ]
    if multiple == 1 and all(mapping.step == 1 and mapping.size == size for mapping in mappings):
        return True
    if any(type(placement) is not Shard for _, placement in cuts):
        return False
    counts = [count for count, _ in cuts]
    edges = _chunk_edges(size, counts)
    return all(edge % multiple == 0 or edge == size for edge in edges) and all(
        _chunk_edges(mapping.size, counts)
        == [mapping.size if edge == size else edge // multiple * mapping.step for edge in edges]
        for mapping in mappings
    )


def _choose_cuts(
    rule: ShardingRule, mesh: Any, operands: Sequence[Any], order: Sequence[int]
) -> Cuts:
    """For each axis of the mesh, the first operand that it cuts where the rule allows decides."""
    cuts: Cuts = []
    for mesh_axis in range(mesh.ndim):
        chosen = None
        for index in order:
            placement = operands[index].placements[mesh_axis]
            if chosen is not None or type(placement) not in (Shard, _StridedShard):
                continue
            for mapping in rule.operands[index]:
                if mapping.axis == placement.dim % operands[index].ndim:
                    trial = [*cuts, (mapping.factor, placement)]
                    same = [
                        (mesh.size(axis), cut[1])
                        for axis, cut in enumerate(trial)
                        if cut is not None and cut[0] == mapping.factor
                    ]
                    chosen = trial[-1] if _can_cut(rule, mapping.factor, same) else None
        cuts.append(chosen)
    return cuts


def _placements(cuts: Cuts, mappings: AxisMappings, unmapped: Any) -> list[Any]:
    """`unmapped` is for the mesh axes that cut a factor which this array lacks."""
    placements = []
    for cut in cuts:
        axes = [
            mapping.axis for mapping in mappings if cut is not None and mapping.factor == cut[0]
        ]
        if cut is None or not axes:
            placements.append(Replicate() if cut is None else unmapped)
        elif type(cut[1]) is Shard:
            placements.append(Shard(axes[0]))
        else:
            placements.append(_StridedShard(axes[0], split_factor=cut[1].split_factor))
    return placements


def _reduced(values: Sequence[Any], operation: str, mesh: Any, axes: Sequence[int]) -> list[Any]:
    """The "max" or "sum" of each over the ranks along these axes of the mesh, in one collective."""
    flat = [value.detach().reshape(-1) for value in values]
    joined = torch.cat(flat) if len(flat) > 1 else flat[0]
    # As integers, because an engine may flush subnormals.
    local = joined.view(torch.int32) if operation == "max" else joined
    placements = [Partial(operation) if axis in axes else Replicate() for axis in range(mesh.ndim)]
    whole = DTensor.from_local(local, mesh, placements).full_tensor().view(joined.dtype)
    parts = zip(values, whole.split([len(part) for part in flat]), strict=True)
    # They stay in the graph, so that asking for their gradient fails and does not give zeros.
    return [straight_through(value, part.view(value.shape)) for value, part in parts]


def _mesh_of(label: str, operands: Sequence[Any]) -> Any:
    meshes = [tensor.device_mesh for tensor in operands if isinstance(tensor, DTensor)]
    for other in meshes[1:]:
        if other != meshes[0]:
            raise DeviceError(f"{label}: the DTensors are on two meshes, {meshes[0]} and {other}")
    return meshes[0]


def all_on_mesh(operands: Sequence[Any]) -> tuple[Any, ...]:
    """Plain tensors count as replicated."""
    mesh = next(tensor.device_mesh for tensor in operands if isinstance(tensor, DTensor))
    return tuple(
        t if t is None or isinstance(t, DTensor) else replicated(t, mesh) for t in operands
    )


def run_on_shards(
    label: str,
    rule: ShardingRule,
    function: Callable[..., Sequence[Any]],
    operands: Sequence[Any],
    written: Sequence[int] = (),
) -> list[Any]:
    mesh = _mesh_of(label, operands)
    if mesh.get_coordinate() is None:
        raise DeviceError(f"{label}: this rank is not in the DTensors' mesh, {mesh}")
    operands = all_on_mesh(operands)
    cuts = _choose_cuts(rule, mesh, operands, [*written, *range(len(operands))])
    shards = []
    for index, mappings in enumerate(rule.operands):
        moved = _with_peer_errors(
            label, redistribute, operands[index], _placements(cuts, mappings, Replicate())
        )
        # Each shard has only its share of the gradient of an argument that all of them read.
        shard = moved.to_local(grad_placements=_placements(cuts, mappings, Partial()))
        shards.append(shard if moved is operands[index] else shard.contiguous())
    results = list(function(*shards))
    reductions: dict[tuple[str, tuple[int, ...], torch.dtype], list[int]] = defaultdict(list)
    for index in (*rule.maxima, *rule.sums):
        factors, operation = rule.reduced_factors(index), "sum" if index in rule.sums else "max"
        if axes := tuple(i for i, cut in enumerate(cuts) if cut is not None and cut[0] in factors):
            reductions[operation, axes, results[index].dtype].append(index)
    for (operation, axes, _), indices in reductions.items():
        reduced = _with_peer_errors(
            label, _reduced, [results[i] for i in indices], operation, mesh, axes
        )
        for index, value in zip(indices, reduced, strict=True):
            results[index] = value
    for index, mappings in enumerate(rule.results):
        shape = list(results[index].shape)
        for mapping in mappings:
            shape[mapping.axis] = mapping.size
        results[index] = _joined(
            results[index], mesh, _placements(cuts, mappings, Replicate()), shape
        )
    return results


def _with_peer_errors(label: str, step: Callable[..., Any], *args: Any) -> Any:
    try:
        return step(*args)
    except RuntimeError as error:
        failure = peer_failure(label, error)
        if failure is None:
            raise
        raise failure from error


def call(kernel: Kernel, values: list[Any], out: tuple[Any, ...] | None) -> Any:
    """A kernel call in which some tensor is a DTensor."""
    signature, label = kernel.signature, kernel.signature.short_name
    inputs, binding = Nesting.of(signature.inputs, values), DISPATCH.bind(kernel, values, out)
    positions, operands = inputs.positions, inputs.flatten(values)
    rule = batch_rule(signature, positions, binding)
    mutated = [values[i] for i in signature.mut_positions]
    made = Nesting.of(signature.results, [*mutated, *binding.returned(signature)])
    targets = arrays_in([*mutated, *(out or ())])
    _mesh_of(label, [*operands, *targets])
    for position, operand in zip(positions, operands, strict=True):
        _check_argument(label, signature.inputs[position].name, operand)
    for target in targets:
        if not isinstance(target, DTensor) or any(p.is_partial() for p in target.placements):
            raise DeviceError(
                f"{label}: a tensor that is written is expected to be a sharded or replicated "
                f"DTensor, but got {getattr(target, 'placements', 'a plain tensor')}"
            )
    if not any(isinstance(operand, DTensor) for operand in operands):
        raise DeviceError(f"{label}: out is a DTensor, but no argument is")
    if targets:
        autograd.refuse_gradient(kernel, [*operands, *targets], "out=" if out else "mut arguments")

    def on_shards(*shards: Any) -> Sequence[Any]:
        return made.flatten(unpack(kernel(*inputs.nest(shards, values)), len(signature.results)))

    written = [i for i, position in enumerate(positions) if position in signature.mut_positions]
    results = run_on_shards(label, rule, on_shards, operands, written)
    for index, target in enumerate(targets):
        if index >= len(written) or target.placements != results[index].placements:
            source = _with_peer_errors(label, redistribute, results[index], target.placements)
            as_integers(target.to_local()).copy_(as_integers(source.to_local()))
        results[index] = target
    compat.increment_version(targets)
    return unwrap_single(made.nest(results))


def _check_argument(label: str, name: str, tensor: torch.Tensor) -> None:
    """As in torch's own operators: nothing says that a plain tensor is the same on all ranks."""
    if isinstance(tensor, DTensor) or tensor.numel() == 1:
        return
    if not compat.allows_implicit_replication():
        raise DeviceError(
            f"{label}: {name} is expected to be a DTensor like the others, but got a plain "
            "tensor; if all ranks hold the same values, DTensor.from_local replicates it"
        )
