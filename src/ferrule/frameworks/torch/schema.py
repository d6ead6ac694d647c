"""How a kernel's arguments and outputs look to its operator.

A compiler takes neither None for a list nor an optional result. So an absent list is an empty one
there, and an absent output a tensor with no elements.
"""

from __future__ import annotations

import keyword
import math
import re
from collections.abc import Sequence
from typing import Any, Final

import torch

from ferrule.core.dtypes import DType
from ferrule.core.errors import ShapeError
from ferrule.frameworks.torch.tensors import DISPATCH
from ferrule.kernels.dispatch import unpack, unwrap_single
from ferrule.kernels.kernel import Kernel
from ferrule.signature.nesting import arrays_in
from ferrule.signature.syntax import Array, Scalar, Signature

# torch's own dtype type cannot name all of ours.
_SCALAR_TYPES: Final = {"int": "SymInt", "dtype": "str", "tuple": "SymInt[]"}


def _default(parameter: Array | Scalar) -> str | None:
    """The default as a schema spells it, if it can."""
    if isinstance(parameter, Array):
        return "None" if parameter.optional and not parameter.is_list else None
    value = parameter.default
    if value is None:
        return "None" if parameter.optional else None
    if parameter.kind in ("str", "dtype"):
        return f'"{value}"' if re.fullmatch(r"[\w .-]*", str(value), re.ASCII) else None
    # The dispatcher drops an argument that equals its default, and -0.0 equals 0.0.
    if parameter.kind == "float" and not 1e-300 < abs(value) < math.inf:
        return None
    return repr([*value] if parameter.kind == "tuple" else value)


def schema(signature: Signature) -> str:
    """The operator returns the outputs alone: a compiler cannot take returned `mut` arrays."""
    arguments: list[str] = []
    trailing = True
    for index, parameter in reversed(list(enumerate(signature.inputs))):
        default = _default(parameter)
        if isinstance(parameter, Array):
            kind = f"Tensor(a{index}!)" if parameter.mut else "Tensor"
            kind += "[]" if parameter.is_list else "?" * parameter.optional
        else:
            kind = _SCALAR_TYPES.get(parameter.kind, parameter.kind) + "?" * parameter.optional
            is_unspelled = default is None and parameter.default is not None
            if trailing and is_unspelled and not parameter.optional:
                kind, default = f"{kind}?", "None"
        trailing = trailing and default is not None
        is_reserved = keyword.iskeyword(parameter.name) or parameter.name == "self"
        name = f"{parameter.name}_" if is_reserved else parameter.name
        arguments.insert(0, f"{kind} {name}{f'={default}' if trailing else ''}")
    returned = ("Tensor[]" if output.is_list else "Tensor" for output in signature.returned)
    return f"({', '.join(arguments)}) -> ({', '.join(returned)})"


def to_arguments(kernel: Kernel, values: Sequence[Any]) -> list[Any]:
    plain = [value.name if isinstance(value, DType) else value for value in values]
    if not kernel.signature.is_flat:
        for position, p in zip(
            kernel.signature.array_positions, kernel.signature.arrays, strict=True
        ):
            if p.is_list and not plain[position]:
                plain[position] = []
    return plain


def from_arguments(kernel: Kernel, args: Sequence[Any]) -> list[Any]:
    """One value per argument. None stands for the default of a scalar that is not optional."""
    given = {}
    for p, value in zip(kernel.signature.inputs, args, strict=False):
        is_absent = isinstance(p, Array) and p.is_list and p.optional and not value
        if not is_absent and (value is not None or p.optional):
            given[p.name] = value
    return DISPATCH.arrange(kernel, (), given)[0]


def check_empty_lists(kernel: Kernel, values: Sequence[Any]) -> None:
    """Refuses a call with an output that the operator would leave out."""
    signature = kernel.signature
    if not any(type(value) is list and not value for value in values):
        return
    seen = from_arguments(kernel, to_arguments(kernel, values))
    wanted, made = (DISPATCH.bind(kernel, one).outputs for one in (values, seen))
    for output, spec, other in zip(signature.outputs, wanted, made, strict=True):
        if spec and other is None:
            raise ShapeError(
                f"{signature.short_name}: torch's operator would take an empty list for an absent "
                f"one, and so make no {output.name}; pass None"
            )


def to_result(kernel: Kernel, args: Sequence[Any], outputs: Sequence[Any]) -> Any:
    if kernel.signature.is_flat:
        return unwrap_single(outputs)

    def absent(output: Array) -> Any:
        tensors = (value for value in arrays_in(args) if isinstance(value, torch.Tensor))
        return [] if output.is_list else next(tensors).new_empty(0, dtype=torch.uint8)

    pairs = zip(kernel.signature.returned, outputs, strict=True)
    return unwrap_single([absent(p) if output is None else output for p, output in pairs])


def from_result(kernel: Kernel, values: Sequence[Any], result: Any) -> Sequence[Any]:
    """One value per output."""
    signature = kernel.signature
    outputs = unpack(result, len(signature.returned))
    if signature.is_flat or not any(output.optional for output in signature.returned):
        return outputs
    specs = DISPATCH.bind(kernel, values).returned(signature)
    return [None if spec is None else output for spec, output in zip(specs, outputs, strict=True)]
