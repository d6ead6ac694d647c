"""Which weights get which format, and why the others get none."""

from __future__ import annotations

import fnmatch
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from ferrule.checkpoint.conversion.audience import Audience
from ferrule.checkpoint.dialects.base import Dialect
from ferrule.checkpoint.dialects.model import Model
from ferrule.checkpoint.dialects.patterns import exact_or_regex, parts_or_glob
from ferrule.checkpoint.model.families import Role, fused_group, is_expert
from ferrule.checkpoint.model.weight import Weight
from ferrule.core.errors import CheckpointError, Code
from ferrule.quant.formats import Format

_IGNORED = "matches --ignore"
#: The share of the quantized values that may stay unquantized for a secondary loader's sake.
_NEGLIGIBLE = 0.05


class Decision(NamedTuple):
    weight: Weight
    format: Format | None = None
    reason: str = ""
    #: The format that the user asked it to have, if any suits it.
    asked: Format | None = None


def for_recipe(
    model: Model,
    format: Format,
    formats_for: Mapping[str, Format],
    dialect: Dialect,
    ignore: Sequence[str],
    audience: Audience,
    warnings: list[str],
) -> list[Decision]:
    """Of the patterns in `formats_for` that match a weight, the last one counts."""
    ignored = ignored_names(model, ignore, warnings)
    matches = {p: _matching(model, "--recipe-for", p, warnings) for p in formats_for}
    own_formats = {name: own for p, own in formats_for.items() for name in matches[p]}

    def decide(weight: Weight, asked: Format) -> Decision:
        if weight.name in ignored:
            return Decision(weight, None, _IGNORED)
        if reason := _skip_reason(model, weight, dialect):
            return Decision(weight, None, reason)
        if dialect.stacks_experts and weight.format is None:
            weight = Weight.dense(weight.data, transposed=True)
        chosen, reason = _loadable(model, dialect, audience, weight, asked)
        if chosen and not chosen.fits(weight.columns):
            reason = f"its width, {weight.columns}, is not a multiple of {chosen.block[1]}"
            chosen = None
        return Decision(weight if chosen else model.weights[weight.name], chosen, reason, asked)

    decisions = [decide(w, own_formats.get(w.name, format)) for w in model.weights.values()]
    decisions = _keep_together(decisions, format, audience, warnings)
    decisions = _skip_small_weights(model, dialect, decisions, format, audience)
    _require_some(model, decisions, f"can be quantized to {format.name}")
    warnings += _unused_pattern_warnings(matches, decisions)
    warnings += _outcome_warnings(decisions)
    return decisions


def singled_out(model: Model, patterns: Iterable[str]) -> set[str]:
    return {name for p in patterns for name in _matching(model, "--recipe-for", p, [])}


def ignored_names(model: Model, patterns: Sequence[str], warnings: list[str]) -> set[str]:
    # A tied lm_head is not stored, and stays unquantized as the user wants.
    return {
        name
        for pattern in patterns
        for name in _matching(model, "--ignore", pattern, [] if pattern == "lm_head" else warnings)
    }


def for_dialect(model: Model, dialect: Dialect) -> list[Decision]:
    formats = {dialect.nearest(weight.format) for weight in model.weights.values() if weight.format}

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
        return Decision(weight, format)

    decisions = [decide(weight) for weight in model.weights.values()]
    _require_some(model, decisions, f"fits the {dialect.name} dialect")
    return decisions


def _matching(model: Model, flag: str, pattern: str, warnings: list[str]) -> set[str]:
    try:
        matches = matcher(pattern)
        found = {w.name for w in model.weights.values() if any(map(matches, w.names))}
    except CheckpointError as error:
        raise CheckpointError(f"{flag}: {error}") from None
    if not found:
        warnings.append(f"{flag} {pattern} matches no tensor")
    return found


def matcher(pattern: str) -> Callable[[str], bool]:
    if pattern.startswith("re:"):
        return exact_or_regex([pattern])
    by_parts = parts_or_glob([pattern])
    return lambda name: by_parts(name) or fnmatch.fnmatchcase(name, pattern)


def _skip_reason(model: Model, weight: Weight, dialect: Dialect) -> str:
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


def _loadable(
    model: Model, dialect: Dialect, audience: Audience, weight: Weight, format: Format
) -> tuple[Format | None, str]:
    """The nearest format that the primary loaders take, and why it is not `format`."""
    reason = ""
    for loader in audience.primary:
        if found := loader.weight_limitation(model.architecture, dialect, weight, format):
            reason = f"{found.reason}; {audience.advice(loader)}"
            substitute = loader.substitute(model.architecture, dialect, weight, format)
            if substitute is None or loader.weight_limitation(
                model.architecture, dialect, weight, substitute
            ):
                return None, reason
            format = substitute
    return format, reason


def _keep_together(
    decisions: list[Decision], usual: Format, audience: Audience, warnings: list[str]
) -> list[Decision]:
    """Weights that a server fuses all follow the one that differs from the recipe."""
    if audience.is_named and not any(loader.fuses for loader in audience.primary):
        return decisions
    groups: dict[str, list[Decision]] = defaultdict(list)
    for decision in decisions:
        if len(decision.weight.shape) == 2:
            groups[fused_group(decision.weight.module)].append(decision)
    followers, example = {}, ""
    for group in groups.values():
        if all(decision.format == group[0].format for decision in group):
            continue
        leader = max(group, key=lambda decision: _precedence(decision.format, usual))
        storage = leader.format.name if leader.format else "unquantized"
        reason = f"vLLM fuses it with {leader.weight.name}, which is {storage}"
        for decision in group:
            if decision.format != leader.format:
                name = decision.weight.name
                followers[name] = decision._replace(format=leader.format, reason=reason)
                if leader.reason == _IGNORED:
                    example = example or f"{name} stays unquantized too, as {reason}"
    if example:
        warnings.append(f"{example}; --for transformers ignores only what matches")
    return [followers.get(decision.weight.name, decision) for decision in decisions]


def _precedence(format: Format | None, usual: Format) -> tuple[bool, bool, int]:
    return format is None, format != usual, format.element.bits if format else 0


def _skip_small_weights(
    model: Model, dialect: Dialect, decisions: list[Decision], usual: Format, audience: Audience
) -> list[Decision]:
    """Leaves a few small weights unquantized, if they alone keep a secondary loader out."""
    for loader in audience.secondary:
        reasons = {
            weight.name: f"{found.reason}; {audience.advice(loader)}"
            for weight, format, _, _ in decisions
            if format
            and (found := loader.weight_limitation(model.architecture, dialect, weight, format))
        }
        if not reasons or any(map(is_expert, reasons)):
            continue
        skipped = [
            d._replace(format=None, reason=reasons[d.weight.name])
            if d.weight.name in reasons
            else d
            for d in decisions
        ]
        skipped = _keep_together(skipped, usual, audience, [])
        if _quantized_count(skipped) >= (1 - _NEGLIGIBLE) * _quantized_count(decisions):
            decisions = skipped
    return decisions


def _quantized_count(decisions: Sequence[Decision]) -> int:
    return sum(decision.weight.count for decision in decisions if decision.format)


def _unused_pattern_warnings(
    matches: Mapping[str, set[str]], decisions: Sequence[Decision]
) -> Iterator[str]:
    for pattern, names in matches.items():
        matched = [decision for decision in decisions if decision.weight.name in names]
        if matched and not any(decision.format for decision in matched):
            largest = max(matched, key=lambda decision: decision.weight.count)
            yield (
                f"--recipe-for {pattern} has no effect, as all that it matches stays unquantized. "
                f"{largest.weight.name}: {largest.reason}"
            )


def _outcome_warnings(decisions: Sequence[Decision]) -> Iterator[str]:
    changes: dict[tuple[str, str], list[Decision]] = defaultdict(list)
    for decision in decisions:
        if decision.format and decision.asked and decision.format != decision.asked:
            changes[decision.format.name, decision.asked.name].append(decision)
    for (given, asked), changed in changes.items():
        kind = "experts' weights" if all(is_expert(d.weight.module) for d in changed) else "weights"
        yield (
            f"{len(changed):,} {kind} get {given} and not {asked}, such as "
            f"{changed[0].weight.name}: {changed[0].reason}"
        )
    left = [decision for decision in decisions if decision.format is None]
    share = sum(d.weight.count for d in left) / sum(d.weight.count for d in decisions)
    if share > 0.5:
        largest = max(left, key=lambda decision: decision.weight.count)
        yield (
            f"{share:.0%} of the parameters stay unquantized. "
            f"The largest is {largest.weight.name}: {largest.reason}"
        )
    if expanded := [d.weight for d in left if d.weight.format and d.reason == _IGNORED]:
        yield (
            f"--ignore expands {len(expanded):,} weights that are quantized in the source, such "
            f"as {expanded[0].name} ({expanded[0].storage}); it does not keep their format"
        )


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
