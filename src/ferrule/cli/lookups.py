"""The commands that describe a library, the dtypes and this machine."""

from __future__ import annotations

import importlib.util
import platform
from argparse import Namespace
from typing import Any

import ferrule
from ferrule.cli.terminal import print_json, print_table, say
from ferrule.core import cpu, frameworks
from ferrule.core.dtypes import DTYPES, SYSTEMS, DType, spelling

_FRAMEWORKS = frameworks.having("adapter")
_COMPILERS = ("triton", "tilelang", "iree", "numba")
_DISTRIBUTIONS = {"paddle": ("paddlepaddle", "paddlepaddle-gpu"), "iree": ("iree-base-runtime",)}
# These use the dtype's own name.
_NAMED_ALIKE = ("numpy", "torch", "jax", "tvm")


def inspect(options: Namespace) -> int:
    """List the kernels in a library. This loads it, so it must be one that you trust."""
    exports = ferrule.load(options.library).exports
    if options.json:
        print_json({"library": str(options.library), "kernels": [e._asdict() for e in exports]})
    else:
        print_table(["Backend", "Signature"], ([e.backend, e.signature] for e in exports))
    return 0


def dtypes(options: Namespace) -> int:
    """Show each dtype's name or number in every system."""
    is_one = options.name is not None
    rows = [_translations(d) for d in ([ferrule.dtype(options.name)] if is_one else DTYPES)]
    if options.json:
        print_json(rows[0] if is_one else rows)
    elif is_one:
        print_table(["System", "Spelling"], ([k, _cell(k, v)] for k, v in rows[0].items()))
    else:
        print_table([*rows[0]], ([_cell(*item, brief=True) for item in r.items()] for r in rows))
    return 0


def info(options: Namespace) -> int:
    """Show the instruction set, the threads, and the frameworks and GPU libraries found."""
    facts: dict[str, Any] = {
        "ferrule": ferrule.__version__,
        "python": platform.python_version(),
        "machine": platform.machine(),
        "isa": cpu.isa(),
        "available_isas": [*cpu.available_isas()],
        "threads": cpu.num_threads(),
        "frameworks": {name: _installed(name) for name in _FRAMEWORKS},
        "compilers": {name: _installed(name) for name in _COMPILERS},
        "cuda": {name: _gpu_library(name) for name in ("driver", "runtime")},
        "nccl": _gpu_library("nccl"),
    }
    (print_json if options.json else _print_facts)(facts)
    return 0


def _print_facts(facts: dict[str, Any]) -> None:
    libraries = {f"CUDA {name}": found for name, found in facts["cuda"].items()}
    lines = {
        "Ferrule": f"{facts['ferrule']}, on Python {facts['python']} and {facts['machine']}",
        "Instruction set": f"{facts['isa']} (of {', '.join(facts['available_isas'])})",
        "Threads": facts["threads"],
        **facts["frameworks"],
        **facts["compilers"],
        **{
            title: found and f"{found['version']} at {found['path']}"
            for title, found in {**libraries, "NCCL": facts["nccl"]}.items()
        },
    }
    for title, value in lines.items():
        say(f"{title:<17}{value or 'not found'}")


def _translations(element: DType) -> dict[str, Any]:
    return {"name": element.name, "bits": element.bits} | {s: spelling(element, s) for s in SYSTEMS}


def _cell(system: str, value: Any, *, brief: bool = False) -> str:
    if value is None:
        return "-"
    if brief and system in _NAMED_ALIKE:
        # "yes" is the dtype's own name, and "x2" PyTorch's packed pair.
        return "x2" if value.endswith("_x2") else "yes"
    if system == "iree":
        return f"{value:#010x}"
    return ",".join(map(str, value)) if system == "dlpack" else str(value)


def _installed(module: str) -> str | None:
    """The version of a package, found without importing it."""
    from importlib import metadata

    for name in _DISTRIBUTIONS.get(module, (module,)):
        for distribution in metadata.distributions(name=name):
            return distribution.version
    return "unknown version" if importlib.util.find_spec(module) else None


def _gpu_library(name: str) -> dict[str, Any] | None:
    from ferrule import cuda

    try:
        library = getattr(cuda, name)()
    except ferrule.Error:
        return None
    return {"version": library.version, "path": str(library.path)}
