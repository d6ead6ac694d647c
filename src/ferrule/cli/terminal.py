"""How the commands print. Names come from files, so they are never markup or control codes."""

from __future__ import annotations

import contextlib
import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from ferrule.checkpoint.reports import printable
from ferrule.checkpoint.team import launched_rank


def speaks() -> bool:
    """Of the ranks that torchrun starts, only the first prints the result."""
    return not launched_rank()


def say(text: str = "") -> None:
    print(printable(text))


def warn(text: str) -> None:
    print(printable(text), file=sys.stderr)


def print_json(document: Any) -> None:
    print(json.dumps(document, indent=2, allow_nan=False))


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]], *, numbers: str = "") -> None:
    """Columns are aligned right where `numbers` has a "#". No cell is ever cut short."""
    lines = [[*header], *([printable(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    aligns = [str.rjust if kind == "#" else str.ljust for kind in numbers.ljust(len(header))]
    for line in lines:
        cells = zip(aligns, line, widths, strict=True)
        print("  ".join(align(cell, width) for align, cell, width in cells).rstrip())


@contextlib.contextmanager
def progress_bar(title: str) -> Iterator[Callable[[int, int], None] | None]:
    """Draws on a terminal only, and from the first report on: a download has its own bars."""
    if not (sys.stderr.isatty() and speaks()):
        yield None
        return
    from rich import console, progress

    bar = progress.Progress(
        title,
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeRemainingColumn(),
        console=console.Console(stderr=True),
        transient=True,
    )
    task = bar.add_task(title)

    def show(done: int, total: int) -> None:
        bar.update(task, completed=done, total=total)
        bar.start()

    try:
        yield show
    finally:
        if bar.live.is_started:
            bar.stop()
