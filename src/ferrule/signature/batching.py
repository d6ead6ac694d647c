"""What the `...` of a signature lets `vmap` do."""

from __future__ import annotations

from collections.abc import Mapping

from ferrule.signature.syntax import BATCH, MAX_RANK, Array, Signature


def batch_positions(signature: Signature) -> list[int]:
    """Where the arguments with batch axes stand."""
    return [i for i, p in enumerate(signature.inputs) if isinstance(p, Array) and p.group == BATCH]


def splits_by_batch(signature: Signature) -> bool:
    """Whether each batch element has its own part of everything that the kernel writes."""
    return bool(batch_positions(signature)) and all(a.group == BATCH for a in signature.results)


def folds_into_batch(signature: Signature, mapped_ranks: Mapping[int, int]) -> bool:
    """Whether one call with another batch axis equals a loop over the mapped arguments.

    `mapped_ranks` has each one's position, and its rank without the mapped axis.
    """
    positions = batch_positions(signature)
    if not splits_by_batch(signature) or any(i not in positions for i in mapped_ranks):
        return False
    position, rank = next(iter(mapped_ranks.items()))
    mapped = signature.inputs[position]
    assert isinstance(mapped, Array)
    widest = max(len(a.dims) for a in (*signature.arrays, *signature.outputs) if a.group == BATCH)
    return rank - len(mapped.dims) + widest < MAX_RANK
