"""Spends an average number of bits on keeping in FP8 the weights that matter most."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from ferrule.checkpoint.conversion.plan import Draft, usual_recipe
from ferrule.checkpoint.conversion.steps import Step
from ferrule.checkpoint.findings import pattern
from ferrule.checkpoint.model.families import loading_unit
from ferrule.core.errors import CheckpointError

_REASON = "--bits keeps it in FP8, as four bits would cost the output most here"
#: A budget that is missed by more bits than this gets a warning.
_UNSPENT = 0.25


class _Unit(NamedTuple):
    """Weights that must have one format."""

    #: In FP8.
    steps: list[Step]
    added_bits: int


class Budget:
    def __init__(self, draft: Draft, bits: float) -> None:
        self._draft, self._bits = draft, bits
        quantized = [step.target for step in draft.steps if step.target.format]
        self._count = sum(weight.count for weight in quantized)
        self._spent = sum(8 * weight.size for weight in quantized)
        self._units = _units(draft)
        # A number for each tensor does not keep NVFP4 from being 4.5 bits.
        parts = (part for w in quantized for part in (w.data, w.scale) if part and part.count > 1)
        least = sum(8 * part.size for part in parts) / self._count
        most = (self._spent + sum(unit.added_bits for unit in self._units)) / self._count
        if not self._units:
            raise CheckpointError(
                "--bits has no weight to choose a format for: none gets four bits, "
                "other than by --recipe-for"
            )
        if not least <= bits <= _rounded_up(most):
            raise CheckpointError(
                f"--bits {bits:g} is out of range: with their scales, the quantized weights take "
                f"from {_rounded_up(least):g} bits in {draft.settings['recipe']} to "
                f"{_rounded_up(most):g} in FP8"
            )

    @property
    def most_bytes(self) -> int:
        """What the choice can add to the result."""
        return max(math.floor(self._bits * self._count) - self._spent, 0) // 8

    def spend(self, costs: Mapping[str, float]) -> Draft:
        """Widens first what costs the output most for each added bit.

        Weights that have no cost never ran, and are not worth more bits.
        """

        def worth(unit: _Unit) -> float:
            cost = sum(costs.get(step.source.name, 0.0) for step in unit.steps)
            return math.inf if math.isnan(cost) else cost / unit.added_bits

        chosen: dict[str, Step] = {}
        left, passed = 8 * self.most_bytes, []
        ran = (unit for unit in self._units if any(s.source.name in costs for s in unit.steps))
        for unit in sorted(ran, key=worth, reverse=True):
            if unit.added_bits <= left:
                left -= unit.added_bits
                chosen |= {step.source.name: step for step in unit.steps}
            else:
                passed.append(unit)
        draft = self._draft
        warnings = [*draft.warnings]
        if passed and left > _UNSPENT * self._count:
            unit = min(passed, key=lambda unit: unit.added_bits)
            warnings.append(self._unspent(unit, left))
        steps = [chosen.get(step.source.name, step) for step in draft.steps]
        return draft._replace(steps=steps, warnings=warnings)

    def _unspent(self, unit: _Unit, left: int) -> str:
        first, *others = unit.steps
        name = pattern(first.source.name)
        group = f", with the {len(others):,} weights that share its format," if others else ""
        text = (
            f"--bits {self._bits:g} leaves {left / self._count:.2f} bits unspent, as {name}{group} "
            f"would take {unit.added_bits / self._count:.2f} more in FP8"
        )
        if len({loading_unit(step.source.module) for step in unit.steps}) > 1:
            text += "; with --for vllm, each layer has its own format"
        return text


def average_bits(steps: Sequence[Step]) -> float | None:
    """For each value of the quantized weights, with all their scales."""
    quantized = [step.target for step in steps if step.target.format]
    count = sum(weight.count for weight in quantized)
    return 8 * sum(weight.size for weight in quantized) / count if count else None


def _units(draft: Draft) -> list[_Unit]:
    architecture, dialect, format = draft.model.architecture, draft.dialect, draft.dialect.wider
    assert format is not None
    groups: dict[str, list[Step]] = defaultdict(list)
    for step in draft.steps:
        if step.target.format:
            module = step.source.module
            names = (each.shared_format(architecture, module) for each in draft.audience.primary)
            groups[next(filter(None, names), loading_unit(module))].append(step)

    def is_free(step: Step) -> bool:
        own = step.target.format
        return bool(own and own.is_packed) and step.source.name not in draft.singled_out

    def widened(step: Step) -> Step:
        target = dialect.store(step.source, format, input_scale=dialect.needs_input_scale(format))
        recipe = usual_recipe(draft.model, step.source, format, None)
        return replace(step, target=target, recipe=recipe, reason=_REASON, input_scale=None)

    units = []
    for group in groups.values():
        if all(map(is_free, group)):
            wide = [*map(widened, group)]
            added = sum(step.target.size for step in wide) - sum(s.target.size for s in group)
            units.append(_Unit(wide, 8 * max(added, 1)))
    return units


def _rounded_up(bits: float) -> float:
    return math.ceil(bits * 100 - 1e-9) / 100
