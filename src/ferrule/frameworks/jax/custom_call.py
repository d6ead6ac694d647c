"""The XLA custom call that enters the native handler (native/call/xla.h)."""

from __future__ import annotations

import contextlib
import io
import struct
from collections.abc import Callable, Mapping, Sequence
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
from ferrule.kernels.dispatch import unwrap_single
from ferrule.kernels.kernel import Kernel
from ferrule.signature.binding import Binding
from ferrule.signature.nesting import SINGLE, Nesting, arrays_in
from ferrule.signature.syntax import Array, Scalar

TARGET: Final = "ferrule_call"
#: The scalars that travel as text, and how to read them again.
_TEXTS: Final[dict[str, Callable[[str], Any]]] = {
    "str": str,
    "dtype": lambda name: DType[name],
    "tuple": lambda text: tuple(map(int, text.split(",")[:-1])),
}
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
            if parameter.optional and isinstance(parameter, Scalar):
                text += b"0" if value is None else b"1"
            if value is None:
                number = 0
            elif isinstance(parameter, Array):
                number = 1 + len(value) if parameter.is_list else 1
            elif parameter.kind == "float":
                (number,) = struct.unpack("q", struct.pack("d", value))
            elif parameter.kind in _TEXTS:
                is_tuple = parameter.kind == "tuple"
                encoded = ("".join(f"{n:d}," for n in value) if is_tuple else str(value)).encode()
                number, text = len(encoded), text + encoded
            else:
                number = int(value)
            numbers.append(number)
        return cls(kernel, tuple(numbers), text)

    @property
    def inputs(self) -> Nesting:
        lengths = [
            None if isinstance(p, Scalar) or not number else number - 1 if p.is_list else SINGLE
            for p, number in zip(self.kernel.signature.inputs, self.numbers, strict=True)
        ]
        return Nesting(tuple(lengths))

    @property
    def positions(self) -> list[int]:
        """Where each operand stands among the arguments."""
        return self.inputs.positions

    @property
    def written(self) -> list[int]:
        """Which operands are `mut`."""
        mutated = self.kernel.signature.mut_positions
        return [i for i, position in enumerate(self.positions) if position in mutated]

    def values(self, operands: Sequence[Any]) -> list[Any]:
        """One value per argument."""
        scalars, text = list[Any](), io.BytesIO(self.text)
        for p, number in zip(self.kernel.signature.inputs, self.numbers, strict=True):
            if isinstance(p, Array) or (p.optional and text.read(1) == b"0"):
                scalars.append(None)
            elif p.kind == "float":
                scalars += struct.unpack("d", struct.pack("q", number))
            elif p.kind in _TEXTS:
                scalars.append(_TEXTS[p.kind](text.read(number).decode()))
            else:
                scalars.append(bool(number) if p.kind == "bool" else number)
        return self.inputs.nest(operands, scalars)

    def nest(self, operands: Sequence[Any], results: Sequence[Any]) -> Any:
        """What the caller gets for the flat `results`."""
        signature = self.kernel.signature
        if signature.is_flat:
            return unwrap_single(results)
        values = self.values(operands)
        like = [
            *(values[i] for i in signature.mut_positions),
            *self.bind(operands).returned(signature),
        ]
        return unwrap_single(Nesting.of(signature.results, like).nest(results))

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
    written = call.written
    results = [jax.ShapeDtypeStruct(operands[i].shape, operands[i].dtype) for i in written]
    kept = [True] * len(written)
    for output, specs in zip(kernel.signature.outputs, binding.outputs, strict=True):
        try:
            results += map(struct_of, arrays_in([specs]))
            kept += [not output.scratch] * (len(results) - len(kept))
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
        has_side_effect=not any(kept),
    )(*inputs, kernel=kernel._operator_name, text=call.text, values=values)
    if arrays:
        arrays = _PREPARED.bind(*arrays, kernel=kernel, types=tuple(binding.types.items()))
    axes = varying_axes(operands)
    return tuple(vary(array, axes) for array, keep in zip(arrays, kept, strict=True) if keep)
