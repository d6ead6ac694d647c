"""What all operations share: becoming a kernel, and running on shards."""

from __future__ import annotations

import abc
import importlib
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Final

from ferrule.core import cpu
from ferrule.core.devices import Device
from ferrule.core.dtypes import DType
from ferrule.core.errors import Code, Error
from ferrule.core.extras import require
from ferrule.core.forking import fork_safe_lock
from ferrule.kernels.adapter import Tensor, adapter_for
from ferrule.kernels.kernel import Kernel
from ferrule.kernels.registry import kernel
from ferrule.quant.formats import E4M3, E8M0, FLOAT32, FLOAT_TYPES, WHOLE, Format, Rule
from ferrule.quant.storage import Storage
from ferrule.signature.sharding import ShardingRule
from ferrule.signature.syntax import Signature

#: For a signature's `where`.
ANY_FLOAT: Final = "{" + ", ".join(map(str, FLOAT_TYPES)) + "}"
GRADIENT_ADVICE: Final = (
    "use ferrule.fake_quantize for a straight-through gradient, or stop the gradient"
)
_LOCK: Final = fork_safe_lock()
_DECLARED: Final[dict[Operation, Kernel]] = {}


class Operation(abc.ABC):
    """A frozen dataclass of all that is static about one kernel.

    Any size may be 0, and every byte of every output is written, padding included.
    """

    @property
    @abc.abstractmethod
    def name(self) -> str:
        """That of its module, and of its export from native/cpu/ops."""

    @property
    def has_gpu_kernel(self) -> bool:
        return True

    @abc.abstractmethod
    def signature(self) -> str:
        """Its name spells out every field, so that an exported program finds it in any process."""

    def cpu_options(self, types: Mapping[str, DType]) -> cpu.Options:
        """What the CPU kernel reads when it is created, beside the signature's type variables."""
        return {}

    def kernel(self) -> Kernel:
        """Declares it, the first time that it is needed."""
        with _LOCK:
            if self not in _DECLARED:
                declared = kernel(self.signature())
                declared._gradient_advice = GRADIENT_ADVICE
                declared.implement(self, backend="cpu")
                if self.has_gpu_kernel:
                    declared.implement(self, backend="cuda")
                _DECLARED[self] = declared
            return _DECLARED[self]

    def specialize(self, signature: Signature, types: Mapping[str, DType], device: Device) -> Any:
        if device.type == "cpu":
            return cpu.function(self.name, {**types, **self.cpu_options(types)})
        return self.triton_implementation(types)

    def triton_implementation(self, types: Mapping[str, DType]) -> Any:
        require("triton", extra="triton")
        module = type(self).__module__.replace(".ops.", ".triton.")
        return importlib.import_module(module).implementation(self, types)


def run_on_shards(
    label: str,
    rule: ShardingRule,
    function: Callable[..., Sequence[Tensor]],
    operands: Sequence[Tensor],
    out: object = None,
) -> Sequence[Tensor]:
    """`function(*operands)` for DTensors or sharded JAX arrays."""
    if out is not None:
        raise Error(f"{label}: out= is not supported for sharded arrays", code=Code.UNIMPLEMENTED)
    no_gradient = f"{label}: the kernel has no vjp; {GRADIENT_ADVICE}"
    return adapter_for(operands[0]).run_on_shards(label, rule, function, operands, no_gradient)


def kernel_name(verb: str, format: Format, rule: Rule, *options: str) -> str:
    """Exported programs hold these names, so they never change."""
    family = "blockwise" if format.has_blocks else "current"
    family = {None: "cast", E8M0: "mx", E4M3: "nvfp4"}.get(format.scale, family)
    words = [verb, "delayed" if rule.is_delayed else family, format.element.name.partition("_")[2]]
    if format.has_blocks:
        words.append("x".join(str(extent or "all") for extent in format.block))
    if format.has_byte_scales or rule.name == "search":
        words.append(rule.name)
    if rule.pow2:
        words.append("pow2")
    if rule.epsilon:
        words.append("epsilon" + struct.pack(">f", rule.epsilon).hex())
    if rule.scale_dtype is not FLOAT32:
        words.append(rule.scale_dtype.name)
    return "ferrule::" + "_".join(word for word in (*words, *options) if word)


def usual_rule(format: Format) -> Rule:
    """Stands in the names of the kernels that only read scales, and so serve every rule."""
    return Rule("up" if format.scale is E8M0 else "amax")


def layout_in_name(storage: Storage) -> str:
    """Scales that take no padding are the same in either layout, and share a kernel."""
    return storage.scale_layout if storage.is_padded else "compact"


def declare_matrix(batched: bool) -> str:
    """With `batched`, m is the product of the leading axes. The bytes are the same."""
    return "..., n" if batched else "m, n"


def declare_data(storage: Storage, batched: bool) -> str:
    return f"{storage.format.element}[{'n, m' if storage.transposed else declare_matrix(batched)}]"


def declare_scales(storage: Storage, batched: bool, rows: str = "m") -> str:
    def cells(axis: str, cell: int, block: int) -> str:
        if cell == WHOLE:
            return "1"
        if cell == 1:
            return axis if block == 1 else f"{axis} / {block} * {block}"
        return f"{axis} / {cell}" if storage.format.has_byte_scales else f"cdiv({axis}, {cell})"

    dims = list(map(cells, (rows, "n"), storage.cell, storage.block))
    if storage.scale_transposed:
        dims.reverse()
    pairs = zip(dims, storage.padding, strict=True)
    dims = [dim if padding == 1 else f"align({dim}, {padding})" for dim, padding in pairs]
    if batched:
        dims[0] = "..."
    return f"{storage.format.scale}[{(' * ' if storage.swizzled else ', ').join(dims)}]"
