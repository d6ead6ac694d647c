"""TileLang programs as kernels."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any, Final

from ferrule.core import native
from ferrule.core.devices import Device
from ferrule.core.dtypes import DType
from ferrule.core.errors import DeviceError, DTypeError, Error, SignatureError
from ferrule.core.extras import require
from ferrule.kernels.kernel import Kernel
from ferrule.kernels.registry import kernel
from ferrule.signature.syntax import Array, Scalar, Signature
from ferrule.sources.tilelang import build
from ferrule.sources.tilelang.signature import Parameter, declaration, read_parameters

#: TileLang's CUDA code loads vectors of this many bytes.
_CUDA_ALIGNMENT: Final = 16


class TileLangProgram:
    """A program as a lazy implementation, compiled once for each kind of device."""

    def __init__(
        self, program: Any, parameters: Sequence[Parameter], pass_configs: Mapping[str, Any]
    ) -> None:
        self._program = program
        self._parameters = parameters
        self._pass_configs = pass_configs
        self._functions: dict[int | None, Any] = {}

    def specialize(self, signature: Signature, types: Mapping[str, DType], device: Device) -> Any:
        alignment = _CUDA_ALIGNMENT if device.type == "cuda" else 1
        declared = (*signature.inputs, *signature.outputs)
        fields: list[Any] = []
        for own, index in zip(self._parameters, self._positions(signature), strict=True):
            kept_axes = _kept_axes(signature, own, declared[index], types)
            fields += [own.name, index, kept_axes, *_limits(own), alignment, own.written]
        return _adapt()(self._function(device), *fields)

    def _function(self, device: Device) -> Any:
        from ferrule.cuda.launching import capability

        if device.type not in ("cpu", "cuda"):
            raise DeviceError(f"a TileLang kernel runs on cpu and cuda, but not on {device}")
        target = capability(device.index) if device.type == "cuda" else None
        if target not in self._functions:
            self._functions[target] = self._compile(target)
        return self._functions[target]

    def _compile(self, capability: int | None) -> Any:
        try:
            if capability is None:
                return build.cpu_function(self._program, self._pass_configs)
            return build.cuda_function(self._program, self._pass_configs, capability)
        except Error:
            raise
        except Exception as error:
            target = "the CPU" if capability is None else f"sm_{capability}"
            raise Error(f"TileLang cannot compile {self!r} for {target}: {error}") from error

    def _positions(self, signature: Signature) -> list[int]:
        """Where each parameter is in the signature: by name, or else inputs and then outputs."""
        names = [p.name for p in (*signature.inputs, *signature.outputs)]
        own = [p.name for p in self._parameters]
        if len(own) != len(names):
            raise SignatureError(f"{self!r} takes {', '.join(own)}, which does not fit {signature}")
        if set(own) != set(names):
            names = [p.name for p in sorted(self._parameters, key=lambda p: p.output)]
        return [names.index(name) for name in own]

    def __repr__(self) -> str:
        return f"the TileLang program {self._program.attrs['global_symbol']}"


@functools.cache
def _adapt() -> Any:
    library = native.package_library("libferrule_sources.so")
    return require("tvm_ffi", extra="tilelang").load_module(library)["adapt"]


def _limits(own: Parameter) -> tuple[int, int]:
    bits = own.dtype.bits if own.dims is None else own.index_bits
    if own.dims is None and own.dtype.name.startswith("uint"):
        return 0, 2 ** min(bits, 63) - 1
    return -(2 ** (bits - 1)), 2 ** (bits - 1) - 1


def _kept_axes(
    signature: Signature, own: Parameter, declared: Array | Scalar, types: Mapping[str, DType]
) -> int:
    """Checks that a parameter fits its declaration. Leading axes may fold into one."""
    subject = f"{signature.short_name}: the TileLang program"
    misfit = SignatureError(f"{subject} takes `{own}`, which does not fit `{declared}`")
    if (own.dims is None) != isinstance(declared, Scalar) or not declared.is_plain:
        raise misfit
    if own.dims is None or isinstance(declared, Scalar):
        return -1
    element = types[declared.dtype] if isinstance(declared.dtype, str) else declared.dtype
    if element is not own.dtype:
        raise DTypeError(
            f"{signature.short_name}: dtype of {declared.name} is expected to be {own.dtype}, "
            f"but got {element}"
        )
    if own.written and not declared.mut and declared in signature.inputs:
        raise SignatureError(f"{subject} writes to {declared.name}, which is not declared mut")
    folds = declared.group is not None
    if len(own.dims) != len(declared.dims) + folds:
        raise misfit
    if (declared.strided and (folds or not own.strided)) or declared.group_at:
        raise misfit
    return len(declared.dims) if folds else -1


def tilelang(
    prim_func: Any,
    *,
    name: str | None = None,
    out_idx: int | Sequence[int] | None = None,
    pass_configs: Mapping[str, Any] | None = None,
) -> Kernel:
    """A kernel for the CPU and CUDA, whose signature comes from the program's parameters.

    A buffer that is only written is an output, which the program must fill, and one that is also
    read is `mut`; `out_idx` lists the outputs instead. `name` is the kernel's, as in "demo::add",
    and `pass_configs` go to TileLang. The result can also be given to `Kernel.implement`, where a
    `...` of that signature folds into the program's first axis.

    For the CPU, TileLang's C output is compiled and cached as by `ferrule.cpp`. That target has no
    fragments, so use `T.alloc_local`. On CUDA, arrays must be aligned to 16 bytes. A size or an
    integer that the program's 32-bit variables cannot hold raises OUT_OF_RANGE. Lists and optional
    arguments are refused.
    """
    tvm = require("tilelang", extra="tilelang").tvm
    if not isinstance(prim_func, tvm.tirx.PrimFunc):
        raise SignatureError(
            f"ferrule.tilelang takes a T.prim_func, but got {type(prim_func).__name__}; "
            "a tilelang.jit function gives its own with .get_tir(...)"
        )
    parameters = read_parameters(tvm, prim_func, out_idx)
    # Ferrule allocates the outputs, so TileLang must not compile the program to do that itself.
    program = prim_func.without_attr("tilelang_out_idx")
    implementation = TileLangProgram(program, parameters, dict(pass_configs or {}))
    declared = kernel(declaration(program, parameters, name))
    for backend in ("cpu", "cuda"):
        declared.implement(implementation, backend=backend)
    # Makes the kernel an implementation too, which other kernels enter with no Python between.
    vars(declared)["specialize"] = implementation.specialize
    return declared
