"""A primitive for a derivative that has one function forward and another for its transpose.

`custom_vjp` forbids forward mode, and `custom_jvp` needs a rule that JAX can transpose, which a
kernel is not. A `custom_jvp` whose tangents come from this primitive serves both modes.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Final

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from ferrule.core.errors import Error
from ferrule.frameworks.jax import compat

_Function = Callable[[Sequence[Any], Sequence[Any]], Sequence[Any]]


@dataclass(frozen=True, eq=False)
class LinearMap:
    name: str
    #: From the residuals and the tangents to results of `types`; or the error for needing them.
    forward: _Function | Error
    #: From the residuals and the cotangents to one for each tangent. None stands for zeros.
    transpose: _Function
    types: Sequence[Any]

    def __call__(self, residuals: Sequence[Any], tangents: Sequence[Any]) -> list[Any]:
        return [*_LINEAR.bind(*residuals, *tangents, rules=self, count=len(residuals))]

    def __repr__(self) -> str:
        return self.name


def _forward(*operands: Any, rules: LinearMap, count: int) -> Sequence[Any]:
    if isinstance(rules.forward, Error):
        raise rules.forward
    return rules.forward(operands[:count], operands[count:])


def _eagerly(*operands: Any, rules: LinearMap, count: int) -> Sequence[Any]:
    """A compiler drops the results that nothing uses. Here they fail when they are used."""
    if isinstance(rules.forward, Error):
        return [compat.failing_array(aval, rules.forward) for aval in rules.types]
    return _forward(*operands, rules=rules, count=count)


def _transpose(cotangents: Sequence[Any], *operands: Any, rules: LinearMap, count: int) -> Any:
    given = [None if isinstance(cotangent, ad.Zero) else cotangent for cotangent in cotangents]
    if all(cotangent is None for cotangent in given):
        return [None] * len(operands)
    found = zip(operands[count:], rules.transpose(operands[:count], given), strict=True)
    return [None] * count + [g if ad.is_undefined_primal(operand) else None for operand, g in found]


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, rules: LinearMap, count: int) -> Any:
    if isinstance(rules.forward, Error):
        return rules((), primals), rules((), primals)
    perturbed = {
        i: tangent for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)
    }

    def forward(moved: dict[int, Any]) -> list[Any]:
        operands = [moved.get(i, primal) for i, primal in enumerate(primals)]
        return [*_forward(*operands, rules=rules, count=count)]

    return jax.jvp(forward, ({i: primals[i] for i in perturbed},), (perturbed,))


def _batch(
    axis: Any,
    operands: Sequence[Any],
    places: Sequence[int | None],
    *,
    rules: LinearMap,
    count: int,
) -> Any:
    if all(place is None for place in places):
        return rules(operands[:count], operands[count:]), [None] * len(rules.types)
    options = {"axis_size": axis.size, "axis_name": axis.name, "spmd_axis_name": axis.spmd_name}
    residuals, kept = [*operands[:count]], [*places[:count]]
    tangents = [
        batching.bdim_at_front(tangent, place, axis.size, axis.explicit_mesh_axis)
        for tangent, place in zip(operands[count:], places[count:], strict=True)
    ]

    def mapped(function: _Function) -> _Function:
        return lambda residuals, values: jax.vmap(function, (kept, 0), **options)(
            [*residuals], [*values]
        )

    zeros = mapped(lambda *_: [ad.instantiate_zeros(ad.Zero(aval)) for aval in rules.types])
    types = jax.make_jaxpr(zeros)(residuals, tangents).out_avals
    forward = rules.forward if isinstance(rules.forward, Error) else mapped(rules.forward)
    batched = LinearMap(rules.name, forward, mapped(rules.transpose), types)
    return batched(residuals, tangents), [0] * len(types)


_LINEAR: Final = Primitive("ferrule_linear")
_LINEAR.multiple_results = True
_LINEAR.def_impl(_eagerly)
_LINEAR.def_abstract_eval(lambda *_, rules, count: rules.types)
mlir.register_lowering(_LINEAR, mlir.lower_fun(_forward, multiple_results=True))
ad.primitive_transposes[_LINEAR] = _transpose
ad.primitive_jvps[_LINEAR] = _jvp
batching.fancy_primitive_batchers[_LINEAR] = _batch
