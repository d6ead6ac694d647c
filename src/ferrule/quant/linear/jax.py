"""The products under JAX's differentiation."""

from __future__ import annotations

from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero

from ferrule.quant.linear import products


def _primal(x: Any, w: Any, seed: Any, options: products.Options) -> Any:
    return products.forward(x, w, options)


def _forward(x: Any, w: Any, seed: Any, options: products.Options) -> tuple[Any, Any]:
    saved = (
        x.value if w.perturbed else None,
        w.value if x.perturbed else None,
        seed and seed.value,
    )
    return products.forward(x.value, w.value, options), saved


def _backward(options: products.Options, saved: Any, dy: Any) -> tuple[Any, Any, None]:
    if isinstance(dy, SymbolicZero):
        return None, None, None
    # Constants come back as NumPy arrays.
    (x, w, seed), dy = jax.tree.map(jax.numpy.asarray, (saved, dy))
    return *products.backward(x, w, dy, seed, options), None


_product = jax.custom_vjp(_primal, nondiff_argnums=(3,))
_product.defvjp(_forward, _backward, symbolic_zeros=True)


def product(x: Any, w: Any, seed: Any, options: products.Options) -> Any:
    return _product(x, w, seed, options)
