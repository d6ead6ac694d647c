"""The `ferrule` command."""

from __future__ import annotations

import signal
import sys
from typing import Annotated

import typer

import ferrule
from ferrule.cli import checkpoints, lookups

app = typer.Typer(
    help="One kernel, every framework, down to four bits.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (*checkpoints.COMMANDS, *lookups.COMMANDS):
    app.command()(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"ferrule {ferrule.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", help="Print the version.", callback=_print_version, is_eager=True
        ),
    ] = False,
) -> None:
    pass


def main() -> None:
    # Schedulers and torchrun stop a job with SIGTERM. It should tidy up as for Ctrl-C.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    app(prog_name="ferrule")
