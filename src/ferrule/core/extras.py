"""Optional dependencies, and the oldest version of each package that Ferrule supports."""

from __future__ import annotations

import importlib
import re
from typing import Any, Final

from ferrule.core.errors import Code, Error
from ferrule.core.forking import outrank_logging

#: For each top-level module, its distribution and the version that pyproject.toml asks for.
#: pip checks these only for the extras that it was given, and a later install may go below them.
MINIMUM_VERSIONS: Final = {
    "iree": ("iree-base-runtime", "3.14"),
    "jax": ("jax", "0.10.2"),
    "numpy": ("numpy", "2.0"),
    "paddle": ("paddlepaddle", "3.3"),
    "tilelang": ("tilelang", "0.1.16"),
    "torch": ("torch", "2.11"),
    "torchao": ("torchao", "0.18"),
    "transformers": ("transformers", "5.16"),
    "triton": ("triton", "3.6"),
    "tvm_ffi": ("apache-tvm-ffi", "0.1.11"),
}
_supported: Final[set[str]] = set()


def require(module: str, *, extra: str) -> Any:
    """Imports `module`, or raises an error that says how to install or upgrade it."""
    package = module.partition(".")[0]
    if package != "numpy":
        outrank_logging()
    try:
        # The version comes first, because an old package may lack the submodule.
        if package not in _supported:
            check_version(package, _version_of(package))
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise  # The package is there, and one of its own imports is broken.
        raise Error(
            f"{module} is not installed; it comes with ferrule[{extra}]: "
            f'run `pip install ".[{extra}]"` in a clone of Ferrule',
            code=Code.UNAVAILABLE,
        ) from None


def check_version(package: str, found: str) -> None:
    """Raises if `found` is too old. A build from source that has no version number passes."""
    if package in MINIMUM_VERSIONS:
        distribution, needed = MINIMUM_VERSIONS[package]
        if any(_release(found)) and _release(found) < _release(needed):
            raise Error(
                f"Ferrule needs {distribution} {needed} or later, but found {found}; "
                f'run `pip install "{distribution}>={needed}"`',
                code=Code.FAILED_PRECONDITION,
            )
    _supported.add(package)


def _version_of(package: str) -> str:
    if package == "iree":
        return str(importlib.import_module("iree.runtime.version").VERSION)
    return str(getattr(importlib.import_module(package), "__version__", ""))


def _release(version: str) -> tuple[int, ...]:
    """The leading numbers alone, so that a vendor's 2.11.0a0+git1234 counts as 2.11.0."""
    numbers = re.match(r"\d+(\.\d+)*", version)
    return tuple(map(int, numbers[0].split("."))) if numbers else ()
