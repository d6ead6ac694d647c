"""The `torch.ops` operator that a signature gives, and calls through it.

It takes DTensors in its autograd kernel, so a direct call under `torch.inference_mode()` cannot.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Final

import torch

from ferrule.core.errors import Code, DeviceError, ShapeError, SignatureError
from ferrule.core.forking import fork_safe_lock
from ferrule.frameworks.torch import autograd, batching, compat, schema
from ferrule.frameworks.torch.tensors import (
    BRIDGE,
    DISPATCH,
    ELEMENTS,
    FP4,
    as_integers,
    check_arguments,
    check_storage,
    describe,
    empty,
    is_sharded,
    stored_type,
    tensors_in,
    without_autocast,
)
from ferrule.kernels.dispatch import unpack, unwrap_single
from ferrule.kernels.kernel import Kernel
from ferrule.signature.nesting import arrays_in, map_arrays
from ferrule.signature.syntax import Array, Signature

_LOCK: Final = fork_safe_lock()
#: With the library that keeps it registered.
_OPERATORS: Final[dict[Kernel, tuple[Any, Any]]] = {}
_NO_SCOPE: Final = contextlib.nullcontext()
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


def _result(kernel: Kernel, args: Sequence[Any], returned: Any) -> Any:
    """The operator's result, from the kernel's."""
    signature = kernel.signature
    if signature.is_flat and not signature.mut_positions:
        return returned
    outputs = unpack(returned, len(signature.results))[len(signature.mut_positions) :]
    return schema.to_result(kernel, args, outputs)


def _run(kernel: Kernel, *args: Any) -> Any:
    # DLPack would pass off int4 and its kin as bytes.
    for tensor in tensors_in(args):
        if tensor.dtype not in ELEMENTS:
            DISPATCH.bind(kernel, schema.from_arguments(kernel, args))
    has_absent_list = not kernel.signature.is_flat and any(
        type(value) is list and not value for value in args
    )
    returned = NotImplemented if has_absent_list else kernel._plan.call(BRIDGE, args, None)
    if returned is NotImplemented:
        check_arguments(kernel, args)
        returned = DISPATCH.run(kernel, schema.from_arguments(kernel, args))
    return _result(kernel, args, returned)


def _written(kernel: Kernel, values: Sequence[Any]) -> Iterator[tuple[Array, torch.Tensor]]:
    signature = kernel.signature
    for parameter, position in zip(signature.mutated, signature.mut_positions, strict=True):
        for tensor in tensors_in(values[position : position + 1]):
            yield parameter, tensor


def _fake(kernel: Kernel, *args: Any) -> Any:
    values = schema.from_arguments(kernel, args)
    binding = DISPATCH.bind(kernel, values)
    for parameter, tensor in _written(kernel, values):
        if not parameter.strided and not tensor.is_contiguous():
            _refuse_written(kernel, parameter.name, "contiguous, but it has other strides")
    like = tensors_in(values)[0]
    device = describe(like).device
    if device is not None and device.type != "meta":
        kernel._choose(device, binding.types)
    outputs = map_arrays(lambda spec: empty(spec, like), binding.returned(kernel.signature))
    return schema.to_result(kernel, args, outputs)


def _refuse_written(kernel: Kernel, name: str, problem: str) -> None:
    raise ShapeError(
        f"{kernel.signature.short_name}: {name} is written, so it is expected to be {problem}"
    )


def _check_resolved(kernel: Kernel, values: Sequence[Any]) -> None:
    for parameter, tensor in _written(kernel, values):
        if tensor.is_conj() or tensor.is_neg():
            advice = "call .resolve_conj().resolve_neg() first"
            _refuse_written(
                kernel, parameter.name, f"resolved, but it is a lazy negation; {advice}"
            )


def _shard_or(kernel: Kernel, unsharded: Callable[..., Any], keys: Any, *args: Any) -> Any:
    """Takes DTensors before their own dispatch does, which knows no rule for the operator."""
    if keys.has(torch.DispatchKey.Negative) or keys.has(torch.DispatchKey.Conjugate):
        check_arguments(kernel, args)  # The dispatcher will copy them.
    if not any(map(is_sharded, args if kernel.signature.is_flat else tensors_in(args))):
        return unsharded(keys, *args)
    from ferrule.frameworks.torch import sharding

    return _result(kernel, args, sharding.call(kernel, schema.from_arguments(kernel, args), None))


def _note_writes(kernel: Kernel, operator: Any, keys: Any, *args: Any) -> Any:
    _check_resolved(kernel, args)
    compat.increment_version([tensor for _, tensor in _written(kernel, args)])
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
        _overload(kernel, library, "bytes", _in_bytes(kernel, run), _in_bytes(kernel, fake))
    spellings = (name, f"{name}.default")
    OPEN_SLOTS[kernel] = frozenset(
        f"{namespace}/{spelling}/{key}" for spelling in spellings for key in _OPEN_KEYS
    )
    compat.forget_registered_kernels(OPEN_SLOTS[kernel])
    return operator, library


def _overload(kernel: Kernel, library: Any, overload: str, run: Any, fake: Any) -> Any:
    namespace, _, packet = kernel._operator_name.partition("::")
    name = f"{packet}.{overload}" if overload else packet
    library.define(name + schema.schema(kernel.signature), tags=[torch.Tag.pt2_compliant_tag])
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


def _in_bytes(kernel: Kernel, function: Callable[..., Any]) -> Callable[..., Any]:
    def in_bytes(*args: Any) -> Any:
        outputs = unpack(function(*args), len(kernel.signature.returned))
        return unwrap_single(
            map_arrays(lambda o: as_integers(o) if ELEMENTS[o.dtype] is FP4 else o, outputs)
        )

    return in_bytes


def operator_for(kernel: Kernel) -> Any:
    """Registers the operator at first use."""
    if kernel not in _OPERATORS:
        with _LOCK:
            if kernel not in _OPERATORS:
                _OPERATORS[kernel] = _define(kernel)
    return _OPERATORS[kernel][0]


def _operator_to_call(kernel: Kernel, values: Sequence[Any]) -> Any:
    """torch.export cannot save FP4, so it gets uint8 where that hides nothing from autograd.

    A vjp needs the real type. With none, a scale beside the codes must carry the refusal.
    """
    operator = operator_for(kernel)
    if not torch.compiler.is_exporting() or kernel._vjp is not None:
        return operator
    specs = arrays_in(DISPATCH.bind(kernel, values).returned(kernel.signature))
    types = {spec.dtype for spec in specs}
    if FP4 in types and any(stored_type(other).is_floating_point for other in types - {FP4}):
        return operator.overloadpacket.bytes
    return operator


def dispatch(kernel: Kernel, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """A call that autograd, a transform, a mode or a tensor subclass must see."""
    values, out = DISPATCH.arrange(kernel, args, kwargs)
    signature = kernel.signature
    arrays, targets = tensors_in(values), tensors_in(out or ())
    if any(map(is_sharded, arrays)) or any(map(is_sharded, targets)):
        from ferrule.frameworks.torch import sharding

        return sharding.call(kernel, values, out)
    # Fake tensors would report these in their own words, and the dispatcher not at all.
    needs_check = out is not None or not signature.is_flat
    if needs_check or any(a.device != arrays[0].device or a.is_nested for a in arrays):
        DISPATCH.bind(kernel, values, out)
    for array in arrays:
        if array.layout != torch.strided or array.dtype not in ELEMENTS:
            DISPATCH.bind(kernel, values)
        if array.is_conj() or array.is_neg():  # The dispatcher will copy it.
            check_arguments(kernel, values)
    if arrays and not signature.is_flat:
        schema.check_empty_lists(kernel, values)
    written = [values[position] for position in signature.mut_positions]
    _check_resolved(kernel, values)
    for target in targets:
        check_storage(target, f"{signature.short_name}: out")
    if out is not None:
        autograd.refuse_gradient(kernel, [*arrays, *targets], "out=")
    if torch.compiler.is_compiling():
        _require_compilable(signature, arrays)
    outputs: Sequence[Any]
    if not arrays:
        fresh = out and map_arrays(lambda o: empty(describe(o), o), out)
        outputs = unpack(DISPATCH.run(kernel, values, fresh), len(signature.results))[
            len(written) :
        ]
    else:
        # As for torch's own operators, `out` fixes the types.
        with without_autocast(targets[0].device) if targets else _NO_SCOPE:
            result = _operator_to_call(kernel, values)(*schema.to_arguments(kernel, values))
        outputs = schema.from_result(kernel, values, result)
    for target, output in zip(targets, tensors_in(outputs) if targets else (), strict=True):
        as_integers(target).copy_(as_integers(output))
    return unwrap_single([*written, *(out or outputs)])


def _require_compilable(signature: Signature, arrays: Sequence[torch.Tensor]) -> None:
    if not arrays:
        raise DeviceError(f"{signature.short_name}: a compiled call needs an array argument")
    lists = [output.name for output in signature.returned if output.is_list]
    if lists and signature.mutated:
        raise SignatureError(
            f"{signature.short_name}: torch compiles no operator that writes arguments and returns "
            f"a list; make {lists[0]} a mut argument too",
            code=Code.UNIMPLEMENTED,
        )
