"""The `torch.ops` operator that a signature gives, and calls through it."""

from __future__ import annotations

import functools
import keyword
import math
import re
import threading
from collections.abc import Sequence
from typing import Any, Final

import torch

from ferrule.core.dtypes import DType
from ferrule.core.errors import Code, DeviceError, ShapeError, SignatureError
from ferrule.core.operation import Operation, bare
from ferrule.core.signature import Array, Scalar, Signature
from ferrule.frameworks.torch import autograd, batching
from ferrule.frameworks.torch.tensors import (
    ADAPTER,
    ELEMENTS,
    HOST,
    as_integers,
    describe,
    empty,
    is_sharded,
)

_LOCK: Final = threading.RLock()
#: With the library that keeps it registered.
_OPERATORS: Final[dict[str, tuple[Any, Any]]] = {}
# torch's own dtype type cannot name all of ours.
_SCALAR_TYPES: Final = {"int": "SymInt", "dtype": "str"}


def _default(parameter: Array | Scalar) -> str | None:
    """The default as a schema spells it, if it can."""
    if isinstance(parameter, Array):
        return "None" if parameter.optional else None
    value = parameter.default
    if parameter.kind in ("str", "dtype") and value is not None:
        return f'"{value}"' if re.fullmatch(r"[\w .-]*", str(value), re.ASCII) else None
    # The dispatcher drops an argument that equals its default, and -0.0 equals 0.0.
    if value is None or (parameter.kind == "float" and not 1e-300 < abs(value) < math.inf):
        return None
    return repr(value)


def schema(signature: Signature) -> str:
    """The operator returns the outputs alone: a compiler cannot take returned `mut` arrays."""
    arguments: list[str] = []
    trailing = True
    for index, parameter in reversed(list(enumerate(signature.inputs))):
        if isinstance(parameter, Array):
            kind = "Tensor" + f"(a{index}!)" * parameter.mut + "?" * parameter.optional
        else:
            kind = _SCALAR_TYPES.get(parameter.kind, parameter.kind)
        default = _default(parameter)
        trailing = trailing and default is not None
        name = parameter.name + "_" * (
            keyword.iskeyword(parameter.name) or parameter.name == "self"
        )
        arguments.insert(0, f"{kind} {name}{f'={default}' if trailing else ''}")
    return f"({', '.join(arguments)}) -> ({', '.join(['Tensor'] * len(signature.returned))})"


def _outputs(operation: Operation, returned: Any) -> Any:
    count = len(operation.mut_positions)
    return bare(operation.results(returned)[count:]) if count else returned


def _run(operation: Operation, *args: Any) -> Any:
    returned = operation.plan.call(HOST, args, None)
    if returned is NotImplemented:
        returned = operation.run(ADAPTER, HOST, operation.arrange(ADAPTER, args, {})[0])
    return _outputs(operation, returned)


def _fake(operation: Operation, *args: Any) -> Any:
    values, _ = operation.arrange(ADAPTER, args, {})
    binding = operation.bind(ADAPTER, values)
    for parameter, position in zip(
        operation.signature.mutated, operation.mut_positions, strict=True
    ):
        if not parameter.strided and not values[position].is_contiguous():
            _refuse_written(operation, parameter.name, "contiguous, but it has other strides")
    like = next(value for value in values if isinstance(value, torch.Tensor))
    device = describe(like).device
    if device is not None and device.type != "meta":
        operation.choose(device, binding.types)
    pairs = zip(operation.signature.outputs, binding.outputs, strict=True)
    return bare([empty(spec, like) for output, spec in pairs if not output.scratch])


def _refuse_written(operation: Operation, name: str, problem: str) -> None:
    raise ShapeError(f"{operation.label}: {name} is written, so it is expected to be {problem}")


def _note_writes(operation: Operation, operator: Any, keys: Any, *args: Any) -> Any:
    torch._C._increment_version([args[position] for position in operation.mut_positions])
    return operator.redispatch(keys & torch._C._after_ADInplaceOrView_keyset, *args)


def _define(operation: Operation) -> tuple[Any, Any]:
    namespace, _, name = operation.name.partition("::")
    if torch._C._jit_get_schemas_for_operator(operation.name):
        raise SignatureError(
            f"torch already has an operator {operation.name}; declare the kernel by another name",
            code=Code.ALREADY_EXISTS,
        )
    library = torch.library.Library(namespace, "FRAGMENT")
    library.define(name + schema(operation.signature), tags=[torch.Tag.pt2_compliant_tag])
    operator = getattr(getattr(torch.ops, namespace), name).default
    library.impl(name, functools.partial(_run, operation), "CompositeExplicitAutograd")
    torch.library.register_fake(operator, functools.partial(_fake, operation), lib=library)
    torch.library.register_vmap(
        operator, functools.partial(batching.map_over, operation, operator), lib=library
    )
    library.impl(name, autograd.kernel_for(operation, operator), "Autograd", with_keyset=True)
    if operation.mut_positions:
        note_writes = functools.partial(_note_writes, operation, operator)
        library.impl(name, note_writes, "ADInplaceOrView", with_keyset=True)
    return operator, library


def operator_for(operation: Operation) -> Any:
    """Registers the operator at first use."""
    if operation.name not in _OPERATORS:
        with _LOCK:
            if operation.name not in _OPERATORS:
                _OPERATORS[operation.name] = _define(operation)
    return _OPERATORS[operation.name][0]


def dispatch(operation: Operation, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """A call that autograd, a transform, a mode or a tensor subclass must see."""
    values, out = operation.arrange(ADAPTER, args, kwargs)
    arrays = [value for value in values if isinstance(value, torch.Tensor)]
    if any(map(is_sharded, arrays)) or (out is not None and any(map(is_sharded, out))):
        from ferrule.frameworks.torch import sharding

        return sharding.call(operation, values, out)
    # Fake tensors would report these in their own words, and the dispatcher not at all.
    if out is not None or any(a.device != arrays[0].device or a.is_nested for a in arrays):
        operation.bind(ADAPTER, values, out)
    for array in arrays:
        if array.layout != torch.strided or array.dtype not in ELEMENTS:
            operation.bind(ADAPTER, values)
    written = [values[position] for position in operation.mut_positions]
    for parameter, array in zip(operation.signature.mutated, written, strict=True):
        if array.is_conj() or array.is_neg():
            _refuse_written(operation, parameter.name, "resolved, but it is a lazy negation")
    if out is not None:
        autograd.refuse_gradient(operation, [*arrays, *out], "out=")
    plain = [value.name if isinstance(value, DType) else value for value in values]
    if arrays:
        returned = operator_for(operation)(*plain)
    elif torch.compiler.is_compiling():
        raise DeviceError(f"{operation.label}: a compiled call needs an array argument")
    else:
        returned = operation.run(
            ADAPTER, HOST, values, out and [empty(describe(o), o) for o in out]
        )
    outputs = (returned,) if operation.output_count == 1 else returned or ()
    for target, output in zip(out or (), outputs, strict=False):
        as_integers(target).copy_(as_integers(output))
    return bare([*written, *(out or outputs)])
