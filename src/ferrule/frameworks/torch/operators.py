"""The `torch.ops` operator that a signature gives, and calls through it."""

from __future__ import annotations

import contextlib
import functools
import keyword
import math
import re
from collections.abc import Callable, Sequence
from typing import Any, Final

import torch

from ferrule.core.dtypes import DType
from ferrule.core.errors import Code, DeviceError, ShapeError, SignatureError
from ferrule.core.forking import fork_safe_lock
from ferrule.frameworks.torch import autograd, batching, compat
from ferrule.frameworks.torch.tensors import (
    BRIDGE,
    DISPATCH,
    ELEMENTS,
    FP4,
    arranged,
    as_integers,
    check_arguments,
    check_storage,
    describe,
    empty,
    is_sharded,
    stored_type,
)
from ferrule.kernels.dispatch import as_tuple, unwrap_single
from ferrule.kernels.kernel import Kernel
from ferrule.signature.syntax import Array, Scalar, Signature

_LOCK: Final = fork_safe_lock()
#: With the library that keeps it registered.
_OPERATORS: Final[dict[Kernel, tuple[Any, Any]]] = {}
# torch's own dtype type cannot name all of ours.
_SCALAR_TYPES: Final = {"int": "SymInt", "dtype": "str"}
#: Where a program may add a kernel of its own, as `register_kernel` and `register_autocast` do.
_OPEN_KEYS: Final = (
    *("BackendSelect", "ADInplaceOrView", "Autograd"),
    *("CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional"),
    *(
        f"{kind}{device}"
        for kind in ("", "Autocast", "Autograd")
        for device in ("CPU", "CUDA", "XPU", "PrivateUse1")
    ),
)
#: For each operator, how `torch.library` would record those kernels.
OPEN_SLOTS: Final[dict[Kernel, frozenset[str]]] = {}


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
            kind = f"Tensor(a{index}!)" if parameter.mut else "Tensor"
            kind += "?" if parameter.optional else ""
        else:
            kind = _SCALAR_TYPES.get(parameter.kind, parameter.kind)
        default = _default(parameter)
        if (
            trailing
            and default is None
            and isinstance(parameter, Scalar)
            and parameter.default is not None
        ):
            kind, default = f"{kind}?", "None"
        trailing = trailing and default is not None
        is_reserved = keyword.iskeyword(parameter.name) or parameter.name == "self"
        name = f"{parameter.name}_" if is_reserved else parameter.name
        arguments.insert(0, f"{kind} {name}{f'={default}' if trailing else ''}")
    return f"({', '.join(arguments)}) -> ({', '.join(['Tensor'] * len(signature.returned))})"


def _outputs(kernel: Kernel, returned: Any) -> Any:
    count = len(kernel.signature.mut_positions)
    return unwrap_single(as_tuple(returned)[count:]) if count else returned


def _run(kernel: Kernel, *args: Any) -> Any:
    # DLPack would pass off int4 and its kin as bytes.
    for value in args:
        if isinstance(value, torch.Tensor) and value.dtype not in ELEMENTS:
            DISPATCH.bind(kernel, arranged(kernel, args))
    returned = kernel._plan.call(BRIDGE, args, None)
    if returned is NotImplemented:
        check_arguments(kernel, args)
        returned = DISPATCH.run(kernel, arranged(kernel, args))
    return _outputs(kernel, returned)


def _fake(kernel: Kernel, *args: Any) -> Any:
    values = arranged(kernel, args)
    binding = DISPATCH.bind(kernel, values)
    for parameter, position in zip(
        kernel.signature.mutated, kernel.signature.mut_positions, strict=True
    ):
        if not parameter.strided and not values[position].is_contiguous():
            _refuse_written(kernel, parameter.name, "contiguous, but it has other strides")
    like = next(value for value in values if isinstance(value, torch.Tensor))
    device = describe(like).device
    if device is not None and device.type != "meta":
        kernel._choose(device, binding.types)
    pairs = zip(kernel.signature.outputs, binding.outputs, strict=True)
    return unwrap_single([empty(spec, like) for output, spec in pairs if not output.scratch])


def _refuse_written(kernel: Kernel, name: str, problem: str) -> None:
    raise ShapeError(
        f"{kernel.signature.short_name}: {name} is written, so it is expected to be {problem}"
    )


def _check_resolved(kernel: Kernel, values: Sequence[Any]) -> None:
    for position in kernel.signature.mut_positions:
        if values[position].is_conj() or values[position].is_neg():
            name = kernel.signature.inputs[position].name
            advice = "call .resolve_conj().resolve_neg() first"
            _refuse_written(kernel, name, f"resolved, but it is a lazy negation; {advice}")


def _shard_or(kernel: Kernel, unsharded: Callable[..., Any], keys: Any, *args: Any) -> Any:
    """Takes DTensors before their own dispatch does, which knows no rule for the operator."""
    if keys.has(torch.DispatchKey.Negative) or keys.has(torch.DispatchKey.Conjugate):
        check_arguments(kernel, args)  # The dispatcher will copy them.
    if not any(map(is_sharded, args)):
        return unsharded(keys, *args)
    from ferrule.frameworks.torch import sharding

    return _outputs(kernel, sharding.call(kernel, arranged(kernel, args), None))


def _note_writes(kernel: Kernel, operator: Any, keys: Any, *args: Any) -> Any:
    _check_resolved(kernel, args)
    compat.increment_version([args[position] for position in kernel.signature.mut_positions])
    return operator.redispatch(compat.keys_below(keys, torch.DispatchKey.ADInplaceOrView), *args)


def _define(kernel: Kernel) -> tuple[Any, Any]:
    namespace, _, name = kernel._operator_name.partition("::")
    # torch.ops and its namespaces have attributes of their own, such as `name`.
    group = getattr(torch.ops, namespace)
    if not isinstance(group, type(torch.ops.aten)) or hasattr(group, name):
        raise SignatureError(
            f"torch already has an operator {kernel._operator_name}, or an attribute of that name; "
            "declare the kernel by another name",
            code=Code.ALREADY_EXISTS,
        )
    library = torch.library.Library(namespace, "FRAGMENT")
    run, fake = functools.partial(_run, kernel), functools.partial(_fake, kernel)
    # First, because torch.ops.NS.NAME takes the first overload whose schema fits.
    operator = _overload(kernel, library, "", run, fake)
    if _may_return_fp4(kernel.signature):
        _overload(kernel, library, "bytes", _in_bytes(run), _in_bytes(fake))
    spellings = (name, f"{name}.default")
    OPEN_SLOTS[kernel] = frozenset(
        f"{namespace}/{spelling}/{key}" for spelling in spellings for key in _OPEN_KEYS
    )
    compat.forget_registered_kernels(OPEN_SLOTS[kernel])
    return operator, library


def _overload(kernel: Kernel, library: Any, overload: str, run: Any, fake: Any) -> Any:
    namespace, _, packet = kernel._operator_name.partition("::")
    name = f"{packet}.{overload}" if overload else packet
    library.define(name + schema(kernel.signature), tags=[torch.Tag.pt2_compliant_tag])
    operator = getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")
    library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(operator, fake, lib=library)
    torch.library.register_vmap(
        operator, functools.partial(batching.map_over, kernel, operator), lib=library
    )
    outermost = functools.partial(_shard_or, kernel, autograd.kernel_for(kernel, operator))
    library.impl(name, outermost, "Autograd", with_keyset=True)
    if kernel.signature.mut_positions:
        note_writes = functools.partial(_note_writes, kernel, operator)
        library.impl(name, note_writes, "ADInplaceOrView", with_keyset=True)
    return operator


def _may_return_fp4(signature: Signature) -> bool:
    variables = [name for name, types in signature.type_variables if not types or FP4 in types]
    return any(output.dtype in (FP4, *variables) for output in signature.returned)


def _in_bytes(function: Callable[..., Any]) -> Callable[..., Any]:
    def in_bytes(*args: Any) -> Any:
        outputs = as_tuple(function(*args))
        return unwrap_single([as_integers(o) if ELEMENTS[o.dtype] is FP4 else o for o in outputs])

    return in_bytes


def operator_for(kernel: Kernel) -> Any:
    """Registers the operator at first use."""
    if kernel not in _OPERATORS:
        with _LOCK:
            if kernel not in _OPERATORS:
                _OPERATORS[kernel] = _define(kernel)
    return _OPERATORS[kernel][0]


def _without_autocast(device: torch.device) -> contextlib.AbstractContextManager[None]:
    if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
        return torch.autocast(device.type, enabled=False)  # type: ignore[no-any-return]
    return contextlib.nullcontext()


def _operator_to_call(kernel: Kernel, values: Sequence[Any]) -> Any:
    """torch.export cannot save FP4, so it gets uint8 where that hides nothing from autograd.

    A vjp needs the real type. With none, a scale beside the codes must carry the refusal.
    """
    operator = operator_for(kernel)
    if not torch.compiler.is_exporting() or kernel._vjp is not None:
        return operator
    pairs = zip(kernel.signature.outputs, DISPATCH.bind(kernel, values).outputs, strict=True)
    types = {spec.dtype for output, spec in pairs if not output.scratch}
    if FP4 in types and any(stored_type(other).is_floating_point for other in types - {FP4}):
        return operator.overloadpacket.bytes
    return operator


def dispatch(kernel: Kernel, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """A call that autograd, a transform, a mode or a tensor subclass must see."""
    values, out = DISPATCH.arrange(kernel, args, kwargs)
    arrays = [value for value in values if isinstance(value, torch.Tensor)]
    if any(map(is_sharded, arrays)) or (out is not None and any(map(is_sharded, out))):
        from ferrule.frameworks.torch import sharding

        return sharding.call(kernel, values, out)
    # Fake tensors would report these in their own words, and the dispatcher not at all.
    if out is not None or any(a.device != arrays[0].device or a.is_nested for a in arrays):
        DISPATCH.bind(kernel, values, out)
    for array in arrays:
        if array.layout != torch.strided or array.dtype not in ELEMENTS:
            DISPATCH.bind(kernel, values)
        if array.is_conj() or array.is_neg():  # The dispatcher will copy it.
            check_arguments(kernel, values)
    written = [values[position] for position in kernel.signature.mut_positions]
    _check_resolved(kernel, values)
    for target in out or ():
        check_storage(target, f"{kernel.signature.short_name}: out")
    if out is not None:
        autograd.refuse_gradient(kernel, [*arrays, *out], "out=")
    plain = [value.name if isinstance(value, DType) else value for value in values]
    if arrays and out:
        # As for torch's own operators, `out` fixes the types.
        with _without_autocast(out[0].device):
            returned = _operator_to_call(kernel, values)(*plain)
    elif arrays:
        returned = _operator_to_call(kernel, values)(*plain)
    elif torch.compiler.is_compiling():
        raise DeviceError(f"{kernel.signature.short_name}: a compiled call needs an array argument")
    else:
        returned = DISPATCH.run(kernel, values, out and [empty(describe(o), o) for o in out])
    outputs = as_tuple(returned)
    for target, output in zip(out or (), outputs, strict=False):
        as_integers(target).copy_(as_integers(output))
    return unwrap_single([*written, *(out or outputs)])
