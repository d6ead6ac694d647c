"""What vLLM accepts. It joins sibling weights into one matrix, and a layer's experts into one.

`.ci/vllm` holds these rules to vLLM's own loader, on a CPU. Those on widths and on Blackwell need
its GPU kernels, so they are only read from its source.
"""

from __future__ import annotations

from collections.abc import Iterator

from ferrule.checkpoint.dialects.base import Dialect
from ferrule.checkpoint.dialects.compressed_tensors import (
    CompressedTensors,
    expert_input_strategy,
    input_activations,
)
from ferrule.checkpoint.loaders.base import Description, Limitation, Loader
from ferrule.checkpoint.model import stacks
from ferrule.checkpoint.model.families import (
    Architecture,
    Role,
    fused_group,
    is_expert,
    is_followed_when_fused,
    loading_unit,
    stack_layer,
)
from ferrule.checkpoint.model.weight import Weight
from ferrule.quant.formats import E8M0, FLOAT32, FP8_CHANNEL, Format

# Layers that are fused on disk already, and that vLLM splits to load them.
_FUSED_ON_DISK = {
    "qkv_proj": 1,
    "query_key_value": 1,
    "c_attn": 1,
    "Wqkv": 1,
    "gate_up_proj": 2,
}


class Vllm(Loader):
    name = "vllm"
    title = "vLLM"
    dialects = ("compressed-tensors", "modelopt", "fp8", "mxfp4")
    fuses = True

    def checkpoint_limitations(self, checkpoint: Description) -> Iterator[Limitation]:
        yield from _unlike_siblings(checkpoint)
        yield from _unlike_global_scales(checkpoint)
        yield from _unquantized_stacks(checkpoint)
        yield from _unturned_stacks(checkpoint)
        if isinstance(checkpoint.dialect, CompressedTensors):
            yield from self._undeclared_inputs(checkpoint)

    def weight_limitation(
        self, architecture: Architecture, dialect: Dialect, weight: Weight, format: Format
    ) -> Limitation | None:
        if not format.has_2d_blocks:
            return None
        is_reordered = weight.module.endswith((".q_proj", ".k_proj")) and (
            stacks.layout_of(architecture) is stacks.LLAMA4
        )
        if is_reordered and isinstance(dialect, CompressedTensors):
            reason = "vLLM reorders the rows of Llama 4's q and k, and fails on scales of blocks"
            return Limitation(reason, remedy="quantize with --recipe fp8-channel")
        return _partial_blocks(weight, format)

    def substitute(
        self, architecture: Architecture, dialect: Dialect, weight: Weight, format: Format
    ) -> Format | None:
        return FP8_CHANNEL if FP8_CHANNEL in dialect.writes else None

    def needs_dynamic_inputs(self, dialect: Dialect, module: str, format: Format) -> bool:
        if not isinstance(dialect, CompressedTensors) or format.scale is not FLOAT32:
            return False
        return format.has_2d_blocks or is_expert(module)

    def cautions(self, checkpoint: Description) -> Iterator[str]:
        dialect = checkpoint.dialect
        if checkpoint.asks_for_inputs:
            return
        if dialect.always_quantizes_inputs:
            yield f"vLLM will quantize activations too, as always in the {dialect.name} dialect"
        elif isinstance(dialect, CompressedTensors):
            formats = {weight.format for weight in checkpoint.weights if weight.format}
            for name in sorted(format.name for format in formats if format.scale is E8M0):
                yield (
                    f"on Blackwell GPUs, vLLM will quantize the activations of {name} layers "
                    "too, whatever the config says"
                )

    def _undeclared_inputs(self, checkpoint: Description) -> Iterator[Limitation]:
        declared = input_activations(checkpoint.config)
        for weight in {
            loading_unit(weight.module): weight for weight in checkpoint.weights
        }.values():
            format, module = weight.format, weight.module
            if not (format and self.needs_dynamic_inputs(checkpoint.dialect, module, format)):
                continue
            entry = declared(module)
            strategy = None if entry is None else str(entry.get("strategy") or "tensor")
            what = f"{format.name} {'experts' if is_expert(module) else 'layers'}"
            if strategy is None:
                reason = f"vLLM loads {what} only with quantized activations"
            elif not format.has_2d_blocks and strategy != expert_input_strategy(format):
                reason = f"vLLM cannot give {what} activations with a scale per {strategy}"
            else:
                continue
            remedy = "`ferrule convert --dialect compressed-tensors --for vllm` declares them"
            yield Limitation(reason, remedy=remedy, tensor=weight.name)


def _partial_blocks(weight: Weight, format: Format) -> Limitation | None:
    height, width = format.block
    module, leaf = weight.module, weight.module.rpartition(".")[2]
    remedy = "quantize with --recipe fp8-channel"
    is_fused = is_expert(module) or is_followed_when_fused(module) or leaf in _FUSED_ON_DISK
    if is_fused and weight.rows % (height * _FUSED_ON_DISK.get(leaf, 1)):
        reason = f"vLLM fuses its {weight.rows} rows, which are not whole blocks of {height}"
        # vLLM turns its own check off for this layer, whose parts then get each other's scales.
        return Limitation(reason, leaf == "in_proj_b", remedy)
    if weight.columns % width:
        reason = (
            f"vLLM quantizes its inputs in groups of {width}, "
            f"which do not divide its width, {weight.columns}"
        )
        return Limitation(reason, remedy=remedy)
    return None


def _unlike_siblings(checkpoint: Description) -> Iterator[Limitation]:
    firsts: dict[str, Weight] = {}
    for weight in checkpoint.weights:
        if len(weight.shape) != 2:
            continue
        first = firsts.setdefault(loading_unit(weight.module), weight)
        if first.format != weight.format:
            yield Limitation(
                f"it is {weight.storage}, and vLLM fuses it with {first.name}, "
                f"which is {first.storage}",
                remedy="give them one format",
                tensor=weight.name,
            )


def _unlike_global_scales(checkpoint: Description) -> Iterator[Limitation]:
    """vLLM keeps one of them, and does not adjust the other weights' block scales."""
    firsts: dict[str, str] = {}
    for name, scale in checkpoint.global_scales.items():
        first = firsts.setdefault(fused_group(name.removesuffix(".weight")), name)
        if first != name and scale != checkpoint.global_scales[first]:
            yield Limitation(
                f"vLLM fuses it with {first} under one global scale, and theirs differ",
                is_silent=True,
                remedy="`ferrule quantize --recipe nvfp4` gives them one",
                tensor=name,
                is_fault=True,
            )


def _unturned_stacks(checkpoint: Description) -> Iterator[Limitation]:
    if stacks.has_either_order(checkpoint.architecture):
        orders = stacks.orders_of(checkpoint.weights, checkpoint.architecture)
        for name in [name for name, transposed in orders.items() if not transposed][:1]:
            yield Limitation(
                "vLLM reads Qwen3-VL's stacks only as [experts, in, out]",
                remedy="quantize all experts",
                tensor=name,
            )


def _unquantized_stacks(checkpoint: Description) -> Iterator[Limitation]:
    """vLLM asks the config about a stack under the name that its first expert would have."""
    dialect, role = checkpoint.dialect, checkpoint.architecture.role
    plain = [
        weight
        for weight in checkpoint.weights
        if len(weight.shape) == 3 and not weight.format and role(weight.name) is Role.STACKED
    ]
    if plain and dialect.stacks_experts:
        reason = f"it is unquantized, and vLLM reads no exclusions in the {dialect.name} dialect"
        yield Limitation(reason, remedy="quantize all experts", tensor=plain[0].name)
    elif plain and isinstance(dialect, CompressedTensors):
        formats = dialect.declaration(checkpoint.config).formats
        for weight in plain:
            if declared := formats(f"{stack_layer(weight.module)}.0.gate_proj"):
                yield Limitation(
                    f"it is {weight.storage}, but vLLM finds no match for it under ignore, and "
                    f"takes it for {declared[0].name}",
                    is_silent=not declared[0].is_packed,
                    remedy="`ferrule convert --dialect compressed-tensors` mends the config",
                    tensor=weight.name,
                )
