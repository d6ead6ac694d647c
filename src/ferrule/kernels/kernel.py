"""A kernel: one signature, its implementations and its gradient."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

from numpy import ndarray

from ferrule.core import devices
from ferrule.core.devices import Backend, Device
from ferrule.core.dtypes import DType, DTypeLike
from ferrule.core.errors import Code, Error, SignatureError
from ferrule.core.forking import fork_safe_lock
from ferrule.core.frameworks import adapter_named, adapter_of_class
from ferrule.core.native import NUMPY_BRIDGE
from ferrule.core.saving import saved_in
from ferrule.core.tracing import never_rewritten
from ferrule.kernels.failures import native_error
from ferrule.kernels.implementations import Implementation, Implementations
from ferrule.signature.lowering import Resolved, make_plan
from ferrule.signature.syntax import Signature

#: Takes a call's inputs, outputs and cotangents, and returns a gradient for each array input.
Vjp: TypeAlias = Callable[[tuple[Any, ...], tuple[Any, ...], tuple[Any, ...]], Any]
_DTypes: TypeAlias = DTypeLike | Iterable[DTypeLike]
_F = TypeVar("_F")
_V = TypeVar("_V", bound=Vjp)
_LOCK = fork_safe_lock()


@saved_in("ferrule")
class Kernel:
    """Call it with the arrays of any framework. `ferrule.kernel` declares one.

    The members that start with an underscore are for Ferrule's adapters.
    """

    def __init__(
        self, signature: Signature, *, _base: Kernel | None = None, _forced: Backend | None = None
    ) -> None:
        self._signature = signature
        self._forced = _forced
        #: What a traced or stored program holds: the name, and the backend if one is forced.
        self._operator_name = f"{signature.name}__{_forced.name}" if _forced else signature.name
        self._aliases: tuple[str, ...] = ()
        self._vjp: Vjp | None = _base._vjp if _base else None
        self._gradient_advice = "give it one with kernel.vjp(...)"
        # A kernel and its copies with a forced backend share these two.
        self._implementations: Implementations = (
            _base._implementations if _base else Implementations(signature)
        )
        self._by_backend: dict[Backend | None, Kernel] = _base._by_backend if _base else {}
        explain = functools.partial(native_error, signature.name)
        self._plan = make_plan(self._operator_name, signature, self._resolve, explain)
        self._plan.publish()
        self._by_backend[_forced] = self

    @never_rewritten
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Checks the arguments, and returns the `mut` arrays and the outputs.

        `out=` takes the array, or the tuple of arrays, to write the outputs to.
        """
        adapter = None
        if args and type(args[0]) is ndarray:
            result = self._plan.call(NUMPY_BRIDGE, args, kwargs)
            if result is not NotImplemented:
                return result
        elif args and self._signature.starts_with_array:
            adapter = adapter_of_class(type(args[0]))
        if adapter is None:
            adapter = self._find_adapter(args, kwargs)
        return adapter.call(self, args, kwargs)

    @property
    def name(self) -> str:
        """With its namespace: "demo::rms_norm"."""
        return self._signature.name

    @property
    def aliases(self) -> tuple[str, ...]:
        """The operator names that lead to this kernel."""
        return self._by_backend[None]._aliases

    @property
    def signature(self) -> Signature:
        """The declaration; `str()` gives its text."""
        return self._signature

    @property
    def backends(self) -> tuple[str, ...]:
        """The backends that have an implementation."""
        return tuple(sorted({i.backend.name for i in self._implementations.all}))

    def implement(
        self,
        function: _F,
        backend: str | Backend = "cpu",
        *,
        dtypes: _DTypes | Mapping[str, _DTypes] | None = None,
        order: Sequence[str] | None = None,
    ) -> _F:
        """Adds an implementation, or replaces that for the same backend and dtypes.

        `dtypes` restricts it: to one type or several, or by a dict for each type variable.
        `order` names the arguments, outputs and dims that `function` takes, if not as declared.
        Returns `function`, so this also works as a decorator.
        """
        with _LOCK:
            self._implementations.add(function, devices.backend(backend), dtypes, order)
            for kernel in self._by_backend.values():
                kernel._plan.forget()
        return function

    def vjp(self, function: _V) -> _V:
        """Sets the gradient: `function(inputs, outputs, cotangents)` gives one per array input."""
        label = self._signature.short_name
        if self._signature.mutated:
            raise SignatureError(f"{label}: a kernel with mut arguments has no vjp")
        if not callable(function):
            raise SignatureError(f"{label}: the vjp must be callable")
        with _LOCK:
            for kernel in self._by_backend.values():
                kernel._vjp = function
        return function

    def using(self, backend: str | Backend) -> Kernel:
        """This kernel, held to one backend and that backend's fallback."""
        forced = devices.backend(backend)
        with _LOCK:
            known = self._by_backend.get(forced)
            return known or Kernel(self._signature, _base=self, _forced=forced)

    def register(self, framework: str) -> None:
        """Makes the kernel known to a framework now, as loading an exported program needs."""
        adapter_named(framework).register(self)

    def __repr__(self) -> str:
        forced = f" using {self._forced.name}" if self._forced else ""
        return f"<ferrule kernel {self._signature}{forced}>"

    def _find_adapter(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The framework of the first array argument, or else of `out`; NumPy with neither."""
        inputs, out = self._signature.inputs, kwargs.get("out")
        arrays = [
            args[i] if i < len(args) else kwargs.get(inputs[i].name)
            for i in self._signature.array_positions
        ]
        for array in (*arrays, *(out if isinstance(out, (tuple, list)) else (out,))):
            adapter = None if array is None else adapter_of_class(type(array))
            if adapter is not None:
                return adapter
        return adapter_named("numpy")

    def _choose(self, device: Device, types: Mapping[str, DType]) -> Implementation:
        """Raises if no implementation serves a device and types. It compiles nothing."""
        return self._implementations.choose(device, types, self._forced)

    def _resolve(self, device: Device, types: Mapping[str, DType]) -> Resolved:
        return self._implementations.resolve(device, types, self._forced)

    def _no_gradient(self) -> Error:
        reason = "it has mut arguments" if self._signature.mut_positions else self._gradient_advice
        message = f"{self._signature.short_name}: the kernel has no vjp; {reason}"
        return Error(message, code=Code.UNIMPLEMENTED)
