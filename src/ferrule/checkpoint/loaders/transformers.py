"""What transformers' `from_pretrained` accepts."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from ferrule.checkpoint.dialects.base import Dialect
from ferrule.checkpoint.dialects.compressed_tensors import CompressedTensors
from ferrule.checkpoint.dialects.fp8 import Fp8
from ferrule.checkpoint.loaders.base import Description, Limitation, Loader
from ferrule.checkpoint.model import stacks
from ferrule.checkpoint.model.families import Architecture, Role, expert_layer, is_expert
from ferrule.checkpoint.model.weight import Weight
from ferrule.quant.formats import FP8, FP8_CHANNEL, MXFP4, NVFP4, Format


class Transformers(Loader):
    name = title = "transformers"
    dialects = ("compressed-tensors", "fp8", "mxfp8", "mxfp4")

    def checkpoint_limitations(self, checkpoint: Description) -> Iterator[Limitation]:
        yield from _expert_limitations(checkpoint)

    def weight_limitation(
        self, architecture: Architecture, dialect: Dialect, weight: Weight, format: Format
    ) -> Limitation | None:
        if is_expert(weight.module) and _needs_stacks(architecture, dialect):
            return Limitation(
                f"transformers reads {architecture.family}'s experts only stacked and unquantized",
                is_silent=True,
            )
        if isinstance(dialect, Fp8):
            return _partial_blocks(dialect, weight.shape, format)
        if needs_single_experts(architecture, dialect):
            return None
        if self.substitute(dialect, weight, format) in (None, format):
            return None
        if format == NVFP4:
            return Limitation("transformers ignores the global scale of an nvfp4 expert", True)
        return Limitation(f"transformers cannot load a {format.name} expert")

    def substitute(self, dialect: Dialect, weight: Weight, format: Format) -> Format | None:
        if not (isinstance(dialect, CompressedTensors) and is_expert(weight.module)):
            return None
        if format.is_packed:
            return MXFP4
        return format if format == FP8 else FP8_CHANNEL


def needs_single_experts(architecture: Architecture, dialect: Dialect) -> bool:
    """Whether transformers swaps the stacks for linear layers, be they quantized or not."""
    is_llama4 = stacks.layout_of(architecture) is stacks.LLAMA4
    return is_llama4 and isinstance(dialect, CompressedTensors)


def _needs_stacks(architecture: Architecture, dialect: Dialect) -> bool:
    """Whether transformers would skip single experts, and leave its stacks random."""
    layout = stacks.layout_of(architecture)
    if layout is None or layout.is_merged_on_loading:
        return False
    return not needs_single_experts(architecture, dialect)


def _expert_limitations(checkpoint: Description) -> Iterator[Limitation]:
    architecture, dialect = checkpoint.architecture, checkpoint.dialect
    stacked = [w for w in checkpoint.weights if architecture.role(w.name) is Role.STACKED]
    if needs_single_experts(architecture, dialect):
        for weight in stacked[:1]:
            yield Limitation(
                "transformers wants a tensor for each of Llama 4's experts, and leaves them random",
                is_silent=True,
                remedy="`ferrule convert --dialect compressed-tensors` writes them so",
                tensor=weight.name,
            )
        return
    if isinstance(dialect, CompressedTensors):
        for weight in [w for w in stacked if w.format][:1]:
            reason = "transformers ignores the scales of stacked experts"
            yield Limitation(reason, is_silent=True, tensor=weight.name)
    yield from _partly_quantized_experts(checkpoint)


def _partial_blocks(dialect: Dialect, shape: tuple[int, ...], format: Format) -> Limitation | None:
    # transformers divides each axis by its number of scales, whatever the config says.
    sizes = list(zip(shape[-2:], format.grid(*shape[-2:]), format.block, strict=True))
    if all(count == 1 or size == count * (block or size) for size, count, block in sizes):
        return None
    is_silent = all(size % count == 0 for size, count, _ in sizes)
    return Limitation(
        f"its shape {shape} has partial blocks, which transformers "
        f"{'misreads' if is_silent else 'refuses'} in the {dialect.name} dialect",
        is_silent,
    )


def _partly_quantized_experts(checkpoint: Description) -> Iterator[Limitation]:
    """transformers stacks a layer's experts, and reads those of all layers as packed or as not."""
    experts = [w for w in checkpoint.weights if is_expert(w.module) and len(w.shape) == 2]
    is_packed = any(weight.format and weight.format.is_packed for weight in experts)
    everywhere = is_packed and isinstance(checkpoint.dialect, CompressedTensors)
    groups: dict[str, dict[bool, Weight]] = defaultdict(dict)
    for weight in experts:
        group = groups["" if everywhere else expert_layer(weight.module)]
        group.setdefault(weight.format is None, weight)
        if len(group) > 1:
            yield Limitation(
                f"it stays unquantized, which transformers misreads beside {group[False].name}",
                is_silent=True,
                remedy="leave all experts with --ignore '*.experts.*'",
                tensor=group[True].name,
            )
            return
