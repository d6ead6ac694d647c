"""What transformers' `from_pretrained` accepts."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from ferrule.checkpoint.dialects.base import Contents, Dialect, strings
from ferrule.checkpoint.dialects.compressed_tensors import CompressedTensors
from ferrule.checkpoint.dialects.fp8 import Fp8
from ferrule.checkpoint.files.json_io import Json
from ferrule.checkpoint.loaders import transformers_families as families
from ferrule.checkpoint.loaders.base import Description, Limitation, Loader
from ferrule.checkpoint.model import stacks
from ferrule.checkpoint.model.families import (
    OUTSIDE_LAYERS,
    Architecture,
    Role,
    expert_layer,
    is_expert,
    stack_layer,
)
from ferrule.checkpoint.model.weight import Weight
from ferrule.quant.formats import BFLOAT16, FLOAT32, FP8, FP8_CHANNEL, MXFP4, NVFP4, Format

_ENDS_IN_WEIGHT = re.compile(r"weight\b")


class Transformers(Loader):
    name = title = "transformers"
    dialects = ("compressed-tensors", "fp8", "mxfp8", "mxfp4")

    def checkpoint_limitations(self, checkpoint: Description) -> Iterator[Limitation]:
        for family in sorted(checkpoint.architecture.families & families.UNLOADABLE)[:1]:
            yield Limitation(
                f"transformers fails on any quantized {family}, whose weights it splits on loading",
                remedy="`ferrule dequantize` gives a model that it loads",
            )
        yield from _expert_limitations(checkpoint)
        if isinstance(checkpoint.dialect, CompressedTensors):
            yield from _expert_group_limitations(checkpoint)
            if not checkpoint.config.get("dequantize"):
                yield from _late_expansion_limitations(checkpoint)

    def weight_limitation(
        self, architecture: Architecture, dialect: Dialect, weight: Weight, format: Format
    ) -> Limitation | None:
        module = weight.module
        if is_expert(module) and _needs_stacks(architecture, dialect):
            return Limitation(
                f"transformers reads {architecture.family}'s experts only stacked and unquantized",
                is_silent=True,
            )
        recut = architecture.families & families.RECUT.keys()
        if any(families.RECUT[family].fullmatch(module) for family in recut):
            return Limitation("transformers splits or joins it without its scales", True)
        if _ENDS_IN_WEIGHT.search(module):
            return Limitation("transformers takes its module's name for the weight's", True)
        if isinstance(dialect, Fp8):
            return _partial_blocks(dialect, weight.shape, format)
        if self.substitute(architecture, dialect, weight, format) in (None, format):
            return None
        if architecture.families & families.RESHAPED and format.is_packed:
            return Limitation(f"transformers cannot load {architecture.family} with FP4 experts")
        if format == NVFP4:
            return Limitation("transformers ignores the global scale of an nvfp4 expert", True)
        return Limitation(f"transformers cannot load a {format.name} expert")

    def substitute(
        self, architecture: Architecture, dialect: Dialect, weight: Weight, format: Format
    ) -> Format | None:
        if not (isinstance(dialect, CompressedTensors) and _is_merged(architecture, weight.module)):
            return None
        if format.is_packed and not architecture.families & families.RESHAPED:
            return MXFP4
        return format if format == FP8 else FP8_CHANNEL

    def shared_format(self, architecture: Architecture, module: str) -> str:
        return "experts" if _is_merged(architecture, module) else ""

    def cautions(self, checkpoint: Description) -> Iterator[str]:
        if not (checkpoint.asks_for_inputs and isinstance(checkpoint.dialect, CompressedTensors)):
            return
        if checkpoint.config.get("dequantize"):
            yield (
                f"transformers ignores --dynamic-activations for {checkpoint.architecture.family}, "
                "whose weights it expands on loading: it runs another model than a server does"
            )
        elif any(
            w.format and _is_merged(checkpoint.architecture, w.module) for w in checkpoint.weights
        ):
            yield "transformers ignores --dynamic-activations for experts, and a server does not"


def with_loading_hints(contents: Contents) -> Contents:
    """Decides on what a compressed-tensors config says only for transformers' sake."""
    is_reshaped = bool(contents.model.families & families.RESHAPED)
    return replace(
        contents,
        expands_on_loading=_must_expand_on_loading(contents),
        # It decodes all that it joins as the experts' group says. Only FP8 lets plain values pass.
        needs_fp8_expert_group=is_reshaped or any(map(is_expert, contents.dense)),
    )


def _must_expand_on_loading(contents: Contents) -> bool:
    """By default transformers expands weights in the first `forward`, and MX or NVFP4 to bfloat16.

    That breaks T5's `generate`, models of another type, and modules that are renamed on loading.
    With `dequantize`, which servers ignore, it expands each tensor as it reads it, but knows only
    one format outside the experts, and quantizes no activations.
    """
    model = contents.model
    if model.family is None or model.families & families.WEIGHT_BUFFERS:
        return False
    formats = {f for module, f in contents.quantized.items() if not _is_merged(model, module)}
    is_plain = (
        model.family in families.PLAIN
        and not contents.required_inputs  # Which transformers would emulate unasked.
        and (model.dtype is BFLOAT16 or all(format.scale == FLOAT32 for format in formats))
        and all(re.match(OUTSIDE_LAYERS, module) for module in contents.dense)
    )
    return not is_plain and len(formats) <= 1


def _late_expansion_limitations(checkpoint: Description) -> Iterator[Limitation]:
    """Without `dequantize`, transformers swaps linear layers for compressed ones, by name."""
    architecture = checkpoint.architecture
    linear = [
        weight
        for weight in checkpoint.weights
        if architecture.role(weight.name) in (Role.LINEAR, Role.TOWER)
        and not _is_merged(architecture, weight.module)
    ]
    touching = architecture.families & (families.WEIGHT_BUFFERS | families.INITIALIZED_BY_NAME)
    if touching and any(weight.format and weight.format.is_packed for weight in linear):
        yield Limitation(
            f"transformers initializes {min(touching)}'s weights by a name that FP4 layers lack",
            remedy="use fp8-channel",
        )
    plain = [w.data.dtype for w in checkpoint.weights if w.has_values and not w.format]
    dtype = architecture.dtype or next(iter(plain), BFLOAT16)
    narrow = [w.format for w in linear if w.format and w.format.scale is not FLOAT32]
    if narrow and dtype is not BFLOAT16:
        yield Limitation(
            f"transformers expands {narrow[0].name} to bfloat16 here, inside a {dtype} model",
            remedy="use fp8-channel, or load the result with dtype='bfloat16'",
        )
    if architecture.families & families.RENAMED:
        named = {*strings(checkpoint.config, "ignore")}
        named.update(*(strings(group, "targets") for group in _groups(checkpoint)))
        for weight in [weight for weight in linear if weight.module in named][:1]:
            yield Limitation(
                f"transformers renames {architecture.family}'s layers, and then overlooks those "
                "that the config names",
                is_silent=True,
                remedy="give all linear layers outside the experts one recipe",
                tensor=weight.name,
            )


def _groups(checkpoint: Description) -> list[Json]:
    return [*(checkpoint.config.get("config_groups") or {}).values()]


def _expert_group_limitations(checkpoint: Description) -> Iterator[Limitation]:
    """One group stands for all experts: the first with a pattern for them, or else with a name."""

    def rank(group: Json) -> tuple[bool, bool]:
        targets = strings(group, "targets")
        patterns = [target for target in targets if target.startswith("re:")]
        return any("experts" in pattern for pattern in patterns), len(patterns) < len(targets)

    group = max(_groups(checkpoint), key=rank, default={})
    is_packed = (group.get("weights") or {}).get("num_bits") == 4
    for weight in checkpoint.weights:
        is_unlike = weight.format and weight.format.is_packed != is_packed
        if is_unlike and _is_merged(checkpoint.architecture, weight.module):
            yield Limitation(
                f"transformers reads all experts as {'FP4' if is_packed else 'FP8'} here",
                is_silent=True,
                remedy="give all experts one recipe",
                tensor=weight.name,
            )
            return


def _is_merged(architecture: Architecture, module: str) -> bool:
    """Whether it is an expert that transformers stacks. Llama 4's stay linear layers."""
    return is_expert(module) and stacks.layout_of(architecture) is not stacks.LLAMA4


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
    yield from _stack_limitations(checkpoint, stacked)


def _stack_limitations(checkpoint: Description, stacked: list[Weight]) -> Iterator[Limitation]:
    orders = stacks.orders_of(stacked, checkpoint.architecture)
    quantized = {stack_layer(weight.module) for weight in stacked if weight.format}
    for weight in stacked:
        is_square = weight.rows == weight.columns
        if (
            is_square
            and orders.get(weight.name)
            and stacks.has_either_order(checkpoint.architecture)
        ):
            reason = "transformers takes a square stack for [experts, out, in], and it is not"
            yield Limitation(reason, is_silent=True, tensor=weight.name)
        elif (
            checkpoint.dialect.stacks_experts
            and not weight.format
            and stack_layer(weight.module) in quantized
        ):
            yield Limitation(
                "it stays unquantized, and transformers reads a layer's stacks in one format",
                is_silent=True,
                remedy="ignore both of the layer's stacks, or neither",
                tensor=weight.name,
            )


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
