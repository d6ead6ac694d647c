"""The commands that read and write checkpoints. Each returns its exit status."""

from __future__ import annotations

import contextlib
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path

from ferrule import checkpoint
from ferrule.checkpoint.parallel.ranks import launched_rank
from ferrule.cli import pages
from ferrule.cli.summaries import print_check, print_report
from ferrule.cli.terminal import flush, is_first_rank, print_json, progress_bar, say, warn

_WRITING = ("source", "destination", "dry_run", "overwrite", "timeout")
_FOR_LOADERS = ("dialect", "dynamic_activations", "loaders", "servers_only")
CALIBRATING = ("calibrate", "text", "tokens", "bits", "kv_cache", "trust_remote_code")


def quantize(options: Namespace) -> int:
    """Quantize a model's linear layers to FP8 or FP4."""
    # The last match counts, so a pattern that is repeated takes its last place.
    last = {pattern: place for place, (pattern, _) in enumerate(options.recipe_for)}
    options.recipe_for = dict(options.recipe_for[place] for place in sorted(last.values()))
    names = ("recipe", "rule", "recipe_for", "ignore", *_FOR_LOADERS, *CALIBRATING)
    return _write("Quantizing", checkpoint.quantize, options, *names)


def dequantize(options: Namespace) -> int:
    """Expand a quantized checkpoint into a plain one."""
    return _write("Dequantizing", checkpoint.dequantize, options, "dtype")


def convert(options: Namespace) -> int:
    """Rewrite a quantized checkpoint for another loader."""
    return _write("Converting", checkpoint.convert, options, *_FOR_LOADERS)


def check(options: Namespace) -> int:
    """Look for faults that load silently and generate garbage."""
    page: Path | None = options.report
    if page:
        pages.require_html(page)
    with progress_bar("Checking") as bar:
        found = checkpoint.check(
            options.source,
            options.against,
            loaders=options.loaders,
            progress=bar,
            distributed=True,
            timeout=options.timeout,
        )
    if not is_first_rank():
        return 0  # torchrun would kill the first rank in mid-sentence.
    has_page = page is None or pages.write(page, found.to_html())
    if options.json:
        print_json(found.to_json())
    else:
        print_check(found, everything=options.all)
    return 0 if found.ok and has_page else 1


def demo(options: Namespace) -> int:
    """Quantize and check a small generated model, with no network."""
    import tempfile

    from ferrule.checkpoint.model.sample import write_sample

    with tempfile.TemporaryDirectory(prefix="ferrule-demo-") as scratch:
        folder = Path(options.folder or scratch)
        original, result = folder / "original", folder / options.recipe
        write_sample(original)
        written = checkpoint.quantize(original, result, options.recipe)
        found = checkpoint.check(result, original)
    if options.json:
        print_json({"quantize": written.to_json(), "check": found.to_json()})
    else:
        say(f"Generated a small Llama with random weights in {original}.")
        say()
        print_report(written)
        say(f"The check against the original {'passed' if found.ok else 'failed'}.")
        if not options.folder:
            say("Both are deleted again; `ferrule demo FOLDER` keeps them.")
    return 0 if found.ok else 1


class _Stages:
    """A progress bar for each stage of a job."""

    def __init__(self, title: str) -> None:
        self._stack = contextlib.ExitStack()
        self.begin(title)

    def begin(self, title: str) -> None:
        self.close()
        self._bar = self._stack.enter_context(progress_bar(title))

    def __call__(self, done: int, total: int) -> None:
        if self._bar:
            self._bar(done, total)

    def close(self) -> None:
        self._stack.close()


def _write(
    title: str, job: Callable[..., checkpoint.Report], options: Namespace, *names: str
) -> int:
    arguments = {name: getattr(options, name) for name in (*_WRITING, *names)}
    with contextlib.closing(_Stages(title)) as bars:
        report = job(**arguments, progress=bars, distributed=launched_rank() is not None)
    if not is_first_rank():
        return 0
    try:
        if options.json:
            print_json(report.to_json())
        else:
            print_report(report)
        flush()
    finally:  # They matter even if standard output is gone.
        for warning in report.warnings:
            warn(f"warning: {warning}")
    return 0
