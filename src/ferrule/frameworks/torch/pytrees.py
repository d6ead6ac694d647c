"""Ferrule's classes as PyTorch's pytrees, and as what `torch.load` may take for weights."""

from __future__ import annotations

import json
from typing import Any

import torch

from ferrule.core import saving
from ferrule.core.dtypes import DType, dtype
from ferrule.frameworks.pytrees import Node
from ferrule.frameworks.torch import compat


def register(cls: type) -> None:
    for saved in (cls, dtype, DType):
        torch.serialization.add_safe_globals([saved, (saved, saving.SAVED[saved])])
    if not issubclass(cls, Node):
        return
    pytree = compat.pytree_module()

    def flatten(node: Node) -> tuple[list[Any], Any]:
        leaves, context = node._flatten()
        return list(leaves.values()), context

    def flatten_with_keys(node: Node) -> tuple[list[Any], Any]:
        leaves, context = node._flatten()
        return [(pytree.GetAttrKey(name), leaf) for name, leaf in leaves.items()], context

    pytree.register_pytree_node(
        cls,
        flatten,
        lambda leaves, context: cls._unflatten(context, list(leaves)),
        serialized_type_name=f"ferrule.{cls.__name__}",
        to_dumpable_context=lambda context: json.dumps(cls._save_context(context)),
        from_dumpable_context=lambda text: cls._load_context(json.loads(text)),
        flatten_with_keys_fn=flatten_with_keys,
    )
