"""Every private name of PyTorch that Ferrule uses, and the public way for a version without it."""

from __future__ import annotations

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, Final

import torch
from torch.autograd import forward_ad, profiler


def _private(module: str, name: str, default: Any = None) -> Any:
    try:
        return getattr(importlib.import_module(module), name, default)
    except ImportError:
        return default


def _maybe() -> bool:
    """Stands in for a probe that is missing. The slower path is right either way."""
    return True


# The eager call.

functorch_is_active: Final[Callable[[], bool]] = _private(
    "torch._C", "_are_functorch_transforms_active", _maybe
)
_has_dispatch_modes: Final = _private("torch._C", "_len_torch_dispatch_stack", _maybe)
_has_function_modes: Final = _private("torch._C", "_is_torch_function_mode_enabled", _maybe)
_is_jit_tracing: Final = _private("torch._C", "_is_tracing", torch.jit.is_tracing)
increment_version: Final[Callable[[Any], None]] = _private(
    "torch._C", "_increment_version", torch.autograd.graph.increment_version
)
any_autocast: Final[Callable[[], bool]] = _private(
    "torch._C", "_is_any_autocast_enabled", lambda: True
)
#: The library through which torch's OpenMP runtime is found.
EXTENSION_PATH: Final[str | None] = _private("torch._C", "__file__")


_forward_ad: Final[Any] = (
    forward_ad if hasattr(forward_ad, "_current_level") else SimpleNamespace(_current_level=0)
)
_transforms: Final = _private("torch._C._functorch", "get_interpreter_stack")
_profiler: Final[Any] = (
    profiler
    if hasattr(profiler, "_is_profiler_enabled")
    else SimpleNamespace(_is_profiler_enabled=True)
)


def forward_mode_is_active() -> bool:
    if _forward_ad._current_level >= 0:
        return True
    # A graph of Dynamo's enters forward mode in C++ alone, and leaves that number as it is.
    if not functorch_is_active():
        return False
    return _transforms is None or any(level.key().name == "Jvp" for level in _transforms() or ())


@contextlib.contextmanager
def showing_forward_mode() -> Iterator[None]:
    """Tells Python of the forward mode that a graph of Dynamo's has entered."""
    before, _forward_ad._current_level = _forward_ad._current_level, 0
    try:
        yield
    finally:
        _forward_ad._current_level = before


def is_observed() -> object:
    """Whether a mode, a transform, a tracer or the profiler has to see each call."""
    return (
        _has_dispatch_modes()
        or _has_function_modes()
        or functorch_is_active()
        or _is_jit_tracing()
        or _forward_ad._current_level >= 0
        or _profiler._is_profiler_enabled
    )


def has_registered_kernel(slots: frozenset[str]) -> bool:
    """Whether the program put a kernel or a rule in one of these slots of `torch.library`.

    Asking the dispatcher would take half as long as the call itself.
    """
    registered = getattr(torch.library, "_impls", None)
    return registered is None or not slots.isdisjoint(registered)


def forget_registered_kernels(slots: frozenset[str]) -> None:
    """Takes Ferrule's own kernels off that list, so that one put in their place shows."""
    getattr(torch.library, "_impls", set()).difference_update(slots)


# Autograd.

any_requires_grad: Final[Callable[..., bool]] = _private(
    "torch._C",
    "_any_requires_grad",
    lambda *values: any(getattr(value, "requires_grad", False) for value in values),
)
_below_autograd: Final = _private("torch._C", "_AutoDispatchBelowAutograd", contextlib.nullcontext)
_after_autograd: Final = _private("torch._C", "_after_autograd_keyset")
_SINGLE_LEVEL: Final = (
    _private("torch.autograd.function", "_SingleLevelFunction"),
    _private("torch._functorch.utils", "enable_single_level_autograd_function"),
    _private("torch.autograd.forward_ad", "_is_fwd_grad_enabled"),
    _private("torch.autograd.forward_ad", "_set_fwd_grad_enabled"),
)
#: Without them an operator has an ordinary autograd function, which torch.func refuses.
HAS_SINGLE_LEVEL: Final = all(_SINGLE_LEVEL)
OperatorFunction: Final[type] = _SINGLE_LEVEL[0] if HAS_SINGLE_LEVEL else torch.autograd.Function


def keys_below(keys: Any, key: Any) -> Any:
    """The dispatch keys that come after `key`."""
    while keys.has(key):
        keys = keys.remove(keys.highestPriorityTypeId())
    return keys


def redispatch_below_autograd(operator: Any, keys: Any, *args: Any) -> Any:
    if _after_autograd is not None:
        keys = keys & _after_autograd
    else:
        keys = keys_below(keys, torch.DispatchKey.AutogradFunctionality)
    with _below_autograd():
        return operator.redispatch(keys, *args)


def outer_forward_mode() -> contextlib.AbstractContextManager[None]:
    """Lets the transforms around a `jvp` rule differentiate it. Without it, there are none."""
    return _SINGLE_LEVEL[3](True) if HAS_SINGLE_LEVEL else contextlib.nullcontext()


@contextlib.contextmanager
def single_level(run: Callable[..., Any]) -> Iterator[Callable[..., Any]]:
    """Records one level of torch.func's transforms, and yields `run` for the levels around it.

    `apply` turns differentiation off, but those levels still need it.
    """
    _, enable, forward_mode_is_enabled, set_forward_mode = _SINGLE_LEVEL
    reverse, forward = torch.is_grad_enabled(), forward_mode_is_enabled()

    def below_this_level(*args: Any) -> Any:
        with torch.set_grad_enabled(reverse), set_forward_mode(forward):
            return run(*args)

    with enable():
        yield below_this_level


# Tensor subclasses with no memory, for which there is no public way.

make_wrapper_subclass: Final[Callable[..., Any]] = torch.Tensor._make_wrapper_subclass
disabled_torch_function: Final[Any] = torch._C._disabled_torch_function_impl


# Dynamo, which loads slowly, so that these are looked up when they are needed.


def is_in_compilation() -> bool:
    """Whether Dynamo is at work on this thread, in traced code or in what it runs for real."""
    context = _private("torch._guards", "CompileContext")
    return bool(torch.compiler.is_compiling()) if context is None else context.try_get() is not None


def is_tracing_a_node() -> bool:
    """Whether Dynamo is running a function of its graph on fake tensors."""
    current = _private("torch._dynamo.utils", "get_current_node")
    return is_in_compilation() if current is None else current() is not None


@functools.cache
def unwrapped_by_dynamo(kind: type) -> type:
    """Dynamo wraps every exception but its own, so this class is both its own and `kind`."""
    own = _private("torch._dynamo.exc", "Unsupported")
    if own is None or issubclass(kind, own):
        return kind
    return type(kind.__name__, (own, kind), {"__module__": kind.__module__})


def keep_saved_tensors() -> None:
    """Stops this graph's backward pass from reusing the memory of the tensors that it saved.

    Inductor writes a `mut` argument in place, yet takes it for a temporary when the backward pass
    needs it, and would overwrite the caller's tensor with a gradient.
    """
    config = _private("torch._functorch", "config")
    if not getattr(config, "donated_buffer", False):
        return
    config.donated_buffer = False
    handler = _private("torch._dynamo.callback", "callback_handler")

    def donate_again(_: object) -> None:
        config.donated_buffer = True
        # A new list, because the old one is being walked.
        handler.end_callbacks = [c for c in handler.end_callbacks if c is not donate_again]

    if handler is not None:
        handler.register_end_callback(donate_again)


# DTensor and pytrees.


def strided_shard_class() -> type | None:
    """The placement that FSDP gives a tensor which tensor parallelism has cut already."""
    return _private("torch.distributed.tensor.placement_types", "_StridedShard")  # type: ignore[no-any-return]


def allows_implicit_replication() -> bool:
    dispatcher = getattr(torch.distributed.tensor.DTensor, "_op_dispatcher", None)
    return bool(getattr(dispatcher, "_allow_implicit_replication", False))


def pytree_module() -> Any:
    """PyTorch has no public registry of pytrees."""
    return importlib.import_module("torch.utils._pytree")
