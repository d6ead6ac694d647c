"""A kernel as adapters see it: its signature, its native call and its gradient."""

from __future__ import annotations

import numbers
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Final

import numpy as np

from ferrule.core.adapters import Adapter, ArraySpec, adapter_for, adapter_of_class
from ferrule.core.binding import Binding, bind
from ferrule.core.devices import Device
from ferrule.core.dtypes import DType, dtype
from ferrule.core.errors import Code, DeviceError, DTypeError, Error, ShapeError, SignatureError
from ferrule.core.signature import Array, Scalar, Signature

Vjp = Callable[[tuple[Any, ...], tuple[Any, ...], tuple[Any, ...]], Any]

_REAL: Final = (int, float, np.integer, np.floating)
_NO_C_TEXT: Final = re.compile(r"[\0\ud800-\udfff]")

#: By name, which is all that a tracer or a stored program can carry.
OPERATIONS: Final[dict[str, Operation]] = {}


class Operation:
    """Everything about a kernel that is the same in every framework."""

    def __init__(
        self,
        name: str,
        signature: Signature,
        plan: Any,
        choose: Callable[[Device, Mapping[str, DType]], object],
        resolve: Callable[[Device, Mapping[str, DType]], object],
    ) -> None:
        self.name = name
        self.signature = signature
        self.plan = plan
        #: For use while tracing: raises if no implementation serves a device and types.
        self.choose = choose
        #: Also compiles or loads that implementation.
        self.resolve = resolve
        self.vjp: Vjp | None = None
        self.gradient_advice = "give it one with kernel.vjp(...)"
        self.label = signature.short_name
        #: Where the arrays, and the `mut` ones, stand among the arguments.
        self.array_positions = tuple(
            i for i, p in enumerate(signature.inputs) if isinstance(p, Array)
        )
        self.mut_positions = tuple(
            i for i, p in enumerate(signature.inputs) if isinstance(p, Array) and p.mut
        )
        self.output_count = len(signature.returned)
        OPERATIONS[name] = self

    def arrange(
        self, adapter: Adapter, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[list[Any], tuple[Any, ...] | None]:
        """One value per argument, with defaults and plain scalars; and the arrays of `out=`."""
        inputs = self.signature.inputs
        if len(args) > len(inputs):
            self._misfit(f"takes {len(inputs)} arguments, but got {len(args)}")
        names = [parameter.name for parameter in inputs]
        for key in kwargs:
            if key in names[: len(args)]:
                self._misfit(f"got {key} twice")
            if key != "out" and key not in names:
                self._misfit(f"has no argument {key}")
        values = []
        for index, parameter in enumerate(inputs):
            given = index < len(args) or parameter.name in kwargs
            value = args[index] if index < len(args) else kwargs.get(parameter.name)
            if isinstance(parameter, Scalar) and given:
                value = self._scalar(parameter, value)
            elif isinstance(parameter, Scalar) and parameter.default is not None:
                value = parameter.default
            elif isinstance(parameter, Array) and (given or parameter.optional):
                if value is not None or not parameter.optional:
                    self._check_framework(adapter, parameter.name, value)
            else:
                self._misfit(f"misses the argument {parameter.name}")
            values.append(value)
        return values, self._arrange_out(adapter, kwargs.get("out"))

    def bind(
        self, adapter: Adapter, values: Sequence[Any], out: Sequence[Any] | None = None
    ) -> Binding:
        """Checks arranged values, and derives the outputs."""
        specs = list(values)
        for index in self.array_positions:
            if values[index] is not None:
                specs[index] = self._describe(adapter, self.signature.inputs[index], values[index])
        if out is None:
            return bind(self.signature, specs)
        pairs = zip(self.signature.returned, out, strict=True)
        return bind(self.signature, specs, [self._describe(adapter, *pair) for pair in pairs])

    def run(
        self, adapter: Adapter, host: Any, values: Sequence[Any], out: Sequence[Any] | None = None
    ) -> Any:
        """The native call on arranged values; a refusal is explained."""
        result = self.plan.call(host, tuple(values), None if out is None else {"out": tuple(out)})
        if result is NotImplemented:
            self.bind(adapter, values, out)
            raise Error(
                f"{self.label}: cannot read these {adapter.name} arrays", code=Code.UNIMPLEMENTED
            )
        return result

    def results(self, returned: Any) -> tuple[Any, ...]:
        """What a call returned, as a tuple."""
        return (returned,) if len(self.mut_positions) + self.output_count == 1 else returned or ()

    def gradients(
        self,
        adapter: Adapter,
        values: Sequence[Any],
        outputs: Sequence[Any],
        cotangents: Sequence[Any],
    ) -> list[Any]:
        """Runs the vjp, and returns a checked gradient or None for each argument."""
        if self.vjp is None:
            raise self.no_gradient()
        found = self.vjp(tuple(values), tuple(outputs), tuple(cotangents))
        found = found if isinstance(found, tuple | list) else (found,)
        if len(found) != len(self.array_positions):
            raise SignatureError(
                f"{self.label}: the vjp is expected to return {len(self.array_positions)} "
                f"gradients, one per array argument, but returned {len(found)}"
            )
        gradients: list[Any] = [None] * len(values)
        for index, gradient in zip(self.array_positions, found, strict=True):
            if gradient is None or values[index] is None:
                continue
            name = f"the gradient of {self.signature.inputs[index].name}"
            self._check_framework(adapter, name, gradient)
            expected, actual = (adapter.describe(a).shape for a in (values[index], gradient))
            if None not in (*expected, *actual) and expected != actual:
                raise ShapeError(
                    f"{self.label}: shape of {name} is expected to be {expected}, but got {actual}"
                )
            gradients[index] = gradient
        return gradients

    def no_gradient(self) -> Error:
        reason = "it has mut arguments" if self.mut_positions else self.gradient_advice
        return Error(f"{self.label}: the kernel has no vjp; {reason}", code=Code.UNIMPLEMENTED)

    def _misfit(self, problem: str) -> None:
        raise SignatureError(f"{self.label}: {problem}; it is declared as {self.signature}")

    def _describe(self, adapter: Adapter, parameter: Array | Scalar, array: Any) -> ArraySpec:
        try:
            return adapter.describe(array)
        except (DTypeError, ShapeError, DeviceError) as error:
            raise type(error)(f"{self.label}: cannot take {parameter.name}: {error}") from None

    def _check_framework(self, adapter: Adapter, name: str, array: Any) -> None:
        found = adapter_for(array, f"{self.label}: {name}")
        if found.name != adapter.name:
            raise DeviceError(
                f"{self.label}: {name} is expected to be a {adapter.name} array like the first, "
                f"but got a {found.name} array; ferrule.to converts between frameworks"
            )

    def _arrange_out(self, adapter: Adapter, out: Any) -> tuple[Any, ...] | None:
        if out is None:
            return None
        arrays = tuple(out) if isinstance(out, (tuple, list)) else (out,)
        if len(arrays) != self.output_count:
            self._misfit(f"has {self.output_count} outputs, but out= holds {len(arrays)}")
        for array in arrays:
            self._check_framework(adapter, "out", array)
        return arrays

    def _scalar(self, parameter: Scalar, value: Any) -> Any:
        # torch.compile may pass symbols for numbers; only an int stays one.
        kind, symbol = parameter.kind, type(value).__name__
        if kind == "dtype":
            return dtype(value)
        if kind == "str" and isinstance(value, str) and not _NO_C_TEXT.search(value):
            return str(value)
        if isinstance(value, (bool, np.bool_)) or symbol == "SymBool":
            if kind == "bool":
                return bool(value)
        elif kind == "int" and symbol == "SymInt":
            return value
        elif kind == "int" and (type(value) is int or isinstance(value, numbers.Integral)):
            if not -(2**63) <= (value := int(value)) < 2**63:
                raise ShapeError(f"{self.label}: {parameter.name} overflows 64 bits")
            return value
        elif kind == "float" and (isinstance(value, _REAL) or symbol in ("SymInt", "SymFloat")):
            try:
                return float(value)
            except OverflowError:
                raise DTypeError(f"{self.label}: {parameter.name} overflows a float") from None
        hint = "; scalars are static, so declare an array" if adapter_of_class(type(value)) else ""
        if symbol == "FakeTensor":
            hint += ", or pass a Python number: torch.compile makes tensors of NumPy's"
        raise DTypeError(
            f"{self.label}: {parameter.name} is expected to be {kind}"
            f"{' without NUL or surrogates' * isinstance(value, str) * (kind == 'str')}, "
            f"but got {type(value).__name__}{hint}"
        )


def bare(results: Sequence[Any]) -> Any:
    """One result comes bare, several as a tuple, and none as None."""
    if len(results) == 1:
        return results[0]
    return tuple(results) if len(results) else None
