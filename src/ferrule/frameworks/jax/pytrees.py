"""Ferrule's classes as JAX's pytrees."""

from __future__ import annotations

from typing import Any

import jax

from ferrule.frameworks.pytrees import Node


def register(cls: type) -> None:
    if issubclass(cls, Node):
        jax.tree_util.register_pytree_with_keys(cls, _flatten_with_keys, cls._unflatten, _flatten)


def _flatten(node: Node) -> tuple[list[Any], Any]:
    leaves, context = node._flatten()
    return list(leaves.values()), context


def _flatten_with_keys(node: Node) -> tuple[list[Any], Any]:
    leaves, context = node._flatten()
    return [(jax.tree_util.GetAttrKey(name), leaf) for name, leaf in leaves.items()], context
