"""How the commands print. Names come from files, so they are never markup or control codes."""

from __future__ import annotations

import contextlib
import json
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from ferrule.checkpoint.findings import printable
from ferrule.checkpoint.parallel.ranks import launched_rank
from ferrule.cli.streams import writing_output

_REDRAW_SECONDS = 0.1


def is_first_rank() -> bool:
    """Of the ranks that torchrun starts, only the first prints the result."""
    return not launched_rank()


def say(text: str = "") -> None:
    with writing_output():
        print(printable(text))


def flush() -> None:
    with writing_output():
        sys.stdout.flush()


def warn(text: str) -> None:
    print(printable(text), file=sys.stderr)


def print_json(document: Any) -> None:
    with writing_output():
        print(json.dumps(document, indent=2, allow_nan=False))


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]], *, numbers: str = "") -> None:
    """Columns are aligned right where `numbers` has a "#". No cell is ever cut short."""
    lines = [[*header], *([printable(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    aligns = [str.rjust if kind == "#" else str.ljust for kind in numbers.ljust(len(header))]
    for line in lines:
        cells = zip(aligns, line, widths, strict=True)
        say("  ".join(align(cell, width) for align, cell, width in cells).rstrip())


@contextlib.contextmanager
def progress_bar(title: str) -> Iterator[Callable[[int, int], None] | None]:
    """Draws on a terminal only, and from the first report on: a download has its own bars."""
    if not (sys.stderr.isatty() and is_first_rank()):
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
        auto_refresh=False,  # That takes a thread, which may not start.
    )
    task = bar.add_task(title)
    next_redraw = 0.0

    def show(done: int, total: int) -> None:
        nonlocal next_redraw
        bar.update(task, completed=done, total=total)
        bar.start()
        if time.monotonic() >= next_redraw:
            bar.refresh()
            next_redraw = time.monotonic() + _REDRAW_SECONDS

    try:
        yield show
    finally:
        if bar.live.is_started:
            bar.stop()
