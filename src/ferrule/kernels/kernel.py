"""A kernel: one signature, its implementations and its gradient."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import FunctionType, NoneType
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar, overload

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
from ferrule.kernels.introspection import PythonSignature
from ferrule.signature.lowering import Resolved, make_plan
from ferrule.signature.syntax import Signature

#: Takes a call's inputs, its outputs, and their cotangents or the inputs' tangents.
Derivative: TypeAlias = Callable[[tuple[Any, ...], tuple[Any, ...], tuple[Any, ...]], Any]
_DTypes: TypeAlias = DTypeLike | Iterable[DTypeLike]
_F = TypeVar("_F")
_V = TypeVar("_V", bound=Derivative)
_LOCK = fork_safe_lock()
#: In place of a function that is still to come.
_DECORATOR: Any = object()


class Rule(NamedTuple):
    """A vjp or a jvp."""

    function: Derivative
    #: The names of the arrays that it gets.
    saves: frozenset[str]


@saved_in("ferrule")
class Kernel:
    """Call it with the arrays of any framework. `ferrule.kernel` declares one.

    The members that start with an underscore are for Ferrule's adapters.
    """

    __signature__ = PythonSignature()

    def __init__(
        self, signature: Signature, *, _base: Kernel | None = None, _forced: Backend | None = None
    ) -> None:
        self._signature = signature
        self._forced = _forced
        #: What a traced or stored program holds: the name, and the backend if one is forced.
        self._operator_name = f"{signature.name}__{_forced.name}" if _forced else signature.name
        self._aliases: tuple[str, ...] = ()
        self.__name__ = self.__qualname__ = signature.short_name
        self.__doc__ = _base.__doc__ if _base else str(signature)
        self._vjp: Rule | None = _base._vjp if _base else None
        self._jvp: Rule | None = _base._jvp if _base else None
        self._autocast: str | None = _base._autocast if _base else None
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
        """Checks the arguments, and returns the `mut` arrays and then the outputs.

        One result comes by itself, and several as a tuple. `out=` takes the array to write the
        output to, or a tuple for all outputs, with None for those that the call does not make. JAX
        refuses `out=`.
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

    @overload
    def implement(
        self,
        function: _F,
        backend: str | Backend = ...,
        *,
        dtypes: _DTypes | Mapping[str, _DTypes] | None = ...,
        order: Sequence[str] | None = ...,
    ) -> _F: ...

    @overload
    def implement(
        self,
        *,
        backend: str | Backend = ...,
        dtypes: _DTypes | Mapping[str, _DTypes] | None = ...,
        order: Sequence[str] | None = ...,
    ) -> Callable[[_F], _F]: ...

    def implement(
        self,
        function: Any = _DECORATOR,
        backend: str | Backend = "cpu",
        *,
        dtypes: _DTypes | Mapping[str, _DTypes] | None = None,
        order: Sequence[str] | None = None,
    ) -> Any:
        """Adds an implementation, or replaces that for the same backend and dtypes.

        `function` comes from `ferrule.cpp`, `triton`, `tilelang` or `iree`, or is a TVM FFI
        function or a Python callable. It gets the arguments in declared order, scalars included,
        and then the outputs, which hold arbitrary bytes. What it returns is ignored.

        A Python callable runs on the CPU and holds the GIL. It gets NumPy views that are valid
        until it returns, and only outputs and `mut` arrays are writable. A Numba function with
        explicit signatures gets writable inputs too, and must not write to them. Numba has no
        16-bit floats, so exclude them with `dtypes`.

        `dtypes` restricts it: to one type or several, or by a dict for each type variable. `order`
        names the arguments, outputs and dims that `function` takes, if not as declared.

        It is also a decorator, with options or without. A kernel with no docstring of its own takes
        that of a Python function.
        """
        if function is _DECORATOR:
            return functools.partial(self.implement, backend=backend, dtypes=dtypes, order=order)
        with _LOCK:
            self._implementations.add(function, devices.backend(backend), dtypes, order)
            for kernel in self._by_backend.values():
                kernel._plan.forget()
        if isinstance(function, FunctionType) and self.__doc__ == str(self._signature):
            self._set("__doc__", function.__doc__ or self.__doc__)
        return function

    @overload
    def vjp(self, function: _V, *, saves: Iterable[str] | None = ...) -> _V: ...

    @overload
    def vjp(self, *, saves: Iterable[str] | None = ...) -> Callable[[_V], _V]: ...

    def vjp(self, function: Any = _DECORATOR, *, saves: Iterable[str] | None = None) -> Any:
        """Sets the gradient: `function(inputs, outputs, cotangents)` gives one per array input.

        `inputs` has the scalars too, and a list argument gets and gives a list. A float output that
        nothing used has zeros for its cotangent, and an integer, absent or `aux` one has None. The
        rule may return None for zeros. It is also a decorator.

        `saves` names the arrays that are kept for it, by default all. The others arrive as None,
        and may be freed or changed in place. JAX keeps what either rule names, until XLA drops what
        is not read. A static graph of Paddle keeps everything. In eager Paddle, a second derivative
        through a saved output needs every array argument saved too.
        """
        return self._set_rule("vjp", saves, function)

    @overload
    def jvp(self, function: _V, *, saves: Iterable[str] | None = ...) -> _V: ...

    @overload
    def jvp(self, *, saves: Iterable[str] | None = ...) -> Callable[[_V], _V]: ...

    def jvp(self, function: Any = _DECORATOR, *, saves: Iterable[str] | None = None) -> Any:
        """Sets forward mode: `function(inputs, outputs, tangents)` gives one per output.

        `tangents` has one for each array input, and one that is returned for an `aux` output is not
        used. The rest is as for `vjp`. PyTorch and JAX have forward mode, and their `hessian` needs
        both rules.
        """
        return self._set_rule("jvp", saves, function)

    def autocast(self, policy: Literal["lower", "float32"] | None) -> Kernel:
        """Under PyTorch's or Paddle's autocast, casts floats to its lower type, or to float32.

        That applies to float32, bfloat16 and float16 arguments whose type variable allows the new
        type. One that is declared with a fixed type is cast to that, and one that shares its
        variable with a `mut` array or a `dtype` argument follows that one. `mut` arrays, calls with
        `out=` and calls through `torch.ops` are not cast. In PyTorch the rules run with autocast
        off.

        Returns this kernel. With None, as at first, nothing is cast.
        """
        if policy not in ("lower", "float32", None):
            label = self._signature.short_name
            raise SignatureError(f"{label}: autocast takes 'lower' or 'float32', not {policy!r}")
        self._set("_autocast", policy)
        return self

    def using(self, backend: str | Backend) -> Kernel:
        """This kernel, held to one backend and that backend's fallback."""
        forced = devices.backend(backend)
        with _LOCK:
            known = self._by_backend.get(forced)
            return known or Kernel(self._signature, _base=self, _forced=forced)

    def register(self, framework: str) -> None:
        """Makes the kernel known to "torch" or "jax" now, as loading an exported program needs."""
        adapter_named(framework).register(self)

    def __repr__(self) -> str:
        forced = f" using {self._forced.name}" if self._forced else ""
        return f"<ferrule kernel {self._signature}{forced}>"

    def _set(self, attribute: str, value: object) -> None:
        with _LOCK:
            for kernel in self._by_backend.values():
                setattr(kernel, attribute, value)

    def _set_rule(self, kind: str, saves: Iterable[str] | None, function: Any) -> Any:
        signature, label = self._signature, self._signature.short_name
        if signature.mutated:
            raise SignatureError(f"{label}: a kernel with mut arguments has no {kind}")
        known = [parameter.name for parameter in (*signature.inputs, *signature.returned)]
        names = frozenset(known if saves is None else [saves] if isinstance(saves, str) else saves)
        if unknown := names.difference(known):
            raise SignatureError(
                f"{label}: saves= takes {', '.join(known)}, but got {min(map(repr, unknown))}"
            )
        if function is _DECORATOR:
            return functools.partial(self._set_rule, kind, names)
        if not callable(function):
            raise SignatureError(f"{label}: the {kind} must be callable")
        self._set(f"_{kind}", Rule(function, names))
        return function

    def _find_adapter(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The framework of the first array, or of a later one that takes NumPy's beside its own."""
        inputs, out = self._signature.inputs, kwargs.get("out")
        arrays = [
            args[i] if i < len(args) else kwargs.get(inputs[i].name)
            for i in self._signature.array_positions
        ]
        has_numpy = False
        for array in (*arrays, *(out if isinstance(out, (tuple, list)) else (out,))):
            items = array if isinstance(array, (tuple, list)) else [array]
            for kind in dict.fromkeys(map(type, items)):
                adapter = None if kind is NoneType else adapter_of_class(kind)
                if adapter is not None and adapter.name == "numpy":
                    has_numpy = True
                elif adapter is not None and (adapter.takes_numpy or not has_numpy):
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

    def _no_tangent(self) -> Error:
        reason = "it has mut arguments" if self._signature.mut_positions else "see kernel.jvp"
        return _NoTangentError(
            f"{self._signature.short_name}: forward-mode differentiation needs a jvp, and the "
            f"kernel has none; {reason}",
            code=Code.UNIMPLEMENTED,
        )


class _NoTangentError(Error, TypeError):
    """JAX's own refusal of forward mode is a TypeError, which programs may catch."""
