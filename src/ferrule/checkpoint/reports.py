"""What the checkpoint jobs return."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass
from typing import Any, Literal

from ferrule.checkpoint.findings import CheckedTensor, Finding

Action = Literal["quantized", "converted", "dequantized", "copied", "added"]


@dataclass(frozen=True)
class TensorReport:
    """What became of one weight."""

    name: str
    shape: tuple[int, ...]
    action: Action
    #: Each is a recipe's name or a dtype's.
    format_before: str
    format_after: str
    bytes_before: int
    bytes_after: int
    #: Infinite where no value changed; None where nothing was compared.
    snr_db: float | None = None
    #: How many values differ from the source's. Only `convert` counts them.
    changed: int | None = None
    #: Why it is not in the format that was asked for, or was left out of calibration.
    reason: str = ""
    #: Whether calibration chose its codes.
    calibrated: bool = False


@dataclass(frozen=True)
class Report:
    """What `quantize`, `dequantize` or `convert` did, or in a dry run would do."""

    command: str
    source: str
    destination: str
    dialect: str | None
    recipe: str | None
    rule: str | None
    dry_run: bool
    bytes_before: int
    bytes_after: int
    #: Over all quantized or converted weights together.
    snr_db: float | None
    #: Shards that an interrupted run had already finished.
    resumed_shards: int
    #: Tensors of the source that the result has no use for.
    dropped: tuple[str, ...]
    warnings: tuple[str, ...]
    tensors: tuple[TensorReport, ...]
    #: The loaders that load a quantized result rightly, if they know its architecture.
    loads_in: tuple[str, ...] = ()
    calibrated: bool = False
    #: The average size of a value of the quantized weights, with their scales.
    bits: float | None = None

    def to_json(self) -> dict[str, Any]:
        """Plain values for `json.dumps`. Infinities become None."""
        return _plain(self)  # type: ignore[no-any-return]


@dataclass(frozen=True)
class CheckReport:
    """What `check` found. Compared tensors come worst first."""

    source: str
    against: str | None
    dialect: str | None
    findings: tuple[Finding, ...]
    tensors: tuple[CheckedTensor, ...]
    #: The loaders that load a quantized checkpoint rightly, if they know its architecture.
    loads_in: tuple[str, ...] = ()
    #: The loaders that do not accept its form, each with a reason.
    fails_in: dict[str, str] = dataclasses.field(default_factory=dict, hash=False)

    @property
    def ok(self) -> bool:
        return all(finding.severity != "error" for finding in self.findings)

    def to_json(self) -> dict[str, Any]:
        """Plain values for `json.dumps`. Infinities become None."""
        return {"ok": self.ok, **_plain(self)}

    def to_html(self) -> str:
        """One page that needs no other file."""
        from ferrule.checkpoint.html import render

        return render(self.source, self.against, self.dialect, self.ok, self.findings, self.tensors)


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {name: _plain(part) for name, part in vars(value).items()}
    if isinstance(value, tuple):
        return [_plain(part) for part in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
