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

_NUL_OR_SURROGATE: Final = re.compile(r"[\0\ud800-\udfff]")


class Dispatcher(NamedTuple):
    """Takes one framework's calls from their arguments to native code."""

    framework: str
    describe: Callable[[Tensor], ArraySpec]
    #: How native code reads and makes the framework's arrays; None if it never does so directly.
    bridge: object = None
    #: Turns what the framework takes for an array, such as a NumPy constant, into one.
    convert: Callable[[Any], Any] | None = None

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
            if not given and isinstance(parameter, Scalar):
                value = parameter.default
            if value is None and not (given or parameter.optional):
                _refuse(signature, f"missing argument {parameter.name!r}")
            elif value is None and parameter.optional:
                pass
            elif isinstance(parameter, Array):
                value = self._arrange_arrays(signature, parameter.name, parameter, value)
            elif given:
                value = plain_scalar(signature, parameter, value)
            values.append(value)
        return values, self._arrange_out(signature, kwargs.get("out"))

    def bind(
        self, kernel: Kernel, values: Sequence[Any], out: Sequence[Tensor] | None = None
    ) -> Binding:
        """Checks arranged values, and derives the outputs."""
        signature, specs = kernel.signature, list(values)
        for index in signature.array_positions:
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

    def accept(self, signature: Signature, name: str, array: Any) -> Tensor:
        """`array` as one of this framework, or an error that calls it `name`."""
        array = self.convert(array) if self.convert else array
        found = adapter_for(array, f"{signature.short_name}: {name}")
        if found.name != self.framework:
            raise DeviceError(
                f"{signature.short_name}: {name} is expected to be a {self.framework} array like "
                f"the first, but got a {found.name} array; ferrule.to converts between frameworks"
            )
        return array

    def _describe(self, signature: Signature, parameter: Array | Scalar, value: Any) -> Any:
        try:
            if isinstance(value, list):
                return [*map(self.describe, value)]
            return None if value is None else self.describe(value)
        except (DTypeError, ShapeError, DeviceError) as error:
            message = f"{signature.short_name}: cannot take {parameter.name}: {error}"
            raise type(error)(message) from None

    def _arrange_arrays(self, signature: Signature, name: str, parameter: Array, value: Any) -> Any:
        if not parameter.is_list:
            return self.accept(signature, name, value)
        if not isinstance(value, (tuple, list)):
            _refuse(signature, f"{name} is expected to be a list, but got {type(value).__name__}")
        return [self.accept(signature, f"{name}[{i}]", item) for i, item in enumerate(value)]

    def _arrange_out(self, signature: Signature, out: Any) -> tuple[Tensor, ...] | None:
        if out is None:
            return None
        returned = signature.returned
        is_one_list = len(returned) == 1 and returned[0].is_list and isinstance(out, list)
        arrays = tuple(out) if isinstance(out, (tuple, list)) and not is_one_list else (out,)
        if len(arrays) != len(returned):
            _refuse(signature, f"has {len(returned)} outputs, but out= holds {len(arrays)}")
        return tuple(
            None
            if array is None and p.optional
            else self._arrange_arrays(signature, "out", p, array)
            for p, array in zip(returned, arrays, strict=True)
        )


def unwrap_single(results: Sequence[Tensor]) -> Any:
    """What a call returns: one result by itself, several as a tuple, and none as None."""
    if len(results) == 1:
        return results[0]
    return tuple(results) if len(results) else None


def unpack(returned: Any, count: int) -> tuple[Any, ...]:
    """Undoes `unwrap_single` for `count` results."""
    return (returned,) if count == 1 else tuple(returned or ())


def _refuse(signature: Signature, problem: str) -> NoReturn:
    raise SignatureError(f"{signature.short_name}: {problem}; it is declared as {signature}")


def plain_scalar(signature: Signature, parameter: Scalar, value: Any) -> Any:
    """The plain value of a scalar. torch.compile may pass symbols, and only an int stays one."""
    kind, given = parameter.kind, number_kind(value)
    what = f"{signature.short_name}: {parameter.name}"
    if kind == "dtype":
        try:
            return dtype(value)
        except DTypeError as error:
            raise DTypeError(f"{what} is expected to be a dtype, but {error}") from None
    if kind == "tuple" and isinstance(value, (tuple, list)):
        if parameter.length not in (None, len(value)):
            raise ShapeError(
                f"{what} is expected to have {parameter.length} items, but got {value}"
            )
        items = (Scalar(f"{parameter.name}[{i}]", "int") for i in range(len(value)))
        return tuple(plain_scalar(signature, *pair) for pair in zip(items, value, strict=True))
    if kind == "str" and isinstance(value, str):
        if _NUL_OR_SURROGATE.search(value):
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
    kind = "a tuple of ints" if kind == "tuple" else kind
    raise DTypeError(f"{what} is expected to be {kind}, but got {type(value).__name__}{hint}")
