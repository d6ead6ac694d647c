"""The closing tables of the checkpoint commands."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence

from ferrule.checkpoint.findings import byte_size, decibels, grouped, pattern, starred
from ferrule.checkpoint.loaders import LOADERS
from ferrule.checkpoint.reports import CheckReport, Report, TensorReport
from ferrule.cli.terminal import print_table, say

_SHOWN = 20


def print_report(report: Report) -> None:
    groups = _by_pattern(t for t in report.tensors if t.action != "copied")
    copied = [tensor for tensor in report.tensors if tensor.action == "copied"]
    rows = [_row(_title(group), group[0].format_after, group) for group in groups]
    rows += [_row("the others", "as they were", copied)] if copied else []
    total = _row("total", "", report.tensors)
    rows.append([*total[:5], decibels(report.snr_db), total[6]])
    header = ["Tensors", "Count", "Format", "Before", "After", "Signal-to-noise", "Values changed"]
    columns = {"quantize": 6, "convert": 7}.get(report.command, 5) if not report.dry_run else 5
    print_table(header[:columns], [row[:columns] for row in rows], numbers=" # ####"[:columns])
    left = [tensor for tensor in report.tensors if tensor.reason]
    unquantized = ("copied", "dequantized")
    _print_reasons("Left unquantized:", [t for t in left if t.action in unquantized])
    others = [tensor for tensor in left if tensor.action not in unquantized]
    has_run = report.calibrated and not report.dry_run
    _print_reasons("In another format:", [t for t in others if t.calibrated or not has_run])
    _print_reasons("Not calibrated:", [t for t in others if has_run and not t.calibrated])
    if report.dropped:
        say()
        say("Dropped, as the result has no use for them:")
        dropped = defaultdict(list)
        for name in report.dropped:
            dropped[pattern(name)].append(name)
        for names in dropped.values():
            say(f"  {starred(names)}")
    say()
    _print_loaders(report.loads_in)
    say(_conclusion(report))


def print_check(report: CheckReport, *, everything: bool) -> None:
    compared = [tensor for tensor in report.tensors if tensor.snr_db is not None]
    if compared:
        shown = compared if everything else compared[:_SHOWN]
        rows = ([tensor.name, tensor.format, decibels(tensor.snr_db)] for tensor in shown)
        print_table(["Tensor, worst first", "Format", "Signal-to-noise"], rows, numbers="  #")
        if len(shown) < len(compared):
            say(f"and {len(compared) - len(shown):,} more, which --all lists")
        say()
    findings = report.findings if everything else grouped(report.findings)
    for finding in findings:
        say(f"{finding.severity}: {finding}")
    if len(findings) < len(report.findings):
        say(f"--all lists each of the {len(report.findings):,} findings")
    for name, reason in report.fails_in.items():
        say(f"Not for {LOADERS[name].title}. {reason}.")
    _print_loaders(report.loads_in)
    errors = sum(finding.severity == "error" for finding in report.findings)
    quantized = sum(tensor.quantized for tensor in report.tensors)
    contents = f"{quantized:,} of {len(report.tensors):,} weights are quantized"
    dialect = f" ({report.dialect})" if report.dialect else ""
    verdict = f"failed with {_count(errors, 'error')}" if errors else "passed"
    say(f"{report.source} {verdict}; {contents}{dialect}.")


def _print_loaders(names: Sequence[str]) -> None:
    if names:
        *others, last = (LOADERS[name].title for name in names)
        say(f"Loads in {', '.join(others)} and {last}." if others else f"Loads in {last}.")


def _by_pattern(tensors: Iterable[TensorReport]) -> list[list[TensorReport]]:
    """Groups what differs only in the number of its layer or expert."""
    groups: dict[tuple[str, ...], list[TensorReport]] = defaultdict(list)
    for tensor in tensors:
        groups[pattern(tensor.name), tensor.format_after, _cause(tensor)].append(tensor)
    return [*groups.values()]


def _cause(tensor: TensorReport) -> str:
    """The reason, without the numbers of any tensor that it names."""
    return " ".join(pattern(word) if "." in word else word for word in tensor.reason.split())


def _title(group: Sequence[TensorReport]) -> str:
    return starred([tensor.name for tensor in group])


def _row(title: str, format_name: str, tensors: Sequence[TensorReport]) -> list[str]:
    ratios = [tensor.snr_db for tensor in tensors if tensor.snr_db is not None]
    span = dict.fromkeys(decibels(pick(ratios)) for pick in (min, max) if ratios)
    return [
        title,
        f"{len(tensors):,}",
        format_name,
        byte_size(sum(tensor.bytes_before for tensor in tensors)),
        byte_size(sum(tensor.bytes_after for tensor in tensors)),
        " to ".join(span).replace(" dB to", " to"),
        f"{sum(tensor.changed or 0 for tensor in tensors):,}" if ratios else "",
    ]


def _print_reasons(title: str, tensors: Sequence[TensorReport]) -> None:
    reasons: dict[str, list[str]] = defaultdict(list)
    for group in _by_pattern(tensors):
        reasons[starred([tensor.reason for tensor in group])].append(_title(group))
    if reasons:
        say()
        say(title)
    for reason, names in reasons.items():
        say(f"  {reason}")
        for name in names:
            say(f"    {name}")


def _conclusion(report: Report) -> str:
    rule = f" (rule {report.rule})" if report.rule else ""
    facts = [f"{report.recipe}{rule}"] if report.recipe else []
    if report.calibrated:
        facts += ["calibrated", f"{report.bits:.2f} bits for each quantized weight"]
    facts += [f"{report.dialect} dialect"] if report.dialect else []
    facts.append(f"{byte_size(report.bytes_before)} to {byte_size(report.bytes_after)}")
    if report.command == "convert" and not report.dry_run:
        changed = sum(tensor.changed or 0 for tensor in report.tensors)
        facts.append(f"{_count(changed, 'value')} changed" if changed else "every value exact")
    if report.resumed_shards:
        facts.append(f"resumed after {_count(report.resumed_shards, 'finished shard')}")
    return (
        f"{'Would write' if report.dry_run else 'Wrote'} {report.destination}: {', '.join(facts)}."
    )


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
