"""Derivatives that do not exist, as values that fail only if someone needs them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Final

import torch

from ferrule.frameworks.torch import compat
from ferrule.kernels.derivatives import through_aux
from ferrule.kernels.registry import lookup_operator


def _raise_no_gradient(name: str, cotangent: torch.Tensor, primal: Any, dtype: Any) -> Any:
    raise lookup_operator(name)._no_gradient()


def _require_zeros(label: str, output: str, cotangent: torch.Tensor) -> torch.Tensor:
    """A compiled backward pass gets zeros for the outputs that nothing used."""
    if cotangent.any():
        raise through_aux(label, output)
    return cotangent.new_zeros(())


# A compiler traces the backward pass before anyone asks for it, so these are operators.
_LIBRARY: Final = torch.library.Library("ferrule", "FRAGMENT")
for _schema, _run, _fake in (
    (
        "no_gradient(str name, Tensor cotangent, SymInt[] shape, ScalarType dtype) -> Tensor",
        _raise_no_gradient,
        lambda name, cotangent, shape, dtype: cotangent.new_empty(shape, dtype=dtype),
    ),
    (
        "aux_gradient(str label, str output, Tensor cotangent) -> Tensor",
        _require_zeros,
        lambda label, output, cotangent: cotangent.new_empty(()),
    ),
):
    _name = _LIBRARY.define(_schema)
    _LIBRARY.impl(_name, _run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"ferrule::{_name}", _fake, lib=_LIBRARY)
torch.library.register_vmap(
    "ferrule::aux_gradient",
    lambda info, axes, *args: (torch.ops.ferrule.aux_gradient(*args), None),
    lib=_LIBRARY,
)


class AuxTangent(torch.Tensor):  # type: ignore[misc]
    """The tangent of an `aux` output. Any operator that reads it raises."""

    @staticmethod
    def __new__(cls, like: torch.Tensor, label: str, output: str) -> Any:
        made = compat.make_wrapper_subclass(cls, like.shape, dtype=like.dtype, device=like.device)
        made.origin = label, output
        return made

    def __repr__(self, *, tensor_contents: object = None) -> str:
        return f"<no tangent, as {self.origin[1]} is aux>"

    @classmethod
    def __torch_dispatch__(
        cls, op: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        leaves = compat.pytree_module().tree_leaves((args, kwargs))
        own = next(leaf for leaf in leaves if isinstance(leaf, cls))
        name = op.overloadpacket.__name__
        # These are what attaching it to its output takes.
        if name in ("is_same_size", "_has_same_storage_numel"):
            return args[0].shape == args[1].shape
        if name in ("detach", "alias"):
            return cls(own, *own.origin)
        raise through_aux(*own.origin)

    __torch_function__ = compat.disabled_torch_function
