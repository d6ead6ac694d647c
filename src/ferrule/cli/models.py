"""The commands that run a model. Only they import a framework, and only when they run."""

from __future__ import annotations

import contextlib
import resource
import sys
import unicodedata
import warnings
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

from ferrule.checkpoint.findings import one_line, printable
from ferrule.cli import pages
from ferrule.cli.streams import writing_output
from ferrule.cli.terminal import print_json, print_table, progress_bar, say, warn
from ferrule.core.errors import Code, Error
from ferrule.models import api


def generate(options: Namespace) -> int:
    """Stream a model's reply to a prompt, with its weights packed."""

    api.require()
    from ferrule.models import generation

    with _as_messages():
        reply = generation.reply(
            options.source,
            options.prompt,
            (lambda text: None) if options.json else _show,
            max_new_tokens=options.max_new_tokens,
            temperature=options.temperature,
            seed=options.seed,
            raw=options.raw,
            shows_progress=sys.stderr.isatty(),
            recipe=options.recipe,
            dtype=options.dtype,
            device_map=options.device,
            quantize_activations=not options.weights_only,
            trust_remote_code=options.trust_remote_code,
        )
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    if options.json:
        print_json({**reply._asdict(), "peak_memory_bytes": peak})
        return 0
    say()
    say()
    say(
        f"{reply.new_tokens:,} token{'s' * (reply.new_tokens != 1)}, "
        f"{reply.tokens_per_second:.1f} tokens per second, peak memory {peak / 1e6:,.0f} MB"
    )
    return 0


def eval(options: Namespace) -> int:
    """Measure what quantizing cost, by running a model beside its original."""

    page: Path | None = options.report
    if page:
        pages.require_writable(page)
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
            shows_progress=sys.stderr.isatty(),
        )
    status = 0 if page is None or pages.write(page, report.render(found)) else 1
    if options.json:
        print_json(found.to_json())
        return status
    print_table(report.HEADER, report.figure_rows(found), numbers=" ##")
    say()
    for sentence in report.conditions(found):
        say(sentence)
    return status


def _show(text: str) -> None:
    """A model's words must not steer the terminal."""
    with writing_output():
        print("".join(printable(c) if _is_control(c) else c for c in text), end="")
        sys.stdout.flush()


def _is_control(character: str) -> bool:
    return unicodedata.category(character) == "Cc" and character not in "\n\t"


@contextlib.contextmanager
def _as_messages() -> Iterator[None]:
    """Warnings, and the errors of transformers and PyTorch, in the form of the other commands'."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_: warn(f"warning: {message}")
        try:
            yield
        except Error:
            raise
        except api.LIBRARY_ERRORS as error:
            raise Error(one_line(error), code=Code.FAILED_PRECONDITION) from None
