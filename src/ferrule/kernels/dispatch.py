"""The steps of a call that are the same in every framework."""

from __future__ import annotations

import numbers
import re
from collections.abc import Callable, Sequence
from typing import Any, Final, NamedTuple, NoReturn

import numpy as np

from ferrule.core.dtypes import dtype
from ferrule.core.errors import Code, DeviceError, DTypeError, Error, ShapeError, SignatureError
from ferrule.core.tracing import number_kind
from ferrule.kernels.adapter import Tensor, adapter_for, adapter_of_class
from ferrule.kernels.kernel import Kernel
from ferrule.signature.binding import ArraySpec, Binding, bind
from ferrule.signature.syntax import Array, Scalar, Signature

_NO_C_TEXT: Final = re.compile(r"[\0\ud800-\udfff]")


class Dispatcher(NamedTuple):
    """Takes one framework's calls from their arguments to native code."""

    framework: str
    describe: Callable[[Tensor], ArraySpec]
    #: How native code reads and makes the framework's arrays; None if it never does so directly.
    bridge: object = None

    def arrange(
        self, kernel: Kernel, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[list[Any], tuple[Tensor, ...] | None]:
        """One value per argument, with defaults and plain scalars; and the arrays of `out=`."""
        signature = kernel.signature
        inputs = signature.inputs
        if len(args) > len(inputs):
            _refuse(signature, f"takes {len(inputs)} arguments, but got {len(args)}")
        names = [parameter.name for parameter in inputs]
        for key in kwargs:
            if key in names[: len(args)]:
                _refuse(signature, f"got {key} twice")
            if key != "out" and key not in names:
                _refuse(signature, f"has no argument {key}")

        values = []
        for index, parameter in enumerate(inputs):
            given = index < len(args) or parameter.name in kwargs
            value = args[index] if index < len(args) else kwargs.get(parameter.name)
            if isinstance(parameter, Scalar) and given:
                value = _scalar(signature, parameter, value)
            elif isinstance(parameter, Scalar) and parameter.default is not None:
                value = parameter.default
            elif isinstance(parameter, Array) and (given or parameter.optional):
                if value is not None or not parameter.optional:
                    self._check_framework(signature, parameter.name, value)
            else:
                _refuse(signature, f"missing argument {parameter.name!r}")
            values.append(value)
        return values, self._arrange_out(signature, kwargs.get("out"))

    def bind(
        self, kernel: Kernel, values: Sequence[Any], out: Sequence[Tensor] | None = None
    ) -> Binding:
        """Checks arranged values, and derives the outputs."""
        signature, specs = kernel.signature, list(values)
        for index in signature.array_positions:
            if values[index] is not None:
                specs[index] = self._describe(signature, signature.inputs[index], values[index])
        if out is None:
            return bind(signature, specs)
        pairs = zip(signature.returned, out, strict=True)
        return bind(signature, specs, [self._describe(signature, *pair) for pair in pairs])

    def run(
        self, kernel: Kernel, values: Sequence[Any], out: Sequence[Tensor] | None = None
    ) -> Any:
        """The native call on arranged values. If it refuses them, `bind` explains why."""
        kwargs = None if out is None else {"out": tuple(out)}
        result = kernel._plan.call(self.bridge, tuple(values), kwargs)
        if result is NotImplemented:
            self.bind(kernel, values, out)
            message = f"{kernel.signature.short_name}: cannot read these {self.framework} arrays"
            raise Error(message, code=Code.UNIMPLEMENTED)
        return result

    def gradients(
        self,
        kernel: Kernel,
        values: Sequence[Any],
        outputs: Sequence[Tensor],
        cotangents: Sequence[Tensor],
    ) -> list[Tensor]:
        """Runs the vjp, and returns a checked gradient or None for each argument."""
        if kernel._vjp is None:
            raise kernel._no_gradient()
        signature = kernel.signature
        label, positions = signature.short_name, signature.array_positions
        found = kernel._vjp(tuple(values), tuple(outputs), tuple(cotangents))
        found = found if isinstance(found, tuple | list) else (found,)
        if len(found) != len(positions):
            raise SignatureError(
                f"{label}: the vjp is expected to return {len(positions)} gradients, one per array "
                f"argument, but returned {len(found)}"
            )
        gradients: list[Tensor | None] = [None] * len(values)
        for index, gradient in zip(positions, found, strict=True):
            if gradient is None or values[index] is None:
                continue
            name = f"the gradient of {signature.inputs[index].name}"
            self._check_framework(signature, name, gradient)
            expected, actual = (self.describe(a).shape for a in (values[index], gradient))
            if None not in (*expected, *actual) and expected != actual:
                raise ShapeError(
                    f"{label}: shape of {name} is expected to be {expected}, but got {actual}"
                )
            gradients[index] = gradient
        return gradients

    def _describe(
        self, signature: Signature, parameter: Array | Scalar, array: Tensor
    ) -> ArraySpec:
        try:
            return self.describe(array)
        except (DTypeError, ShapeError, DeviceError) as error:
            message = f"{signature.short_name}: cannot take {parameter.name}: {error}"
            raise type(error)(message) from None

    def _check_framework(self, signature: Signature, name: str, array: Tensor) -> None:
        found = adapter_for(array, f"{signature.short_name}: {name}")
        if found.name != self.framework:
            raise DeviceError(
                f"{signature.short_name}: {name} is expected to be a {self.framework} array like "
                f"the first, but got a {found.name} array; ferrule.to converts between frameworks"
            )

    def _arrange_out(self, signature: Signature, out: Any) -> tuple[Tensor, ...] | None:
        if out is None:
            return None
        arrays = tuple(out) if isinstance(out, (tuple, list)) else (out,)
        if len(arrays) != len(signature.returned):
            count = len(signature.returned)
            _refuse(signature, f"has {count} outputs, but out= holds {len(arrays)}")
        for array in arrays:
            self._check_framework(signature, "out", array)
        return arrays


def unwrap_single(results: Sequence[Tensor]) -> Any:
    """What a call returns: one result by itself, several as a tuple, and none as None."""
    if len(results) == 1:
        return results[0]
    return tuple(results) if len(results) else None


def as_tuple(returned: Any) -> tuple[Tensor, ...]:
    """Undoes `unwrap_single`."""
    if isinstance(returned, (tuple, list)):
        return tuple(returned)
    return () if returned is None else (returned,)


def _refuse(signature: Signature, problem: str) -> NoReturn:
    raise SignatureError(f"{signature.short_name}: {problem}; it is declared as {signature}")


def _scalar(signature: Signature, parameter: Scalar, value: Any) -> Any:
    """The plain value of a scalar. torch.compile may pass symbols, and only an int stays one."""
    kind, given = parameter.kind, number_kind(value)
    what = f"{signature.short_name}: {parameter.name}"
    if kind == "dtype":
        return dtype(value)
    if kind == "str" and isinstance(value, str):
        if _NO_C_TEXT.search(value):
            raise DTypeError(f"{what} is expected to be str without NUL or surrogates")
        return str(value)
    if given is bool or isinstance(value, np.bool_):
        if kind == "bool":
            return bool(value)
    elif kind == "int" and isinstance(value, numbers.Integral):
        if not -(2**63) <= int(value) < 2**63:
            raise ShapeError(f"{what} overflows 64 bits")
        return int(value)
    elif kind == "int" and given is int:
        return value
    elif kind == "float" and (given is not None or isinstance(value, (np.integer, np.floating))):
        try:
            return float(value)
        except OverflowError:
            raise DTypeError(f"{what} overflows a float") from None
    hint = "; scalars are static, so declare an array" if adapter_of_class(type(value)) else ""
    if type(value).__name__ == "FakeTensor":
        hint += ", or pass a Python number: torch.compile makes tensors of NumPy's"
    raise DTypeError(f"{what} is expected to be {kind}, but got {type(value).__name__}{hint}")
