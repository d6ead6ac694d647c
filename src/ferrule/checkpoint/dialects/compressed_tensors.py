"""compressed-tensors, which transformers and vLLM load."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

from ferrule.checkpoint.dialects.base import (
    Contents,
    Declaration,
    Dialect,
    Suffixes,
    block_of,
    malformed,
    strings,
    unquantized,
)
from ferrule.checkpoint.dialects.patterns import TimeBudget, exact_or_regex
from ferrule.checkpoint.files.json_io import Json
from ferrule.checkpoint.files.safetensors import TensorInfo
from ferrule.checkpoint.model.families import OUTSIDE_LAYERS, is_expert
from ferrule.core.errors import CheckpointError, Code
from ferrule.quant.formats import (
    E4M3,
    E5M2,
    FLOAT32,
    FP8,
    FP8_BLOCK,
    FP8_CHANNEL,
    MXFP4,
    MXFP8,
    NVFP4,
    Format,
)

_PLAIN = Suffixes("", "_scale", input_scale="input_scale")
_PACKED = Suffixes("_packed", "_scale", "_global_scale", "input_global_scale")
_GROUPED = {
    MXFP8: ("mxfp8-quantized", "group", "torch.uint8"),
    MXFP4: ("mxfp4-pack-quantized", "group", "torch.uint8"),
    NVFP4: ("nvfp4-pack-quantized", "tensor_group", "torch.float8_e4m3fn"),
}
_EXPERTS = r"re:.*\.experts\..*"


class _Scheme(NamedTuple):
    format: Format
    #: The strategy of its input activations, if they are quantized.
    inputs: str | None
    has_static_inputs: bool = False


class CompressedTensors(Dialect):
    name = "compressed-tensors"
    writes = (FP8_CHANNEL, FP8, FP8_BLOCK, MXFP8, MXFP4, NVFP4)
    spellings = (_PACKED, _PLAIN, Suffixes("", ".qscale_weight"))
    divides = True
    mixes_formats = True
    wider = FP8_CHANNEL
    holds_cache_scales = True
    scalar_shape = (1,)

    def suffixes(self, format: Format) -> Suffixes:
        return _PACKED if format.is_packed else _PLAIN

    def nearest(self, format: Format) -> Format:
        if format.element == E5M2:
            narrower = format._replace(element=E4M3)
            return narrower if narrower in self.writes else FP8_BLOCK
        return format if format in self.writes else format._replace(scale=FLOAT32)

    def recognizes(self, tensor: TensorInfo) -> bool:
        return tensor.name.endswith(("weight_scale", "weight_packed"))

    def has_quantized_inputs(self, config: Json) -> Callable[[str], bool]:
        entry_of = input_activations(config)
        return lambda module: entry_of(module) is not None

    def fits_dynamic_inputs(self, columns: int, format: Format) -> bool:
        return columns % (format.block[1] or 1) == 0

    def declaration(self, config: Json) -> Declaration:
        groups = config.get("config_groups") or {}
        if not isinstance(groups, dict) or not all(isinstance(g, dict) for g in groups.values()):
            raise malformed("config_groups", groups, "an object of objects")
        _refuse_other_compression(config)
        budget = TimeBudget()
        ignored = exact_or_regex(strings(config, "ignore"), budget)
        schemes = [
            (exact_or_regex(strings(group, "targets"), budget), _read_scheme(group))
            for group in groups.values()
            if group.get("weights")
        ]

        def declared(module: str) -> list[_Scheme]:
            if ignored(module):
                return []
            # A name outranks a class.
            named = [scheme for targets, scheme in schemes if targets(module)]
            return named or [scheme for targets, scheme in schemes if targets("Linear")]

        return Declaration(
            lambda module: [scheme.format for scheme in declared(module)],
            [scheme.format for _, scheme in schemes],
            any(group.get("input_activations") for group in groups.values()),
            lambda module: {scheme.has_static_inputs for scheme in declared(module)} == {True},
        )

    def config(self, contents: Contents) -> Json:
        targets = _targets(contents)
        groups = {
            f"group_{number}": _group(scheme, names)
            for number, (scheme, names) in enumerate(targets)
        }
        kinds = {group["format"] for group in groups.values()}
        ignore = unquantized(contents)
        if contents.model.is_layered and not any(
            re.match(OUTSIDE_LAYERS, module) for module in contents.quantized
        ):
            # Covers heads that a loader adds, and names that it strips a prefix from.
            ignore.append(f"re:{OUTSIDE_LAYERS}")
        ignore += _stack_patterns(contents)
        config = {
            "quant_method": self.name,
            "format": kinds.pop() if len(kinds) == 1 else "mixed-precision",
            "quantization_status": "compressed",
            "config_groups": groups,
            "ignore": ignore,
            "kv_cache_scheme": None,
        }
        if contents.expands_on_loading:
            config["dequantize"] = True
        return config


def expert_input_strategy(format: Format) -> str:
    """vLLM pairs FP8 experts that have one scale with inputs that have one."""
    return "tensor" if format == FP8 else "token"


def input_activations(config: Json) -> Callable[[str], Json | None]:
    """The `input_activations` that a valid config gives a quantized module, if any."""
    budget = TimeBudget()
    groups = [
        (exact_or_regex(strings(group, "targets"), budget), group.get("input_activations"))
        for group in (config.get("config_groups") or {}).values()
    ]

    def entry_of(module: str) -> Json | None:
        # A name outranks a class.
        found = [entry for name in (module, "Linear") for fits, entry in groups if fits(name)]
        return found[0] if found and isinstance(found[0], dict) else None

    return entry_of


def _stack_patterns(contents: Contents) -> list[str]:
    """vLLM asks about a stack of experts as `experts.0.gate_proj`, whatever its name on disk."""
    if not any(map(is_expert, contents.quantized)):
        return [_EXPERTS] if contents.dense_stacks else []
    layers = {re.sub(r"(?<=\d)\.\D*$", "", module) for module in contents.dense_stacks}
    return [rf"re:{re.escape(layer)}\.(.*\.)?experts\..*" for layer in sorted(layers)]


def _scheme(module: str, format: Format, contents: Contents) -> _Scheme:
    if format == NVFP4:
        return _Scheme(format, "tensor_group" if module in contents.calibrated_inputs else None)
    if module in contents.calibrated_inputs:
        return _Scheme(format, "tensor", has_static_inputs=True)
    if not contents.dynamic_inputs and module not in contents.required_inputs:
        return _Scheme(format, None)
    if format.block[1]:
        return _Scheme(format, "group")
    return _Scheme(format, expert_input_strategy(format) if is_expert(module) else "token")


def _targets(contents: Contents) -> list[tuple[_Scheme, list[str]]]:
    quantized = {m: _scheme(m, format, contents) for m, format in contents.quantized.items()}
    experts = {scheme for module, scheme in quantized.items() if is_expert(module)}
    named = {m: scheme for m, scheme in quantized.items() if len(experts) > 1 or not is_expert(m)}
    commonest, *others = (
        scheme for scheme, _ in Counter((named or quantized).values()).most_common()
    )
    targets = [(commonest, ["Linear"])]
    targets += [(other, [m for m, scheme in named.items() if scheme == other]) for other in others]
    if len(experts) == 1 and experts != {commonest}:
        targets.append((experts.pop(), [_EXPERTS]))
    elif not experts and commonest.format.is_packed and contents.needs_fp8_expert_group:
        targets.append((_Scheme(FP8_CHANNEL, None), [_EXPERTS]))
    return targets


def _group(scheme: _Scheme, targets: list[str]) -> Json:
    format = scheme.format
    weights: Json = {"num_bits": 4 if format.is_packed else 8, "type": "float", "symmetric": True}
    inputs: Json = {**weights, "dynamic": not scheme.has_static_inputs, "strategy": scheme.inputs}
    kind = "float-quantized" if scheme.inputs else "naive-quantized"
    if format in _GROUPED:
        kind, strategy, scale = _GROUPED[format]
        weights |= {"strategy": strategy, "group_size": format.block[1], "scale_dtype": scale}
        inputs |= weights
        if format == NVFP4:
            inputs["dynamic"] = "local"
    elif format.block[1]:
        weights |= {"strategy": "block", "block_structure": list(format.block)}
        inputs["group_size"] = format.block[1]
    else:
        weights["strategy"] = "tensor" if format == FP8 else "channel"
    return {
        "format": kind,
        "targets": targets,
        "weights": {"group_size": None, **weights, "dynamic": False},
        "input_activations": inputs if scheme.inputs else None,
        "output_activations": None,
    }


def _read_scheme(group: Json) -> _Scheme:
    format, inputs = _read_format(group["weights"]), group.get("input_activations")
    if not isinstance(inputs, dict):
        return _Scheme(format, None)
    # NVFP4's "local" leaves the blocks' scales to the loader, and stores the global one.
    is_static = inputs.get("dynamic", False) in (False, "local")
    return _Scheme(format, str(inputs.get("strategy")), is_static)


def _read_format(weights: Any) -> Format:
    if not isinstance(weights, dict):
        raise malformed("weights", weights, "an object")
    bits, strategy, size = (weights.get(key) for key in ("num_bits", "strategy", "group_size"))
    if weights.get("type") == "float" and weights.get("symmetric", True):
        if bits == 4 and size in (16, 32):
            return NVFP4 if size == 16 else MXFP4
        if bits == 8 and size == 32 and "uint8" in str(weights.get("scale_dtype", "uint8")):
            return MXFP8
        if bits == 8 and strategy == "block":
            return Format(
                E4M3, block_of(weights.get("block_structure"), "block_structure"), FLOAT32
            )
        if bits == 8 and strategy == "group":
            return Format(E4M3, block_of([1, size], "group_size"), FLOAT32)
        if bits == 8 and strategy in ("tensor", "channel", None):
            return FP8_CHANNEL if strategy == "channel" else FP8
    raise CheckpointError(
        f"the weights have num_bits {bits!r:.20}, type {weights.get('type', 'int')!r:.20}, "
        f"strategy {strategy!r:.20} and group_size {size!r:.20}; "
        "Ferrule reads symmetric FP8 and FP4",
        code=Code.UNIMPLEMENTED,
    )


def _refuse_other_compression(config: Json) -> None:
    sparsity = config.get("sparsity_config")
    is_sparse = isinstance(sparsity, dict) and sparsity.get("format", "dense") != "dense"
    if is_sparse or config.get("transform_config"):
        raise CheckpointError(
            "the weights are stored sparse or rotated (sparsity_config, transform_config), "
            "which Ferrule cannot undo",
            code=Code.UNIMPLEMENTED,
        )
