"""Faults in the calibrated scales of layers' inputs and of the KV cache."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from ferrule.checkpoint.dialects import DEFAULT_DIALECT, kv_cache
from ferrule.checkpoint.dialects.model import Model
from ferrule.checkpoint.files.io import Array, read_whole
from ferrule.checkpoint.files.safetensors import TensorInfo
from ferrule.checkpoint.findings import Finding, Severity, pattern, spelled
from ferrule.checkpoint.model.families import fused_group
from ferrule.checkpoint.model.weight import Weight
from ferrule.core.memory import RawArray
from ferrule.quant.formats import FLOAT_TYPES

# A scale within these bounds has a reciprocal that is a normal float32.
_SMALLEST, _LARGEST = 2.0**-126, 2.0**126
# Outliers among activations reach tens of thousands. An inverted NVFP4 scale turns an amax of a
# into 2688^2 / a, so that only some inverted scales can be told from a large amax.
_IMPLAUSIBLE = 2.0**17


def all_findings(model: Model) -> list[Finding]:
    return [*_inputs(model), *_cache(model)]


def is_sound(scale: TensorInfo) -> bool:
    """Whether it and its reciprocal are positive and finite."""
    return _fault(scale, _read(scale)) is None


def _read(scale: TensorInfo) -> Array | None:
    if scale.dtype not in FLOAT_TYPES or not scale.count:
        return None
    return RawArray.from_bytes(read_whole(scale), scale.dtype).to_float32()


def _fault(scale: TensorInfo, numbers: Array | None) -> Finding | None:
    if numbers is None:
        message = f"is {scale.dtype} of shape {list(scale.shape)}, and must hold a float"
        return Finding("error", "scale", scale.name, message)
    for number in numbers.tolist():
        if not _SMALLEST <= number <= _LARGEST:
            needs = (
                "have a finite reciprocal" if 0 < number < math.inf else "be positive and finite"
            )
            return Finding("error", "scale", scale.name, f"is {spelled(number)}, and must {needs}")
    return None


def _inputs(model: Model) -> Iterator[Finding]:
    firsts: dict[str, tuple[str, float]] = {}
    for weight in model.weights.values():
        scale = weight.input_scale
        if scale is None:
            if (
                weight.format
                and model.declaration
                and model.declaration.has_static_inputs(weight.module)
            ):
                yield _missing(weight)
            continue
        numbers = _read(scale)
        if fault := _fault(scale, numbers):
            yield fault
            continue
        assert numbers is not None
        largest = _amax(weight, numbers)
        name, expected = firsts.setdefault(fused_group(weight.module), (scale.name, largest))
        if largest > _IMPLAUSIBLE:
            message = f"looks inverted: it is the scale of inputs as large as {largest:.3g}"
            yield Finding("warning", "scale", scale.name, message)
        elif not math.isclose(largest, expected, rel_tol=0.01):
            message = f"differs from {name}, but servers fuse the two layers and keep one of them"
            yield Finding("warning", "fused", scale.name, message)


def _missing(weight: Weight) -> Finding:
    name = "input_global_scale" if weight.input_divides else "input_scale"
    message = f"has no {name}, but the config quantizes its inputs with a calibrated scale"
    return Finding("error", "scale", weight.name, message)


def _amax(weight: Weight, scales: Array) -> float:
    """The largest input that they were calibrated for."""
    return weight.largest_input_code * float(np.max(1 / scales if weight.input_divides else scales))


def _cache(model: Model) -> Iterator[Finding]:
    kinds: dict[str, set[str]] = defaultdict(set)
    for weight, attention, kind in kv_cache.scales(model):
        kinds[attention].update(kind)
        if fault := _fault(weight.data, _read(weight.data)):
            yield fault
    for attention, found in kinds.items():
        if len(absent := {"k", "v"} - found) == 1:
            message = f"has no {absent.pop()}_scale, so only half of its KV cache is calibrated"
            yield Finding("error", "scale", attention, message)
    if not kv_cache.is_declared(model):
        return
    # Without any scales a cache is cast to FP8 as it is, which ModelOpt does on purpose.
    if not kinds and model.dialect and model.dialect.name == DEFAULT_DIALECT:
        message = "the config has a kv_cache_scheme, but there is no k_scale or v_scale"
        yield Finding("error", "scale", "", message)
    calibrated = {*map(pattern, kinds)}
    for name in model.weights:
        attention = name.removesuffix(".k_proj.weight")
        if attention != name and attention not in kinds and pattern(attention) in calibrated:
            message = "has no k_scale and v_scale, unlike other layers"
            severity: Severity = "warning" if model.is_draft_layer(attention) else "error"
            yield Finding(severity, "scale", attention, message)
