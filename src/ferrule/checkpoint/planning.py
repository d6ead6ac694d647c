"""Decides what becomes of each tensor, from the headers alone."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from ferrule.checkpoint import audit, selection
from ferrule.checkpoint.architecture import Role
from ferrule.checkpoint.arithmetic import Choice
from ferrule.checkpoint.companions import CONFIG, Companions
from ferrule.checkpoint.dialects.base import Contents, Dialect
from ferrule.checkpoint.documents import Json
from ferrule.checkpoint.formats import DENSE, MXFP4, NVFP4, RULES, Format
from ferrule.checkpoint.header import Stored
from ferrule.checkpoint.model import Model
from ferrule.checkpoint.reports import listed
from ferrule.checkpoint.selection import Decision
from ferrule.checkpoint.steps import Step
from ferrule.checkpoint.weight import Weight
from ferrule.core.dtypes import dtype
from ferrule.core.errors import CheckpointError, Code

_CONFIG_KEYS = ("quantization_config", "compression_config")


@dataclass
class Plan:
    model: Model
    #: The arguments that the result depends on.
    settings: Json
    steps: list[Step]
    documents: dict[str, Json]
    warnings: list[str]
    companions: Companions = field(init=False)

    def __post_init__(self) -> None:
        self.companions = self.model.source.companions()
        self.warnings[:0] = audit.reading_notes(self.model)
        if left := self.companions.other_weights:
            self.warnings.append(f"not copied, as they are other weights: {listed(left)}")
        if left := self.companions.unreadable:
            self.warnings.append(
                f"not copied, as they are links, special files or unreadable: {listed(left)}"
            )
        names: set[str] = set()
        for tensor in (tensor for step in self.steps for tensor in step.target.tensors):
            if tensor.name in names:
                raise CheckpointError(f"the source already has a tensor named {tensor.name}")
            names.add(tensor.name)

    @property
    def dropped(self) -> list[str]:
        """Tensors that only served the source's format, and have no counterpart."""
        return [
            tensor.name
            for step in self.steps
            for tensor in (
                None if step.target.input_scale else step.source.input_scale,
                *step.source.extras,
            )
            if tensor
        ]


def plan_quantize(
    model: Model,
    form: Format,
    rule: str | None,
    dialect: Dialect,
    ignore: Sequence[str],
    dynamic_inputs: bool,
    servers_only: bool,
) -> Plan:
    warnings: list[str] = []
    decisions = selection.for_recipe(model, form, dialect, ignore, servers_only, warnings)
    steps = []
    for weight, chosen, reason in decisions:
        own_rule = rule if rule in RULES.get(chosen or form, ()) else _default_rule(chosen)
        scale_dtype = model.architecture.dtype or weight.data.dtype.name
        choice = Choice(own_rule or "", scale_dtype if scale_dtype in DENSE else "float32")
        target = _target(model, weight, chosen, dialect, input_scale=False)
        steps.append(Step(weight, target, choice, reason=reason))
    settings = {
        "command": "quantize",
        "recipe": form.name,
        "rule": rule or _default_rule(form),
        "dialect": dialect.name,
        "ignored tensors": [*ignore],
        "dynamic activations": dynamic_inputs,
        "loaders": "servers" if servers_only else "all",
    }
    documents = _documents(model, dialect, steps, dynamic_inputs, warnings)
    return Plan(model, settings, steps, documents, warnings)


def plan_convert(model: Model, dialect: Dialect, dynamic_inputs: bool, servers_only: bool) -> Plan:
    _require_quantized(model)
    warnings: list[str] = []
    decisions = selection.for_dialect(model, dialect, servers_only, warnings)
    calibrated = _is_calibrated(decisions)
    steps = []
    for weight, chosen, reason in decisions:
        target = _target(model, weight, chosen, dialect, input_scale=calibrated and chosen == NVFP4)
        is_binary = weight.format is not None and weight.format.scale == "e8m0"
        # With powers of two on both sides, only a scale that never saturates keeps every value.
        rule = "up" if is_binary and chosen not in (MXFP4, NVFP4) else _default_rule(chosen)
        choice = Choice(rule or "", model.architecture.dtype or "float32", pow2=is_binary)
        steps.append(Step(weight, target, choice, converts=True, reason=reason))
    if model.declaration and model.declaration.quantizes_inputs and not calibrated:
        if dialect is model.dialect and NVFP4 not in (chosen for _, chosen, _ in decisions):
            dynamic_inputs = True
        elif not dynamic_inputs and not dialect.always_quantizes_inputs:
            warnings.append(
                "the source has its activations quantized too, and the result only its weights; "
                "see --dynamic-activations"
            )
    settings = {
        "command": "convert",
        "dialect": dialect.name,
        "dynamic activations": dynamic_inputs,
    }
    warnings += audit.summary(audit.fused_scales(model))
    documents = _documents(model, dialect, steps, dynamic_inputs, warnings)
    return Plan(model, settings, steps, documents, warnings)


def plan_dequantize(model: Model, element: str | None) -> Plan:
    _require_quantized(model)
    steps = [
        Step(weight, _expanded(weight, element or "bfloat16")) for weight in model.weights.values()
    ]
    config = _without_quantization(model.source.config)
    if element:  # Or else a loader would round the values to the old type.
        config |= {key: element for key in ("dtype", "torch_dtype") if key in config}
    settings = {"command": "dequantize", "dtype": element}
    return Plan(model, settings, steps, {CONFIG: config} if config else {}, [])


def _default_rule(form: Format | None) -> str | None:
    return RULES[form][0] if form in RULES else None


def _require_quantized(model: Model) -> None:
    if not any(weight.format for weight in model.weights.values()):
        raise CheckpointError(
            f"{model.source.label} has no quantized weights; `ferrule quantize` makes them",
            code=Code.FAILED_PRECONDITION,
        )


def _is_calibrated(decisions: Sequence[Decision]) -> bool:
    """Whether NVFP4's input scales can be carried over: a config declares them for all or none."""
    weights = [weight for weight, form, _ in decisions if form == NVFP4]
    return bool(weights) and all(
        w.format == NVFP4
        and w.input_scale
        and w.input_scale.count == 1
        and w.input_scale.dtype.name in DENSE
        for w in weights
    )


def _target(
    model: Model, weight: Weight, form: Format | None, dialect: Dialect, *, input_scale: bool
) -> Weight:
    if form is None:
        return _expanded(weight, model.architecture.dtype or "bfloat16")
    return dialect.store(weight, form, input_scale=input_scale)


def _expanded(weight: Weight, element: str) -> Weight:
    if weight.format is None:
        return weight
    stored = Stored(weight.name, dtype(element), weight.dense_shape)
    return Weight.dense(stored, transposed=weight.transposed)


def _documents(
    model: Model, dialect: Dialect, steps: Sequence[Step], dynamic_inputs: bool, warnings: list[str]
) -> dict[str, Json]:
    targets = [step.target for step in steps]
    if dynamic_inputs:
        _require_dynamic_inputs(targets, dialect)
    contents = Contents(
        model.architecture,
        {weight.module: weight.format for weight in targets if weight.format},
        [
            weight.module
            for weight in targets
            if not weight.format and model.architecture.role(weight.name) is not Role.OTHER
        ],
        dynamic_inputs,
        any(weight.input_scale for weight in targets),
    )
    quantization = dialect.config(contents)
    before = model.source.quantization
    if before.get("kv_cache_scheme") or before.get("kv_cache_quant_algo"):
        if dialect is model.dialect and "kv_cache_scheme" in quantization:
            quantization["kv_cache_scheme"] = before.get("kv_cache_scheme")
        else:
            warnings.append(
                "the KV cache's scales are copied, but the new config does not use them"
            )
    config = {**_without_quantization(model.source.config), "quantization_config": quantization}
    return {**dialect.side_files(contents), CONFIG: config}


def _require_dynamic_inputs(targets: Sequence[Weight], dialect: Dialect) -> None:
    for weight in targets:
        form = weight.format
        if form and (form == NVFP4 or dialect.stacks_experts) and not weight.input_scale:
            raise CheckpointError(
                f"{form.name} in the {dialect.name} dialect has no dynamic activations"
                + (": their global scale needs calibration data" if form == NVFP4 else "")
            )
        if form and not dialect.fits_dynamic_inputs(weight.columns, form):
            raise CheckpointError(
                f"{weight.name} is {weight.columns} wide, and loaders need a multiple of "
                f"{form.block[1]} for dynamic activations; do without them, or use fp8-channel"
            )


def _without_quantization(config: Json) -> Json:
    return {
        key: _without_quantization(value)
        if key == "text_config" and isinstance(value, dict)
        else value
        for key, value in config.items()
        if key not in _CONFIG_KEYS
    }
