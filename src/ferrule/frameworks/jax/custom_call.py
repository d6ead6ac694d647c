"""The XLA custom call that enters the native handler (native/call/xla.h)."""

from __future__ import annotations

import contextlib
import struct
from collections.abc import Mapping, Sequence
from typing import Any, Final, NamedTuple

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import mlir

from ferrule.core import devices
from ferrule.core.dtypes import DType
from ferrule.core.errors import DeviceError, DTypeError, Error
from ferrule.core.native import extension
from ferrule.frameworks.jax.arrays import DISPATCH, struct_of
from ferrule.frameworks.jax.shard_map import vary, varying_axes
from ferrule.kernels.kernel import Kernel
from ferrule.signature.binding import Binding
from ferrule.signature.syntax import Array

TARGET: Final = "ferrule_call"
for _platform, _handler in extension.xla_handlers().items():
    jax.ffi.register_ffi_target(TARGET, _handler, platform=_platform)


class Call(NamedTuple):
    """All that is static about a call. Its operands are the arrays that are not None."""

    kernel: Kernel
    #: The handler's attributes. Floats are bits, so -0.0 and NaN compare as they should.
    numbers: tuple[int, ...]
    text: bytes

    @classmethod
    def of(cls, kernel: Kernel, values: Sequence[Any]) -> Call:
        numbers, text = [], b""
        for parameter, value in zip(kernel.signature.inputs, values, strict=True):
            if isinstance(parameter, Array):
                number = int(value is not None)
            elif parameter.kind == "float":
                (number,) = struct.unpack("q", struct.pack("d", value))
            elif parameter.kind in ("str", "dtype"):
                encoded = str(value).encode()
                number, text = len(encoded), text + encoded
            else:
                number = int(value)
            numbers.append(number)
        return cls(kernel, tuple(numbers), text)

    @property
    def positions(self) -> list[int]:
        """Where each operand stands among the arguments."""
        return [i for i in self.kernel.signature.array_positions if self.numbers[i]]

    def values(self, operands: Sequence[Any]) -> list[Any]:
        """One value per argument."""
        values, arrays, text = list[Any](), iter(operands), self.text
        for parameter, number in zip(self.kernel.signature.inputs, self.numbers, strict=True):
            if isinstance(parameter, Array):
                values.append(next(arrays) if number else None)
            elif parameter.kind == "float":
                values += struct.unpack("d", struct.pack("q", number))
            elif parameter.kind in ("str", "dtype"):
                word, text = text[:number].decode(), text[number:]
                values.append(word if parameter.kind == "str" else DType[word])
            else:
                values.append(bool(number) if parameter.kind == "bool" else number)
        return values

    def bind(self, operands: Sequence[Any]) -> Binding:
        return DISPATCH.bind(self.kernel, self.values(operands))


def _local_devices() -> list[devices.Device]:
    """The first device of each platform that a call may run on, the default one first."""
    placed = [jax.local_devices()[0]]
    with contextlib.suppress(RuntimeError):  # JAX_PLATFORMS may leave it out.
        placed.append(jax.local_devices(backend="cpu")[0])
    found = []
    for device in placed:
        with contextlib.suppress(DeviceError):
            found.append(devices.device(device))
    return list(dict.fromkeys(found))


def _prepare(kernel: Kernel, types: Mapping[str, DType], platform: str | None) -> None:
    """Compiles the implementation before XLA needs it, so that its errors keep their classes.

    A trace does not know its platform. If there are two, either may have the implementation, and
    compiling waits for the lowering.
    """
    candidates = [device for device in _local_devices() if platform in (None, device.type)]
    step = kernel._resolve if len(candidates) == 1 else kernel._choose
    errors = []
    for device in candidates:
        try:
            step(device, types)
        except Error as error:
            errors.append(error)
        else:
            return
    if errors:
        raise errors[0]


def _lower_prepared(
    context: mlir.LoweringRuleContext,
    *values: Any,
    kernel: Kernel,
    types: tuple[tuple[str, DType], ...],
) -> Sequence[Any]:
    platforms = context.platforms or context.module_context.platforms
    if len(platforms) == 1:
        _prepare(kernel, dict(types), platforms[0])
    return values


#: The identity, which adds nothing to the program. Only a lowering rule learns the platform.
_PREPARED: Final = Primitive("ferrule_prepared")
_PREPARED.multiple_results = True
_PREPARED.def_impl(lambda *arrays, **_: arrays)
_PREPARED.def_abstract_eval(lambda *arrays, **_: arrays)
mlir.register_lowering(_PREPARED, _lower_prepared)


def emit(call: Call, *operands: Any, numbers: Any = None) -> tuple[Any, ...]:
    """The `mut` arrays and the outputs, from operands that lie whole on one device.

    On the CPU, `numbers` may replace the call's own when it runs: an array with their bytes.
    """
    kernel = call.kernel
    binding = call.bind(operands)
    written = [call.positions.index(position) for position in kernel.signature.mut_positions]
    results = [jax.ShapeDtypeStruct(operands[i].shape, operands[i].dtype) for i in written]
    for output, spec in zip(kernel.signature.outputs, binding.outputs, strict=True):
        try:
            results.append(struct_of(spec))
        except DTypeError as error:
            raise DTypeError(
                f"{kernel.signature.short_name}: cannot return {output.name}: {error}"
            ) from None
    _prepare(kernel, binding.types, None)
    if numbers is None:
        inputs, values = operands, np.array(call.numbers, np.int64)
    else:
        inputs, values = (*operands, numbers), np.zeros(0, np.int64)
    arrays = jax.ffi.ffi_call(
        TARGET,
        results,
        input_output_aliases={operand: result for result, operand in enumerate(written)},
        has_side_effect=not written and not kernel.signature.returned,
    )(*inputs, kernel=kernel._operator_name, text=call.text, values=values)
    if arrays:
        arrays = _PREPARED.bind(*arrays, kernel=kernel, types=tuple(binding.types.items()))
    kept = [True] * len(written) + [not output.scratch for output in kernel.signature.outputs]
    axes = varying_axes(operands)
    return tuple(vary(array, axes) for array, keep in zip(arrays, kept, strict=True) if keep)
