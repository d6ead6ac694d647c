"""The quantization kernels on the CPU: describes each variant to the native library."""

from __future__ import annotations

import ctypes
import functools
import os
from collections.abc import Mapping
from ctypes import c_bool, c_float, c_int, c_int64, c_uint32
from typing import TYPE_CHECKING, Any, Final

from ferrule.core import native
from ferrule.core.dtypes import DType, dtype
from ferrule.core.errors import Code, Error
from ferrule.quant import variants
from ferrule.quant.scheme import E4M3, WHOLE, WIDE, Scheme, Side

if TYPE_CHECKING:
    from ferrule.core.signature import Signature

# These names and the structures below follow native/cpu/spec.h, in its order.
_OPERATIONS: Final = (
    *("Amax", "TensorScale", "Quantize", "Dequantize", "Relayout", "DelayedUpdate", "Measure"),
    *("NarrowingLimit", "WideningLimit"),
)
_ISAS: Final = ("avx512", "avx2", "neon", "portable")
_KINDS: Final = ("cast", "current", "delayed", "mx", "blockwise", "nvfp4")
_RULES: Final = ("", "up", "floor", "threshold", "amax", "search")
_TENSOR_SCALES: Final = ("", "amax", "factor", "divisor")
_BLOCKS: Final = ((1, 16), (16, 16), (1, 32), (1, 128), (128, 128), (1, WHOLE))


def _structure(**fields: Any) -> Any:
    return type("Structure", (ctypes.Structure,), {"_fields_": list(fields.items())})


_Element = _structure(exponent_bits=c_int, mantissa_bits=c_int, bias=c_int, emax=c_int, max=c_float)
_Scaling = _structure(
    kind=c_int,
    rule=c_int,
    element=_Element,
    threshold=c_float,
    pow2=c_bool,
    epsilon_bits=c_uint32,
    limit=c_float,
    scale_dtype=c_int,
    scale_element=_Element,
    tensor_scale=c_int,
    known_at_the_call=c_float * 3,
)
_Extent = c_int64 * 2
_Side = _structure(
    block=_Extent,
    cell=_Extent,
    padding=_Extent,
    transposed=c_bool,
    scale_transposed=c_bool,
    swizzled=c_bool,
)
_Spec = _structure(
    operation=c_int,
    isa=c_int,
    wide=c_int,
    other_wide=c_int,
    scaling=_Scaling,
    update=_structure(margin=c_int, whole_history=c_bool, hold_on_zero=c_bool),
    stochastic=c_bool,
    side_count=c_int,
    sides=_Side * 2,
)


def available_isas() -> tuple[str, ...]:
    """The instruction sets that this processor runs, the fastest first."""
    return tuple(name for i, name in enumerate(_ISAS) if _library().ferrule_cpu_is_available(i))


@functools.cache
def isa() -> str:
    """The instruction set in use: FERRULE_ISA, or else the fastest."""
    choices, given = available_isas(), os.environ.get("FERRULE_ISA", "")
    if given and given.lower() not in choices:
        raise Error(f"FERRULE_ISA is {given!r}, but this processor runs {', '.join(choices)}")
    return given.lower() or choices[0]


def num_threads() -> int:
    """The threads that a large call gets: FERRULE_NUM_THREADS, or else the usable processors."""
    count: int = _library().ferrule_cpu_threads()
    if count == 0:
        given = os.environ.get("FERRULE_NUM_THREADS")
        raise Error(f"FERRULE_NUM_THREADS is {given!r}, but must be a whole number from 1 to 1024")
    return count


def implementation(
    variant: variants.Variant, signature: Signature, types: Mapping[str, DType], device: Any
) -> native.NativeFunction:
    """The native function of a variant, for the types that its signature's variables have."""
    return function_of(spec_of(variant, types, isa()), signature.name)


def function_of(spec: Any, name: str) -> native.NativeFunction:
    num_threads()  # Refuses a bad setting.
    handle = _library().ferrule_cpu_function(ctypes.byref(spec), ctypes.sizeof(spec))
    if not handle:
        raise Error(f"libferrule_cpu.so cannot run {name}", code=Code.FAILED_PRECONDITION)
    try:
        return native.function_from_handle(handle, f"{name} on {_ISAS[spec.isa]}")
    finally:
        _library().ferrule_cpu_release(ctypes.c_void_p(handle))


def spec_of(variant: Any, types: Mapping[str, DType], isa: str) -> Any:
    """The `Spec` of a variant, or of one of the benchmark's limits."""
    spec = _Spec(_OPERATIONS.index(type(variant).__name__), _ISAS.index(isa))
    wide = types["T"] if "T" in types else dtype(getattr(variant, "output", "float32"))
    spec.wide, spec.other_wide = (WIDE.index(d.name) for d in (wide, types.get("U", wide)))
    if hasattr(variant, "scheme"):
        spec.scaling = _scaling(variant.scheme, wide)
    sides: tuple[Side, ...] = ()
    if isinstance(variant, variants.Quantize):
        sides, spec.stochastic = variant.sides, variant.stochastic
    elif isinstance(variant, variants.Dequantize):
        sides = (variant.side,)
        spec.scaling.tensor_scale = _TENSOR_SCALES.index(variant.tensor_scale)
    elif isinstance(variant, variants.Relayout):
        sides = (variant.source, variant.target)
    elif isinstance(variant, variants.DelayedUpdate):
        spec.scaling.element = _element(variant.element)
        # Past these bounds MAX * 2^-margin is 0 or Inf already.
        margin = max(-1000, min(variant.margin, 1000))
        spec.update = (margin, variant.algo == "max", variant.hold_on_zero)
    spec.side_count = len(sides)
    for i, s in enumerate(sides):
        spec.sides[i] = (s.block, s.cell, s.padding, s.transposed, s.scale_transposed, s.swizzled)
    return spec


@functools.cache
def _library() -> ctypes.CDLL:
    library = native.load_library(native.package_library("libferrule_cpu.so"))
    library.ferrule_cpu_function.restype = ctypes.c_void_p
    return library


def _element(name: str) -> Any:
    d = dtype(name)
    return _Element(d.exponent_bits, d.mantissa_bits, d.bias, d.emax, d.max)


def _scaling(scheme: Scheme, wide: DType) -> Any:
    if scheme.has_blocks and scheme.block not in _BLOCKS:
        raise Error(f"no CPU kernel has blocks of {scheme.block}", code=Code.UNIMPLEMENTED)
    # A significand halfway between MAX's and 2 rounds up. E4M3 lacks the last value below 2.
    precision = dtype(scheme.element).mantissa_bits - (scheme.element == E4M3) * 2
    return _Scaling(
        kind=_KINDS.index(scheme.kind),
        rule=_RULES.index(scheme.rule),
        element=_element(scheme.element),
        threshold=2 - 1 / (2 << precision),
        pow2=scheme.pow2,
        epsilon_bits=_float32_bits(scheme.epsilon),
        limit=(wide if scheme.kind == "blockwise" else dtype("float32")).max,
        scale_dtype=WIDE.index(scheme.scale_dtype),
        scale_element=_element(E4M3),
        tensor_scale=_TENSOR_SCALES.index("amax"),
    )


def _float32_bits(magnitude: float) -> int:
    if magnitude < 2.0**-126:  # A conversion would flush it, if the calling thread is set to.
        return int(magnitude * 2.0**149)
    return c_uint32.from_buffer(c_float(magnitude)).value
