"""All that Ferrule asks of Triton's compiler, which keeps its cubins on disk. It needs no GPU."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ferrule.core.dtypes import DType, byte_carried
from ferrule.core.errors import Code, DTypeError, Error, SignatureError
from ferrule.core.extras import require

_TYPES = {
    "bool": "u1",
    "float16": "fp16",
    "bfloat16": "bf16",
    "float32": "fp32",
    "float64": "fp64",
    **{f"int{bits}": f"i{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"u{bits}" for bits in (8, 16, 32, 64)},
    "float8_e4m3fn": "fp8e4nv",
    "float8_e5m2": "fp8e5",
}
# A fused multiply-add rounds once where the source rounds twice, and Triton's default varies.
_OPTIONS = {"enable_fp_fusion": False}
# What Triton's own launcher would have to supply or set for such a kernel.
_UNSUPPORTED = {
    "global_scratch_size": "global scratch memory, as tensor descriptors do",
    "profile_scratch_size": "a profiler's buffer",
    "launch_cooperative_grid": "a cooperative launch",
    "launch_pdl": "a programmatic dependent launch",
}
#: Triton appends pointers to those two scratch buffers to every kernel's parameters.
HIDDEN_PARAMETERS = 2


def type_name(element: DType) -> str:
    """Triton's name for a type. Those that it lacks and that travel as bytes are uint8."""
    if byte_carried(element):
        return "u8"
    if element.name not in _TYPES:
        raise DTypeError(
            f"Triton has no {element}; annotate the parameter with a pointer type of that width"
        )
    return _TYPES[element.name]


def language_type(element: DType) -> Any:
    return require("triton.language", extra="triton").str_to_ty(type_name(element), None)


@dataclass
class Specialization:
    """One compilation of a function. `types` has every parameter, in order."""

    function: Any
    options: Mapping[str, Any]
    capability: int
    types: dict[str, str] = field(default_factory=dict)
    constants: dict[str, Any] = field(default_factory=dict)
    #: The integers and addresses that are multiples of 16.
    aligned: set[str] = field(default_factory=set)


@dataclass(frozen=True)
class Binary:
    name: str
    cubin: bytes
    threads: int
    shared_bytes: int
    ptx: str = ""


def compile_kernel(wanted: Specialization) -> Binary:
    triton = require("triton", extra="triton")
    name = wanted.function.__name__
    hints = {
        (position,): [["tt.divisibility", 16]]
        for position, parameter in enumerate(wanted.types)
        if parameter in wanted.aligned
    }
    source = triton.compiler.ASTSource(wanted.function, wanted.types, wanted.constants, hints)
    target = triton.backends.compiler.GPUTarget("cuda", wanted.capability, 32)
    try:
        compiled = triton.compile(source, target=target, options={**_OPTIONS, **wanted.options})
    except Exception as error:
        causes: list[BaseException] = [error]
        while causes[-1].__cause__:
            causes.append(causes[-1].__cause__)
        details = "\n".join(map(str, causes))
        raise Error(f"Triton cannot compile {name} for sm_{target.arch}: {details}") from error

    metadata = compiled.metadata
    if unknown := wanted.options.keys() - metadata._fields:
        raise SignatureError(f"{name}: Triton has no option {', '.join(sorted(unknown))}")
    needs = [what for key, what in _UNSUPPORTED.items() if getattr(metadata, key, None)]
    if metadata.num_ctas != 1:
        needs.append("clusters of blocks")
    if needs:
        raise Error(f"{name} needs {needs[0]}, which Ferrule lacks", code=Code.UNIMPLEMENTED)
    # Absent when Triton is told to keep binaries only.
    ptx = compiled.asm.get("ptx", "")
    expected = len(wanted.types) - len(wanted.constants) + HIDDEN_PARAMETERS
    if (entry := re.search(r"\.entry[^)]*", ptx)) and entry[0].count(".param") != expected:
        raise Error(
            f"Triton {triton.__version__} gave {name} parameters that Ferrule does not know",
            code=Code.INCOMPATIBLE,
        )
    threads = metadata.num_warps * metadata.warp_size
    return Binary(metadata.name, compiled.asm["cubin"], threads, metadata.shared, ptx)
