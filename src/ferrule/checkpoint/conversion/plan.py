"""Decides what becomes of each tensor, from the headers alone."""

from __future__ import annotations

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ferrule.checkpoint.checking import metadata
from ferrule.checkpoint.checking.loaders import stored_global_scales, unshared_scales
from ferrule.checkpoint.conversion import input_scales, selection, stacking
from ferrule.checkpoint.conversion.audience import Audience
from ferrule.checkpoint.conversion.defaults import converter_recipe, default_rule, lossless_recipe
from ferrule.checkpoint.conversion.steps import Step
from ferrule.checkpoint.dialects import kv_cache, libraries
from ferrule.checkpoint.dialects.base import Contents, Dialect
from ferrule.checkpoint.dialects.model import Model
from ferrule.checkpoint.files.companions import CONFIG, Companions
from ferrule.checkpoint.files.json_io import Json
from ferrule.checkpoint.findings import listed
from ferrule.checkpoint.loaders import VLLM
from ferrule.checkpoint.loaders.base import Description
from ferrule.checkpoint.loaders.transformers import with_loading_hints
from ferrule.checkpoint.model.families import Role
from ferrule.checkpoint.model.weight import Weight
from ferrule.core.dtypes import DType
from ferrule.core.errors import CheckpointError, Code
from ferrule.quant.formats import E8M0, FLOAT32, FLOAT_TYPES, FP8, NVFP4, Format
from ferrule.quant.recipes import Recipe


@dataclass
class Plan:
    model: Model
    #: The arguments that the result depends on.
    settings: Json
    steps: list[Step]
    documents: dict[str, Json]
    warnings: list[str]
    #: The names of the loaders that load the result.
    loads_in: tuple[str, ...] = ()
    #: Tensors of the source that have no step.
    omitted: Sequence[str] = ()
    companions: Companions = field(init=False)

    def __post_init__(self) -> None:
        self.companions = self.model.source.companions()
        is_quantized = any(step.target.format for step in self.steps)
        if is_quantized:
            libraries.require_whole_model(self.model)
        self.warnings += libraries.result_warnings(self.model, is_quantized=is_quantized)
        self.warnings[:0] = metadata.reading_notes(self.model)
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
        names = [
            tensor.name
            for step in self.steps
            for tensor in (
                None if step.target.input_scale else step.source.input_scale,
                *step.source.extras,
            )
            if tensor
        ]
        # The experts of a stack share its tensors.
        return [
            *dict.fromkeys([*names, *self.omitted, *(marker.name for marker in self.model.markers)])
        ]


class Draft(NamedTuple):
    """A plan that has no config yet, so that its steps can still change."""

    model: Model
    settings: Json
    steps: list[Step]
    warnings: list[str]
    dialect: Dialect
    dynamic_inputs: bool
    audience: Audience
    #: The weights whose format the user chose by name.
    singled_out: Set[str] = frozenset()
    #: The modules that have dynamic inputs in the source, and keep them.
    kept: Set[str] = frozenset()
    is_calibrated: bool = False
    #: Whether the steps have new scales for an FP8 KV cache.
    fp8_cache: bool = False


def draft_quantize(
    model: Model,
    format: Format,
    rule: str | None,
    recipe: Recipe | None,
    formats_for: Mapping[str, Format],
    dialect: Dialect | None,
    ignore: Sequence[str],
    dynamic_inputs: bool,
    audience: Audience,
) -> Draft:
    """Weights that get `format` take `recipe` as it is, or without one the converter's."""
    warnings: list[str] = []
    if dialect is None:
        dialect = stacking.best_dialect(
            model, format, formats_for, ignore, dynamic_inputs, warnings
        )
    model, audience = stacking.unstacked(model), audience.of(model, dialect)
    decisions = selection.for_recipe(
        model, format, formats_for, dialect, ignore, audience, warnings
    )
    steps = []
    for weight, chosen, reason, _ in decisions:
        own = recipe if chosen == format else None
        if chosen and not own:
            own = usual_recipe(model, weight, chosen, rule)
        target = _target(model, weight, chosen, dialect, input_scale=False)
        steps.append(Step(weight, target, own, reason=reason))
    steps = stacking.keep_stacks(steps, model.architecture, dialect)
    if recipe:
        warnings += _rounded_scales(recipe, model.architecture.dtype)
    settings = {
        "command": "quantize",
        "recipe": format.name,
        "rule": rule or default_rule(format),
        "options of the recipe": recipe and repr(recipe),
        "dialect": dialect.name,
        "ignored tensors": [*ignore],
        "dynamic activations": dynamic_inputs,
        "recipes for patterns": [[pattern, own.name] for pattern, own in formats_for.items()],
        "loaders": audience.label,
    }
    named = selection.singled_out(model, formats_for)
    return Draft(model, settings, steps, warnings, dialect, dynamic_inputs, audience, named)


def usual_recipe(model: Model, weight: Weight, format: Format, rule: str | None) -> Recipe:
    scale_dtype = model.architecture.dtype or weight.data.dtype
    return converter_recipe(format, rule, scale_dtype if scale_dtype in FLOAT_TYPES else FLOAT32)


def plan_convert(model: Model, dialect: Dialect, dynamic_inputs: bool, audience: Audience) -> Plan:
    _require_quantized(model)
    warnings: list[str] = []
    model, audience = stacking.unstacked(model), audience.of(model, dialect)
    decisions = selection.for_dialect(model, dialect)
    calibrated = input_scales.carried_formats(model, decisions, dynamic_inputs)
    steps = []
    for weight, chosen, reason, _ in decisions:
        target = _target(model, weight, chosen, dialect, input_scale=chosen in calibrated)
        recipe = None
        if chosen and not chosen.is_packed and weight.format and weight.format.scale is E8M0:
            recipe = lossless_recipe(chosen)
        elif chosen:
            recipe = converter_recipe(chosen, None, model.architecture.dtype or FLOAT32)
        steps.append(Step(weight, target, recipe, converts=True, reason=reason))
    steps = stacking.keep_stacks(steps, model.architecture, dialect)
    had_inputs = _with_quantized_inputs(model, steps)
    uncalibrated = [step.target for step in had_inputs if not step.target.input_scale]
    kept = {w.module for w in uncalibrated if dialect is model.dialect and w.format != NVFP4}
    if kept and len(kept) == sum(step.target.format is not None for step in steps):
        dynamic_inputs = True
    served = kept | _required_inputs(uncalibrated, dialect, audience).keys()
    if len(served) < len(uncalibrated) and not (dynamic_inputs or dialect.always_quantizes_inputs):
        warnings.append(
            "the source has its activations quantized too, and the result only its weights; "
            "see --dynamic-activations"
        )
    settings = {
        "command": "convert",
        "dialect": dialect.name,
        "dynamic activations": dynamic_inputs,
        "loaders": audience.label,
    }
    warnings += input_scales.loss_warnings(steps)
    draft = Draft(model, settings, steps, warnings, dialect, dynamic_inputs, audience, kept=kept)
    plan = declared(draft)
    if VLLM in audience.everyone:
        merged = (step.source for step in plan.steps if step.shares_scale)
        plan.warnings += metadata.summary(unshared_scales(merged))
    return plan


def plan_dequantize(model: Model, element: DType | None) -> Plan:
    _require_quantized(model)
    omitted = kv_cache.scale_names(model)
    steps = [Step(w, w.expanded(element)) for w in model.weights.values() if w.name not in omitted]
    warnings: list[str] = []
    steps = stacking.restack(steps, model.architecture, warnings)
    documents = model.source.configs(None)
    config = documents.get(CONFIG, {})
    if element:  # Or else a loader would round the values to the old type.
        config |= {key: element.name for key in ("dtype", "torch_dtype") if key in config}
    settings = {"command": "dequantize", "dtype": element and element.name}
    return Plan(model, settings, steps, documents, warnings, omitted=omitted)


def declared(draft: Draft) -> Plan:
    """Completes a plan with its config, and with the loaders' verdict on the whole."""
    model, dialect, audience = draft.model, draft.dialect, draft.audience
    dynamic_inputs, kept = draft.dynamic_inputs, draft.kept
    plan = Plan(model, draft.settings, [*draft.steps], {}, [*draft.warnings])
    if draft.fp8_cache:
        written = {step.target.name for step in plan.steps}
        plan.omitted = [
            s.weight.name for s in kv_cache.scales(model) if s.weight.name not in written
        ]
    targets = [step.target for step in plan.steps if not step.is_new]
    global_scales, made_for = _global_scales(plan.steps), libraries.arranged_for(model)

    def declare(required: Set[str]) -> tuple[dict[str, Json], Description, list[str]]:
        notes: list[str] = []
        documents = _documents(draft, required | kept, notes)
        config = documents[CONFIG]["quantization_config"]
        result = Description(
            model.architecture, dialect, targets, config, dynamic_inputs, global_scales, made_for
        )
        return documents, result, notes

    others = [] if dynamic_inputs else [w for w in targets if w.module not in kept]
    required = _required_inputs(others, dialect, audience)
    plan.documents, result, notes = declare(required.keys())
    if required and any(any(loader.limitations(result)) for loader in audience.secondary):
        required = {}  # That loader fails anyway, so that nothing would be gained.
        plan.documents, result, notes = declare(required.keys())
    plan.warnings += notes
    if required:
        module, title = next(iter(required.items()))
        plan.warnings.append(
            f"{title} will quantize the activations of {len(required):,} layers too, such as "
            f"{module}, as it has no weight-only form of them; --for transformers declares none"
        )
    if static := [
        w.module for w in others if w.format == FP8 and draft.is_calibrated and w.input_scale
    ]:
        plan.warnings.append(
            f"servers will quantize the activations of {len(static):,} FP8 layers too, such as "
            f"{static[0]}, as the {dialect.name} dialect has no weight-only form of them"
        )
    reasons = {step.target.name: step.reason for step in plan.steps}
    plan.loads_in = audience.judge(result, reasons, plan.warnings)
    has_inputs = dialect.has_quantized_inputs(result.config)
    for position, step in enumerate(plan.steps):
        # With quantized inputs, vLLM requantizes fused weights to the largest of their scales.
        if step.target.format == FP8 and has_inputs(step.target.module):
            plan.steps[position] = replace(step, shares_scale=True)
    return plan


def _global_scales(steps: Sequence[Step]) -> dict[str, float | Format | None]:
    """`convert` keeps the source's. Where it makes new ones, weights of one format share them."""
    converted = [step.source for step in steps if step.converts and step.target.global_scale]
    return {weight.name: weight.format for weight in converted} | stored_global_scales(converted)


def _with_quantized_inputs(model: Model, steps: Sequence[Step]) -> list[Step]:
    """The steps that keep a weight quantized whose activations the source quantizes."""
    if not (model.dialect and model.declaration and model.declaration.quantizes_inputs):
        return []
    has_inputs = model.dialect.has_quantized_inputs(model.source.quantization)
    return [step for step in steps if step.target.format and has_inputs(step.source.module)]


def _required_inputs(
    targets: Sequence[Weight], dialect: Dialect, audience: Audience
) -> dict[str, str]:
    """The modules that a loader takes only with dynamic inputs, each with that loader's title."""
    return {
        weight.module: loader.title
        for loader in audience.everyone
        for weight in targets
        if weight.format
        and not weight.input_scale
        and loader.needs_dynamic_inputs(dialect, weight.module, weight.format)
        and dialect.fits_dynamic_inputs(weight.columns, weight.format)
    }


def _rounded_scales(recipe: Recipe, model_dtype: DType | None) -> list[str]:
    survives = recipe._rule.pow2 or model_dtype in (None, FLOAT32, recipe._rule.scale_dtype)
    if recipe._format.scale is not FLOAT32 or survives:
        return []
    return [
        f"transformers rounds these scales to the model's {model_dtype}, which adds to the error; "
        f"give the recipe scale_dtype={str(model_dtype)!r}, or pass its name"
    ]


def _require_quantized(model: Model) -> None:
    if not any(weight.format for weight in model.weights.values()):
        raise CheckpointError(
            f"{model.source.label} has no quantized weights; `ferrule quantize` makes them",
            code=Code.FAILED_PRECONDITION,
        )


def _target(
    model: Model, weight: Weight, format: Format | None, dialect: Dialect, *, input_scale: bool
) -> Weight:
    if format is None:
        return kv_cache.renamed(weight.expanded(model.architecture.dtype), model, dialect)
    return dialect.store(weight, format, input_scale=input_scale)


def _documents(draft: Draft, required_inputs: Set[str], warnings: list[str]) -> dict[str, Json]:
    model, dialect, dynamic_inputs = draft.model, draft.dialect, draft.dynamic_inputs
    targets = [step.target for step in draft.steps if not step.is_new]
    if dynamic_inputs:
        _require_dynamic_inputs(targets, dialect, is_calibrated=draft.is_calibrated)
    roles = {w.module: model.architecture.role(w.name) for w in targets if not w.format}
    contents = Contents(
        model.architecture,
        {weight.module: weight.format for weight in targets if weight.format},
        [module for module, role in roles.items() if role is not Role.OTHER],
        dynamic_inputs,
        {weight.module for weight in targets if weight.format and weight.input_scale},
        required_inputs,
        [module for module, role in roles.items() if role is Role.STACKED],
    )
    quantization = dialect.config(with_loading_hints(contents))
    side_files = dialect.side_files(contents)
    if draft.fp8_cache:
        kv_cache.declare_fp8(dialect, quantization, side_files)
    else:
        warnings += kv_cache.declare(model, dialect, quantization, side_files)
    return {**side_files, **model.source.configs(quantization)}


def _require_dynamic_inputs(
    targets: Sequence[Weight], dialect: Dialect, *, is_calibrated: bool
) -> None:
    for weight in targets:
        format = weight.format
        if format == NVFP4 and not (weight.input_scale or is_calibrated):
            raise CheckpointError(
                f"nvfp4 in the {dialect.name} dialect has no dynamic activations without "
                "calibration data for their global scale; `ferrule quantize --calibrate` finds it"
            )
        if format and dialect.stacks_experts:
            raise CheckpointError(
                f"{format.name} in the {dialect.name} dialect has no dynamic activations"
            )
        if format and not dialect.fits_dynamic_inputs(weight.columns, format):
            raise CheckpointError(
                f"{weight.name} is {weight.columns} wide, and loaders need a multiple of "
                f"{format.block[1]} for dynamic activations; do without them, or use fp8-channel"
            )
