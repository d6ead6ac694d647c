"""Inside `shard_map`, an array's type says along which mesh axes its value may differ."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import jax


def varying_axes(arrays: Iterable[Any]) -> frozenset[Any]:
    return frozenset().union(*(jax.typeof(array).manual_axis_type.varying for array in arrays))


def vary(array: Any, axes: frozenset[Any]) -> Any:
    """Changes only the type. Its gradient is the sum along the axes that it adds."""
    missing = axes - varying_axes([array])
    return jax.lax.pcast(array, tuple(sorted(missing, key=str)), to="varying") if missing else array


def vary_alike(arrays: Sequence[Any]) -> list[Any]:
    axes = varying_axes(arrays)
    return [vary(array, axes) for array in arrays]
