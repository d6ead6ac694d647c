"""A kernel's implementations, and the choice among them for a device and a set of types."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Final, NamedTuple

from ferrule.core.devices import BACKENDS, Backend, Device, backend
from ferrule.core.dtypes import DType, dtype
from ferrule.core.errors import Code, DeviceError, DTypeError, Error, SignatureError
from ferrule.core.native import NativeFunction, function_from_handle
from ferrule.kernels import numba
from ferrule.kernels.ignored_results import IgnoredResultCheck
from ferrule.signature.expressions import names_in
from ferrule.signature.lowering import Resolved, dim_names
from ferrule.signature.syntax import Signature

_LAZY_FUNCTIONS: Final = (
    inspect.isgeneratorfunction,
    inspect.iscoroutinefunction,
    inspect.isasyncgenfunction,
)


class Implementation(NamedTuple):
    function: Any
    backend: Backend
    #: The types that it serves, for each variable that it restricts.
    types: Mapping[str, frozenset[DType]]
    #: What it takes, as the native call numbers them: parameters, then dims.
    order: list[int]
    on_result: Callable[[tuple[Any, ...], Any], bool]

    def __str__(self) -> str:
        where = ", ".join(
            f"{name} in {{{', '.join(sorted(map(str, types)))}}}"
            for name, types in self.types.items()
        )
        return f"{self.backend.name}{f' where {where}' if where else ''}"


class Implementations:
    """All that were given for one signature, the newest first."""

    def __init__(self, signature: Signature) -> None:
        self._signature = signature
        self.all: list[Implementation] = []

    def add(self, function: Any, target: Backend, dtypes: Any, order: Sequence[str] | None) -> None:
        if not hasattr(function, "specialize"):
            self._entry_point(function, target)
        types, taken = self._types(dtypes), self._order(order)
        new = Implementation(function, target, types, taken, IgnoredResultCheck(self._signature))
        kept = [old for old in self.all if (old.backend, old.types) != (new.backend, new.types)]
        self.all = [new, *kept]

    def choose(
        self, device: Device, types: Mapping[str, DType], forced: Backend | None = None
    ) -> Implementation:
        """The first backend that has one; within it, the most specific, then the newest."""
        if forced is None:
            backends = [b for b in BACKENDS if b.device_type == device.type]
        elif forced.device_type != device.type:
            raise DeviceError(
                f"{self._signature.short_name}: the backend {forced.name} runs on "
                f"{forced.device_type}, but the arrays are on {device}"
            )
        else:
            backends = [forced, *([backend(forced.fallback)] if forced.fallback else [])]
        for wanted in backends:
            fitting = [
                candidate
                for candidate in self.all
                if candidate.backend == wanted
                and all(types[n] in served for n, served in candidate.types.items() if n in types)
            ]
            if fitting:
                return max(fitting, key=lambda candidate: len(candidate.types))
        wanted_types = "".join(f", {name} = {element}" for name, element in types.items())
        existing = "; ".join(map(str, reversed(self.all))) or "none"
        kind = DTypeError if any(i.backend in backends for i in self.all) else DeviceError
        raise kind(
            f"{self._signature.short_name}: no implementation for "
            f"{forced.name if forced else device}{wanted_types}; it has {existing}",
            code=Code.UNIMPLEMENTED,
        )

    def resolve(
        self, device: Device, types: Mapping[str, DType], forced: Backend | None
    ) -> Resolved:
        """Compiles or loads the chosen one."""
        chosen = self.choose(device, types, forced)
        if device.type == "cuda":
            from ferrule.cuda.launching import prepare

            prepare()
        function = chosen.function
        while hasattr(function, "specialize"):
            function = function.specialize(self._signature, types, device)
        entry = self._entry_point(function, chosen.backend)
        return Resolved(entry, chosen.order, function, chosen.on_result)

    def _entry_point(self, function: Any, target: Backend) -> object:
        label = self._signature.short_name
        if isinstance(function, NativeFunction):
            return function.capsule
        if "tvm_ffi" in sys.modules and isinstance(function, sys.modules["tvm_ffi"].Function):
            return function_from_handle(function.__chandle__()).capsule
        if not callable(function):
            raise Error(
                f"{label}: an implementation is a tvm_ffi.Function or a callable, "
                f"but got {type(function).__name__}"
            )
        if any(is_lazy(function) for is_lazy in _LAZY_FUNCTIONS):
            raise Error(
                f"{label}: an implementation writes its outputs before it returns, so it cannot "
                "be a generator or an async function"
            )
        if target.device_type != "cpu":
            raise DeviceError(
                f"{label}: a Python callable gets NumPy views, so it cannot serve {target.name}"
            )
        return numba.adapt(function)

    def _types(self, dtypes: Any) -> dict[str, frozenset[DType]]:
        label, variables = self._signature.short_name, dict(self._signature.type_variables)
        if dtypes is None:
            return {}
        if not isinstance(dtypes, Mapping):
            if len(variables) != 1:
                raise SignatureError(
                    f"{label}: dtypes= must name its type variables, as there are {len(variables)}"
                )
            dtypes = dict.fromkeys(variables, dtypes)
        served = {}
        for name, given in dtypes.items():
            if name not in variables:
                raise SignatureError(f"{label}: {name} is not a type variable of {self._signature}")
            several = isinstance(given, Iterable) and not isinstance(given, str | type)
            served[name] = frozenset(map(dtype, given if several else [given]))
            if variables[name] and (extra := served[name].difference(variables[name])):
                raise DTypeError(
                    f"{label}: the signature does not allow {name} = {min(map(str, extra))}"
                )
        return served

    def _order(self, order: Sequence[str] | None) -> list[int]:
        signature = self._signature
        names = [p.name for p in (*signature.inputs, *signature.outputs)]
        if order is None:
            return list(range(len(names)))
        order = order.replace(",", " ").split() if isinstance(order, str) else list(order)
        known = names + dim_names(signature)
        required = [a for a in (*signature.arrays, *signature.outputs) if a.is_plain]
        always_fixed = {*names, *(n for a in required for dim in a.dims for n in names_in(dim))}
        for name in order:
            if name not in always_fixed or order.count(name) > 1:
                raise SignatureError(
                    f"{signature.short_name}: order= takes each of "
                    f"{', '.join(n for n in dict.fromkeys(known) if n in always_fixed)} "
                    f"at most once, but got {name!r}"
                )
        for written in signature.results:
            if written.name not in order:
                raise SignatureError(
                    f"{signature.short_name}: order= leaves out {written.name}, "
                    "which the function must write"
                )
        return [known.index(name) for name in order]
