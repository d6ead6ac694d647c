"""The job that calibrates before it writes."""

from __future__ import annotations

import importlib
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ferrule.checkpoint.checking.sources import value_warnings
from ferrule.checkpoint.conversion import static_scales
from ferrule.checkpoint.conversion.budget import Budget
from ferrule.checkpoint.conversion.calibration import TOKENS, Calibration, Calibrator, Store, stage
from ferrule.checkpoint.conversion.defaults import NAMED_FORMATS
from ferrule.checkpoint.conversion.plan import Draft, Plan, declared
from ferrule.checkpoint.conversion.steps import Step
from ferrule.checkpoint.conversion.writer import Writer, file_names
from ferrule.checkpoint.dialects import DEFAULT_DIALECT, kv_cache
from ferrule.checkpoint.dialects.base import Dialect
from ferrule.checkpoint.dialects.model import Model
from ferrule.checkpoint.files.source import Location
from ferrule.checkpoint.files.staging import Staging
from ferrule.checkpoint.findings import listed
from ferrule.checkpoint.parallel.coordinator import Coordinator
from ferrule.checkpoint.parallel.workers import Progress
from ferrule.core import extras
from ferrule.core.errors import CheckpointError
from ferrule.quant.formats import Format

_UNKNOWN = "calibration did not reach it"


def asked(
    format: Format,
    dialect: Dialect,
    *,
    calibrate: bool,
    text: Location | None,
    tokens: int | None,
    bits: float | None,
    kv_cache: str | None,
    trust_remote_code: bool,
    dynamic_activations: bool,
    distributed: bool,
) -> Calibration | None:
    """Refuses the options that are wrong whatever the files hold."""
    if not calibrate:
        given = {
            "--text": text,
            "--tokens": tokens,
            "--bits": bits,
            "--kv-cache": kv_cache,
            "--trust-remote-code": trust_remote_code or None,
        }
        for flag, value in given.items():
            if value is not None:
                raise CheckpointError(f"{flag} needs --calibrate, which runs the model")
        return None
    if distributed:
        raise CheckpointError(
            "--calibrate runs in one process, as each layer needs the one before it; "
            "start it without torchrun, and without distributed=True"
        )
    if tokens is not None and (type(tokens) is not int or tokens < 1):
        raise CheckpointError(f"--tokens must be a whole number of 1 or more, but is {tokens!r}")
    if kv_cache not in (None, "fp8"):
        raise CheckpointError(f"--kv-cache takes fp8, and not {kv_cache!r}")
    if kv_cache and not dialect.holds_cache_scales:
        raise CheckpointError(
            f"--kv-cache needs the {DEFAULT_DIALECT} or modelopt dialect, and not {dialect.name}"
        )
    if bits is not None:
        _require_budget(format, dialect, bits)
    path = None if text is None else Path(os.fspath(text)).expanduser()
    return Calibration(
        path, tokens or TOKENS, bool(kv_cache), dynamic_activations, trust_remote_code
    )


def _require_budget(format: Format, dialect: Dialect, bits: float) -> None:
    if not format.is_packed:
        raise CheckpointError(
            f"--bits keeps some weights of a four-bit recipe in FP8, and {format.name} is FP8 "
            "already; use --recipe nvfp4 or mxfp4"
        )
    if dialect.wider is None:
        raise CheckpointError(
            f"--bits mixes FP4 and FP8, which the {dialect.name} dialect cannot; "
            f"use --dialect {DEFAULT_DIALECT}"
        )
    if isinstance(bits, bool) or not isinstance(bits, (int, float)) or not 4 < bits < 9:
        raise CheckpointError(
            f"--bits {bits!r} is out of range: with their scales, mxfp4 takes 4.25 bits, "
            "nvfp4 4.5, and FP8 about 8"
        )


class Job:
    """Making one makes every check that needs no run of the model."""

    def __init__(self, draft: Draft, calibration: Calibration, bits: float | None) -> None:
        model = draft.model
        self._calibration = calibration
        draft = draft._replace(warnings=[*draft.warnings], is_calibrated=True)
        self._draft = draft
        self._budget = None
        if bits is not None:
            _require_budget(NAMED_FORMATS[draft.settings["recipe"]], draft.dialect, bits)
            sized = self._with_guessed_inputs(draft)._replace(warnings=draft.warnings)
            self._budget = Budget(sized, bits)
        if calibration.kv_cache:
            kv_cache.require_calibratable(model, draft.dialect)
        self._calibrator = _calibrator(model, calibration)
        draft.warnings.extend(self._calibrator.warnings)
        draft.settings.update(
            {
                "calibrated": True,
                "calibration text": self._calibrator.text_digest,
                "calibration tokens": calibration.tokens,
                "bits": bits,
                "kv cache": "fp8" if calibration.kv_cache else None,
            }
        )
        if self._budget:  # A mix that a loader refuses is found before the costs are measured.
            runs = [s.source for s in draft.steps if not model.is_draft_layer(s.source.module)]
            draft = self._budget.spend({weight.name: weight.count for weight in runs})
        self._guess = self._planned(self._with_guessed_inputs(draft), lambda layer: (1.0, 1.0))

    def preview(self) -> Plan:
        unknown = "which weights see too few tokens to be calibrated"
        if self._budget:
            unknown += ", nor which ones --bits keeps in FP8: those shown only fill the budget"
        self._guess.warnings.append(f"a dry run runs no model, so it cannot tell {unknown}")
        return self._guess

    def run(self, staging: Staging, progress: Progress | None) -> tuple[Plan, Writer]:
        coordinator, guess = Coordinator(), self._guess
        faults = value_warnings(guess.model, coordinator)
        with staging.held(Writer(guess, staging, coordinator, None).job, file_names(guess)):
            staging.require_space(self._space() - staging.kept_bytes())
            plan = self._calibrate(Store(staging.store), progress)
            writer = Writer(plan, staging, coordinator, stage(progress, "Writing"))
            writer.write()
        plan.warnings += [*faults, *writer.warnings]
        return plan, writer

    def _space(self) -> int:
        """The quantized weights are in the store too, until the result is whole."""
        steps = self._guess.steps
        return sum(step.target.size * (2 if step.target.format else 1) for step in steps)

    def _calibrate(self, store: Store, progress: Progress | None) -> Plan:
        def once(
            title: str, work: Callable[..., Mapping[str, object]], draft: Draft
        ) -> dict[str, Any]:
            """A resumed job has the same results as before, so that finished shards stay valid."""
            if store.note(title) is None:
                steps = declared(self._with_guessed_inputs(draft)).steps
                store.put_note(title, work(steps, store, stage(progress, title)))
            return dict(store.note(title))

        draft = self._draft
        if self._budget:
            draft = self._budget.spend(once("Measuring costs", self._costs, draft))
        reasons = once("Calibrating", self._calibrator.run, draft)
        steps = [_with_codes(step, store, reasons) for step in draft.steps]
        left = {s.source.name: s for s in steps if s.target.format and not s.calibrated}
        warnings = [*draft.warnings, *_fallbacks(dict.fromkeys(left, _UNKNOWN) | reasons)]
        draft = draft._replace(steps=steps, warnings=warnings)
        return self._planned(
            static_scales.with_inputs(draft, store.input_amax, left), store.cache_amax
        )

    def _costs(self, steps: list[Step], store: Store, progress: Progress) -> dict[str, float]:
        costs = self._calibrator.costs(steps, store, progress)
        return {name: float(cost) for name, cost in costs.items()}

    def _with_guessed_inputs(self, draft: Draft) -> Draft:
        """Of the layers that never run, only those that predict further tokens are known."""
        is_draft_layer = draft.model.is_draft_layer
        return static_scales.with_inputs(draft, lambda name: None if is_draft_layer(name) else 1.0)

    def _planned(
        self, draft: Draft, cache_amax: Callable[[int], tuple[float | None, float | None]]
    ) -> Plan:
        if self._calibration.kv_cache:
            draft = static_scales.with_cache(draft, cache_amax)
        return declared(draft)


def _calibrator(model: Model, calibration: Calibration) -> Calibrator:
    for package in ("torch", "transformers"):
        extras.require(package, extra="models")
    # This is the one place where a job reaches up to the models, whose package imports this one.
    module = importlib.import_module("ferrule.models.calibration")
    calibrator: Calibrator = module.Calibrator(model, calibration)
    return calibrator


def _with_codes(step: Step, store: Store, reasons: Mapping[str, str]) -> Step:
    if step.target.format is None:
        return step
    if stored := store.stored(step.source.name, step.target):
        return replace(step, calibrated=stored)
    reason = reasons.get(step.source.name, _UNKNOWN)
    return replace(step, reason=f"{reason}; {step.reason}" if step.reason else reason)


def _fallbacks(reasons: Mapping[str, str]) -> Iterator[str]:
    groups: dict[str, list[str]] = defaultdict(list)
    for name, reason in reasons.items():
        groups[reason].append(name)
    for reason, names in groups.items():
        subject = "1 weight is" if len(names) == 1 else f"{len(names):,} weights are"
        yield f"{subject} quantized without calibration ({reason}): {listed(names)}"
