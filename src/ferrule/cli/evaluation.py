"""The command that judges a checkpoint by running it."""

from __future__ import annotations

import os
import sys
import tempfile
from argparse import Namespace
from pathlib import Path

from ferrule.checkpoint.files.io import reporting, write_whole
from ferrule.cli.models import _as_messages
from ferrule.cli.terminal import print_json, print_table, progress_bar, say, warn
from ferrule.core.errors import CheckpointError, Code


def eval(options: Namespace) -> int:
    """Measure what quantizing cost, by running a model beside its original."""
    from ferrule.models import api

    page: Path | None = options.report
    if page:
        _require_writable(page)
    api.require()
    from ferrule.models import evaluation, report

    with _as_messages():
        found = evaluation.evaluate(
            options.source,
            options.against,
            tokens=options.tokens,
            text_file=options.text,
            by_weight=page is not None,
            weights_only=options.weights_only,
            device=options.device,
            trust_remote_code=options.trust_remote_code,
            stage=progress_bar,
            is_quiet=not sys.stderr.isatty(),
        )
    status = 0
    if page:
        try:
            write_whole(page, report.render(found).encode())
        except CheckpointError as error:  # The figures are still worth having.
            warn(f"error: {error}")
            status = 1
    if options.json:
        print_json(found.to_json())
        return status
    print_table(report.HEADER, report.figure_rows(found), numbers=" ##")
    say()
    for sentence in report.conditions(found):
        say(sentence)
    return status


def _require_writable(page: Path) -> None:
    with reporting("write", page):
        if page.is_dir():
            raise CheckpointError(f"cannot write {page}: it is a folder")
        if page.is_file() and page.suffix.lower() not in (".html", ".htm"):
            raise CheckpointError(f"--report would overwrite {page}, which is no HTML file")
        if page.exists() and not os.access(page, os.W_OK):
            message = f"cannot write {page}: Permission denied"
            raise CheckpointError(message, code=Code.PERMISSION_DENIED)
        if page.exists() and not page.is_file():  # A pipe or a device is written as it is.
            return
        folder = next(parent for parent in page.resolve().parents if parent.exists())
        try:
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:  # Its file name is of no use to the user.
            raise OSError(error.errno, error.strerror) from None
