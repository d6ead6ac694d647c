"""Which weights get which format, and why the others get none."""

from __future__ import annotations

import fnmatch
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ferrule.checkpoint.dialects.base import Dialect
from ferrule.checkpoint.dialects.model import Model
from ferrule.checkpoint.dialects.patterns import exact_or_regex, parts_or_glob
from ferrule.checkpoint.loaders import TRANSFORMERS
from ferrule.checkpoint.model.families import Role, fused_group
from ferrule.checkpoint.model.weight import Weight
from ferrule.core.errors import CheckpointError, Code
from ferrule.quant.formats import Format

_IGNORED = "matches --ignore"
_SERVERS_ONLY = "--servers-only writes it all the same"


class Decision(NamedTuple):
    weight: Weight
    format: Format | None = None
    reason: str = ""


def for_recipe(
    model: Model,
    format: Format,
    dialect: Dialect,
    ignore: Sequence[str],
    servers_only: bool,
    warnings: list[str],
) -> list[Decision]:
    targets_transformers = model.architecture.family is not None and not servers_only
    ignored = _ignored(model, ignore, warnings)

    def decide(weight: Weight) -> Decision:
        if weight.name in ignored:
            return Decision(weight, None, _IGNORED)
        if reason := _misfit(model, weight, dialect):
            return Decision(weight, None, reason)
        if dialect.stacks_experts and weight.format is None:
            weight = Weight.dense(weight.data, transposed=True)
        chosen, reason = format, ""
        limitation = targets_transformers and TRANSFORMERS.weight_limitation(
            model.architecture, dialect, weight, format
        )
        if limitation:
            reason = f"{limitation.reason}; {_SERVERS_ONLY}"
            substitute = TRANSFORMERS.substitute(dialect, weight, format)
            if substitute is None or TRANSFORMERS.weight_limitation(
                model.architecture, dialect, weight, substitute
            ):
                return Decision(model.weights[weight.name], None, reason)
            chosen = substitute
        if not chosen.fits(weight.columns):
            reason = f"its width, {weight.columns}, is not a multiple of {chosen.block[1]}"
            return Decision(model.weights[weight.name], None, reason)
        return Decision(weight, chosen, reason)

    decisions = _keep_together([decide(weight) for weight in model.weights.values()], warnings)
    _require_some(model, decisions, f"can be quantized to {format.name}")
    return decisions


def for_dialect(
    model: Model, dialect: Dialect, servers_only: bool, warnings: list[str]
) -> list[Decision]:
    formats = {dialect.nearest(weight.format) for weight in model.weights.values() if weight.format}
    limited: list[str] = []

    def decide(weight: Weight) -> Decision:
        if weight.format is None:
            return Decision(weight)
        role = model.architecture.role(weight.name)
        if role.is_misread:
            return Decision(weight, None, role.value)
        is_matrix = len(weight.shape) == 2
        if (not weight.transposed) if dialect.stacks_experts else not is_matrix:
            holds = "gpt-oss's stacked experts" if dialect.stacks_experts else "single matrices"
            raise CheckpointError(
                f"the {dialect.name} dialect holds only {holds}, and {weight.name} has shape "
                f"{list(weight.dense_shape)}; `ferrule dequantize` gives a plain model"
            )
        is_mixed = len(formats) > 1 and not dialect.mixes_formats
        format = dialect.writes[0] if is_mixed else dialect.nearest(weight.format)
        if not format.fits(weight.columns):
            reason = f"its width, {weight.columns}, is not a multiple of {format.block[1]}"
            return Decision(weight, None, reason)
        limitation = model.architecture.family and TRANSFORMERS.weight_limitation(
            model.architecture, dialect, weight, format
        )
        if limitation and limitation.is_silent and not servers_only:
            raise CheckpointError(f"{weight.name}: {limitation.reason}; {_SERVERS_ONLY}")
        if limitation:
            limited.append(f"{weight.name}: {limitation.reason}")
        return Decision(weight, format)

    decisions = [decide(weight) for weight in model.weights.values()]
    _require_some(model, decisions, f"fits the {dialect.name} dialect")
    if limited:
        warnings.append(f"only servers can load {len(limited)} of the weights. {limited[0]}")
    return decisions


def _ignored(model: Model, patterns: Sequence[str], warnings: list[str]) -> set[str]:
    names: set[str] = set()
    for pattern in patterns:
        try:
            matches = _matcher(pattern)
            found = {w.name for w in model.weights.values() if any(map(matches, w.names))}
        except CheckpointError as error:
            raise CheckpointError(f"--ignore: {error}") from None
        if not found and pattern != "lm_head":  # Which is not stored where it is tied.
            warnings.append(f"--ignore {pattern} matches no tensor")
        names |= found
    return names


def _matcher(pattern: str) -> Callable[[str], bool]:
    if pattern.startswith("re:"):
        return exact_or_regex([pattern])
    by_parts = parts_or_glob([pattern])
    return lambda name: by_parts(name) or fnmatch.fnmatchcase(name, pattern)


def _misfit(model: Model, weight: Weight, dialect: Dialect) -> str:
    """Why no format suits a weight, or nothing."""
    architecture = model.architecture
    role = architecture.role(weight.name)
    is_gpt_oss = architecture.is_transposed_stack(weight.name)
    if role is Role.STACKED and is_gpt_oss:
        if not dialect.stacks_experts:
            return f"{role.value}, except with --recipe mxfp4 --dialect mxfp4"
    elif role is not Role.LINEAR:
        return str(role.value)
    elif dialect.stacks_experts:
        return f"the {dialect.name} dialect holds only gpt-oss's stacked experts"
    if not weight.has_values:
        return f"it is {weight.storage}, and not bfloat16, float16 or float32"
    return "" if weight.count else "it is empty"


def _keep_together(decisions: list[Decision], warnings: list[str]) -> list[Decision]:
    """Servers fuse some weights into one matrix, which must have one format."""
    left = {fused_group(d.weight.module): d for d in decisions if d.format is None}
    split = None
    for position, (weight, format, _) in enumerate(decisions):
        other = left.get(fused_group(weight.module)) if format else None
        if other and other.reason == _IGNORED:
            split = split or f"{weight.name} is quantized and {other.weight.name} is not"
        elif other and not weight.transposed:
            reason = f"vLLM fuses it with {other.weight.name}, which is unquantized"
            decisions[position] = Decision(weight, None, reason)
    if split:
        warnings.append(f"{split}: transformers loads that, but servers fuse the two")
    return decisions


def _require_some(model: Model, decisions: list[Decision], what: str) -> None:
    if any(decision.format for decision in decisions):
        return
    left = [d for d in decisions if d.reason and d.reason != Role.OTHER.value] or decisions
    example = ""
    if left:
        reason = Counter(decision.reason for decision in left).most_common(1)[0][0]
        example = f". {next(d.weight.name for d in left if d.reason == reason)}: {reason}"
    raise CheckpointError(
        f"no weight of {model.source.label} {what}{example}", code=Code.FAILED_PRECONDITION
    )
