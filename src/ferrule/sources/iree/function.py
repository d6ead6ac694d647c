"""A function of a compiled IREE module as an implementation."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ferrule.core.devices import Device
from ferrule.core.dtypes import DType
from ferrule.core.errors import Code, DeviceError, Error, SignatureError
from ferrule.kernels.kernel import Kernel
from ferrule.kernels.registry import kernel
from ferrule.signature.syntax import Signature
from ferrule.sources.iree.call import IreeCall
from ferrule.sources.iree.runtime import Entry, Slot


class IreeFunction:
    """An implementation for `Kernel.implement`; a kernel too if its results' shapes are static."""

    def __init__(self, content: bytes, function: str, *, share: bool) -> None:
        self._entry = Entry(content, function)
        self._share = share
        self._namespace = f"iree_{hashlib.sha256(content).hexdigest()[:8]}"
        self._kernel: Kernel | None = None

    def specialize(
        self, signature: Signature, types: Mapping[str, DType], device: Device
    ) -> Callable[..., None]:
        """The function for these types. A kernel calls this on its first use of them."""
        if device.type != "cpu":
            raise DeviceError(f"ferrule.iree runs modules on the CPU, but not on {device}")
        return IreeCall(self._entry, signature, types, share=self._share)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Not a cached_property, whose lock a forked child could inherit held.
        if self._kernel is None:
            self._kernel = self._declare_kernel()
        return self._kernel(*args, **kwargs)

    def _declare_kernel(self) -> Kernel:
        entry = self._entry
        if any(slot.shape is None or None in slot.shape for slot in entry.results):
            raise SignatureError(
                f"the module does not say how large the results of {entry.name} are; declare a "
                "kernel with ferrule.kernel(...), and give this function to its implement(...)"
            )
        arguments = [slot for slot in entry.arguments if slot.storage_of is None]
        inputs = ", ".join(_declare(f"input{i}", slot) for i, slot in enumerate(arguments))
        outputs = ", ".join(_declare(f"output{i}", slot) for i, slot in enumerate(entry.results))
        name = re.sub(r"\W", "_", entry.name, flags=re.ASCII)
        declared = kernel(f"{self._namespace}::{name}({inputs}) -> ({outputs})")
        declared.implement(self, backend="cpu")
        return declared

    def __repr__(self) -> str:
        return f"ferrule.iree(..., {self._entry.name!r})"


def _declare(name: str, slot: Slot) -> str:
    if slot.shape is None:
        return f"{name}: {'float' if slot.dtype.mantissa_bits else 'int'}"
    dims = (f"{name}_{axis}" if size is None else str(size) for axis, size in enumerate(slot.shape))
    return f"{name}: {slot.dtype}[{', '.join(dims)}]"


def iree(
    vmfb: bytes | str | os.PathLike[str], function: str, *, share: bool | None = None
) -> IreeFunction:
    """`function` of a module compiled for the CPU; `vmfb` is its bytes or its path.

    Give the result to `Kernel.implement`, or call it directly if its results' shapes are static.
    The function takes the kernel's arguments, where `...` may fold into one axis, and returns its
    `mut` arrays and then its outputs. Results are copied, unless it takes their storage
    (`iree.abi.output`). Lists, optional arguments and types below a byte are refused.

    A module may overwrite an input and does not record it, so it gets copies. `share=True` promises
    that what it writes does not depend on the data, as it does in a scatter or a branch. The first
    call with new shapes or scalars then runs on watched copies, and later ones share the 64-byte
    aligned inputs that it left alone.

    IREE's status becomes the `code` of a `ferrule.Error`. A module must not fail with DEFERRED:
    IREE takes that for a pause and resumes it, so the call never returns.
    """
    if isinstance(vmfb, str | os.PathLike):
        try:
            vmfb = Path(vmfb).read_bytes()
        except OSError as error:
            shown = str(vmfb)[:200]
            raise Error(f"cannot read {shown}: {error.strerror}", code=Code.NOT_FOUND) from None
    return IreeFunction(bytes(vmfb), function, share=bool(share))
