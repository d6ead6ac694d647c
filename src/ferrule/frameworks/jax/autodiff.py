"""A call's derivatives, from its kernel's vjp and jvp."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.interpreters import ad
from jax.tree_util import Partial

from ferrule.frameworks.jax.arrays import DISPATCH, Function, sharded_as
from ferrule.frameworks.jax.custom_call import Call
from ferrule.frameworks.jax.linear_maps import LinearMap
from ferrule.frameworks.jax.shard_map import vary
from ferrule.kernels.derivatives import Derivatives, through_aux
from ferrule.signature.nesting import Nesting


def differentiable(call: Call, function: Function) -> Function:
    """`function`, with the kernel's rules, or with an error for whoever needs one that it lacks."""
    # The gradient of `scan` drops a `custom_jvp`. A second one then finds this `custom_vjp` inside.
    reverse: Any = jax.custom_vjp(lambda *operands: function(*operands))
    both: Any = jax.custom_jvp(lambda *operands: reverse(*operands))

    def jvp(operands: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
        # Through the wrapper, so that a second derivative finds the rules again.
        results = both(*operands)
        perturbed = {i: t for i, t in enumerate(tangents) if _is_perturbed(t)}
        rules = _Linearized(call, operands, results, [*perturbed])
        return results, rules.tangents(rules.residuals(operands, results), [*perturbed.values()])

    def forward(*primals: Any) -> tuple[Any, Any]:
        operands = [primal.value for primal in primals]
        results = both(*operands)
        perturbed = [i for i, p in enumerate(primals) if p.perturbed and _is_inexact(p.value)]
        rules = _Linearized(call, operands, results, perturbed)
        return results, Partial(rules.gradients, rules.residuals(operands, results))

    both.defjvp(jvp, symbolic_zeros=True)
    reverse.defvjp(forward, lambda gradients, given: gradients(given), symbolic_zeros=True)
    return both  # type: ignore[no-any-return]


def without_derivative(array: Any, label: str, name: str) -> Any:
    """The `aux` output `array`, whose derivative is an error for whoever uses it."""
    if not (isinstance(array, jax.core.Tracer) and _is_inexact(array)):
        return array

    def refuse(*_: object) -> NoReturn:
        raise through_aux(label, name)

    def jvp(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
        rules = LinearMap(label, through_aux(label, name), refuse, [_tangent_type(primals[0])])
        return same(*primals), rules((), tangents)[0]

    same = jax.custom_jvp(lambda values: values)
    same.defjvp(jvp)
    return same(array)


class _Linearized:
    """It holds no array, because the transpose runs in another trace."""

    def __init__(
        self, call: Call, operands: Sequence[Any], results: Sequence[Any], perturbed: list[int]
    ) -> None:
        kernel, self._perturbed, self._count = call.kernel, perturbed, len(operands)
        self._vjp, self._jvp = kernel._vjp, kernel._jvp
        values, written = call.values(operands), len(call.written)
        specs = call.bind(operands).returned(kernel.signature)
        outputs = Nesting.of(kernel.signature.returned, specs).nest(results[written:])
        self._call = Derivatives.of(DISPATCH, kernel, values, outputs)
        self._types = [*map(_tangent_type, (*operands, *results))]
        #: The results that have a derivative.
        self._live = [i for i, result in enumerate(results) if _is_inexact(result)]
        self._needed = self._call.needed_by(self._vjp, self._jvp)

    def residuals(self, operands: Sequence[Any], results: Sequence[Any]) -> list[Any]:
        return [*itertools.compress((*operands, *results), self._needed)]

    def gradients(self, residuals: Sequence[Any], cotangents: Sequence[Any]) -> tuple[Any, ...]:
        given = [cotangents[i] if _is_perturbed(cotangents[i]) else None for i in self._live]
        is_zero = all(cotangent is None for cotangent in given)
        found = dict(
            zip(self._perturbed, [] if is_zero else self._transpose(residuals, given), strict=False)
        )
        return tuple(map(found.get, range(self._count)))

    def tangents(self, residuals: Sequence[Any], given: Sequence[Any]) -> tuple[Any, ...]:
        kernel, types = self._call.kernel, self._types[self._count :]
        found = {}
        if given and self._live:
            forward = self._forward if self._jvp else kernel._no_tangent()
            live = [types[i] for i in self._live]
            rules = LinearMap(kernel.name, forward, self._transpose, live)
            found = dict(zip(self._live, rules(residuals, given), strict=True))
        return tuple(found.get(i, SymbolicZero(aval)) for i, aval in enumerate(types))

    def _arrays(self, residuals: Sequence[Any]) -> list[Any]:
        # Constants come back as NumPy arrays.
        remaining, label = map(jnp.asarray, residuals), self._call.kernel.signature.short_name
        arrays = [next(remaining) if needed else None for needed in self._needed]
        for index, name in self._call.aux.items():
            arrays[self._count + index] = without_derivative(
                arrays[self._count + index], label, name
            )
        return arrays

    def _forward(self, residuals: Sequence[Any], tangents: Sequence[Any]) -> list[Any]:
        given = dict(zip(self._perturbed, tangents, strict=True))
        filled = [_or_zeros(given.get(i), t) for i, t in enumerate(self._types[: self._count])]
        found = self._call.push_forward(self._jvp, self._arrays(residuals), filled)
        types = self._types[self._count :]
        for index in self._call.aux.keys() & {*self._live}:
            # A compiled call has to return something. `without_derivative` guards every use of it.
            # A NaN would stop a program that runs with `jax_debug_nans`.
            found[index] = _or_zeros(None, types[index]) + np.inf
        return [_as_type(_or_zeros(found[i], types[i]), types[i]) for i in self._live]

    def _transpose(self, residuals: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
        kernel, given = self._call.kernel, dict(zip(self._live, cotangents, strict=True))
        if self._vjp is None:
            raise kernel._no_gradient()
        for index, name in self._call.aux.items():
            if given.get(index) is not None:
                raise through_aux(kernel.signature.short_name, name)
        filled = [_or_zeros(given.get(i), t) for i, t in enumerate(self._types[self._count :])]
        found = self._call.pull_back(self._vjp, self._arrays(residuals), filled)
        return [
            None if found[i] is None else _as_type(found[i], self._types[i])
            for i in self._perturbed
        ]


def _is_inexact(array: Any) -> bool:
    return bool(jnp.issubdtype(array.dtype, jnp.inexact))


def _is_perturbed(tangent: Any) -> bool:
    return not isinstance(tangent, SymbolicZero) and _is_inexact(tangent)


def _tangent_type(array: Any) -> Any:
    return jax.typeof(array).to_tangent_aval()


def _or_zeros(array: Any, aval: Any) -> Any:
    """None for an integer, which has no derivative."""
    if not _is_inexact(aval):
        return None
    return jnp.asarray(ad.instantiate_zeros(ad.Zero(aval)) if array is None else array)


def _as_type(array: Any, aval: Any) -> Any:
    return vary(sharded_as(array.astype(aval.dtype), aval), aval.manual_axis_type.varying)
