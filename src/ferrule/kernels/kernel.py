"""A kernel: one signature, its implementations and its gradient."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, TypeVar

from numpy import ndarray

from ferrule.core import devices
from ferrule.core.adapters import adapter_named, adapter_of_class
from ferrule.core.devices import Backend
from ferrule.core.dtypes import DType
from ferrule.core.errors import SignatureError
from ferrule.core.forking import fork_safe_lock
from ferrule.core.operation import Operation, Vjp
from ferrule.core.plan import Resolved, make_plan
from ferrule.core.signature import Signature
from ferrule.core.tracing import never_rewritten
from ferrule.frameworks import numpy as numpy_adapter
from ferrule.frameworks.numpy import HOST as NUMPY_HOST
from ferrule.kernels.failures import native_error
from ferrule.kernels.implementations import Implementations

_F = TypeVar("_F")
_V = TypeVar("_V", bound=Vjp)
_LOCK = fork_safe_lock()


class Kernel:
    """Call it with the arrays of any framework. `ferrule.kernel` declares one."""

    def __init__(
        self, signature: Signature, *, _base: Kernel | None = None, _forced: Backend | None = None
    ) -> None:
        self._signature = signature
        self._forced = _forced
        self._aliases: tuple[str, ...] = ()
        # A kernel and its variants with a forced backend share these two.
        self._implementations: Implementations = (
            _base._implementations if _base else Implementations(signature)
        )
        self._variants: dict[Backend | None, Kernel] = _base._variants if _base else {}
        name = f"{signature.name}__{_forced.name}" if _forced else signature.name
        explain = functools.partial(native_error, signature.name)
        self._plan = make_plan(name, signature, self._resolve, explain)
        self._plan.publish()
        choose = functools.partial(self._implementations.choose, forced=_forced)
        self._operation = Operation(name, signature, self._plan, choose, self._resolve_on)
        self._operation.vjp = _base._operation.vjp if _base else None
        self._variants[_forced] = self

    @never_rewritten
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Checks the arguments, and returns the `mut` arrays and the outputs.

        `out=` takes the array, or the tuple of arrays, to write the outputs to.
        """
        if args and type(args[0]) is ndarray:
            result = self._plan.call(NUMPY_HOST, args, kwargs)
            if result is not NotImplemented:
                return result
        adapter = adapter_of_class(type(args[0])) if args else None
        if adapter is None or adapter is numpy_adapter:
            adapter = self._find_adapter(args, kwargs)
        return adapter.call(self._operation, args, kwargs)

    @property
    def name(self) -> str:
        """With its namespace: "demo::rms_norm"."""
        return self._signature.name

    @property
    def aliases(self) -> tuple[str, ...]:
        """The operator names that lead to this kernel."""
        return self._variants[None]._aliases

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
        dtypes: Any = None,
        order: Sequence[str] | None = None,
    ) -> _F:
        """Adds an implementation, or replaces that for the same backend and dtypes.

        `dtypes` restricts it: to one type or several, or by a dict for each type variable.
        `order` names the arguments, outputs and dims that `function` takes, if not as declared.
        Returns `function`, so this also works as a decorator.
        """
        with _LOCK:
            self._implementations.add(function, devices.backend(backend), dtypes, order)
            for variant in self._variants.values():
                variant._plan.forget()
        return function

    def vjp(self, function: _V) -> _V:
        """Sets the gradient: `function(inputs, outputs, cotangents)` gives one per array input."""
        if self._signature.mutated:
            raise SignatureError(f"{self._operation.label}: a kernel with mut arguments has no vjp")
        if not callable(function):
            raise SignatureError(f"{self._operation.label}: the vjp must be callable")
        with _LOCK:
            for variant in self._variants.values():
                variant._operation.vjp = function
        return function

    def using(self, backend: str | Backend) -> Kernel:
        """This kernel, held to one backend and that backend's fallback."""
        forced = devices.backend(backend)
        with _LOCK:
            return self._variants.get(forced) or Kernel(self._signature, _base=self, _forced=forced)

    def register(self, framework: str) -> None:
        """Makes the kernel known to a framework now, as loading an exported program needs."""
        adapter_named(framework).register(self._operation)

    def __repr__(self) -> str:
        forced = f" using {self._forced.name}" if self._forced else ""
        return f"<ferrule kernel {self._signature}{forced}>"

    def __reduce__(self) -> tuple[Any, ...]:
        # By name, as functions are: copying or saving a model must not copy its kernels.
        from ferrule.kernels.registry import lookup

        if self._forced:
            return Kernel.using, (self._variants[None], self._forced.name)
        return lookup, (self.name,)

    def _find_adapter(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The framework of the first array argument, or else of `out`; NumPy with neither."""
        inputs, out = self._signature.inputs, kwargs.get("out")
        arrays = [
            args[i] if i < len(args) else kwargs.get(inputs[i].name)
            for i in self._operation.array_positions
        ]
        for array in (*arrays, *(out if isinstance(out, (tuple, list)) else (out,))):
            adapter = None if array is None else adapter_of_class(type(array))
            if adapter is not None:
                return adapter
        return numpy_adapter

    def _resolve(self, device_type: int, index: int, types: tuple[DType | None, ...]) -> Resolved:
        pairs = zip(self._signature.type_variables, types, strict=True)
        fixed = {name: element for (name, _), element in pairs if element is not None}
        return self._resolve_on(devices.from_dlpack(device_type, index), fixed)

    def _resolve_on(self, device: devices.Device, types: Any) -> Resolved:
        return self._implementations.resolve(device, types, self._forced)
