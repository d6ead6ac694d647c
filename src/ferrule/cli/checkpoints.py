"""The commands that read and write checkpoints."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from ferrule import checkpoint
from ferrule.checkpoint import dialects, jobs
from ferrule.checkpoint.files import reporting
from ferrule.checkpoint.formats import RECIPES, RULES
from ferrule.checkpoint.team import TIMEOUT
from ferrule.cli.summaries import print_check, print_report
from ferrule.cli.terminal import Json, failing_cleanly, print_json, progress_bar, say, speaks
from ferrule.core.errors import CheckpointError, Error

_RULES = "; ".join(f"{form.name}: {', '.join(rules)}" for form, rules in RULES.items())

Source = Annotated[
    str, typer.Argument(metavar="SRC", help="A .safetensors file, a model folder or a hub id.")
]
Destination = Annotated[str, typer.Argument(metavar="DST", help="The folder to create.")]
Recipe = Annotated[str, typer.Option(metavar="NAME", help=f"{', '.join(RECIPES)}.")]
Dialect = Annotated[str, typer.Option(metavar="NAME", help=f"{', '.join(dialects.DIALECTS)}.")]
Dynamic = Annotated[
    bool, typer.Option("--dynamic-activations", help="Have servers quantize activations too.")
]
ServersOnly = Annotated[
    bool,
    typer.Option("--servers-only", help="Write what servers read even where transformers cannot."),
]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Show the plan and write nothing.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace a checkpoint at DST.")]
Timeout = Annotated[
    float,
    typer.Option(metavar="SECONDS", help="Under torchrun: when a silent rank counts as dead."),
]


def quantize(
    source: Source,
    destination: Destination,
    recipe: Recipe,
    rule: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help=f"How scales are chosen; by default the first. {_RULES}."
        ),
    ] = None,
    ignore: Annotated[
        list[str] | None,
        typer.Option(metavar="GLOB", help="Leave these tensors or modules. May be repeated."),
    ] = None,
    dialect: Dialect = dialects.DEFAULT_DIALECT,
    dynamic_activations: Dynamic = False,
    servers_only: ServersOnly = False,
    dry_run: DryRun = False,
    overwrite: Overwrite = False,
    timeout: Timeout = TIMEOUT,
    as_json: Json = False,
) -> None:
    """Quantize a model's linear layers to FP8 or FP4."""
    with _usage():
        jobs.choose(recipe, rule, dialect)
    job = partial(
        checkpoint.quantize,
        source,
        destination,
        recipe,
        rule=rule,
        ignore=ignore or (),
        dialect=dialect,
        dynamic_activations=dynamic_activations,
        servers_only=servers_only,
    )
    _write("Quantizing", job, dry_run, overwrite, timeout, as_json)


def dequantize(
    source: Source,
    destination: Destination,
    dtype: Annotated[
        str | None, typer.Option(metavar="NAME", help="bfloat16 (the default), float16 or float32.")
    ] = None,
    dry_run: DryRun = False,
    overwrite: Overwrite = False,
    timeout: Timeout = TIMEOUT,
    as_json: Json = False,
) -> None:
    """Expand a quantized checkpoint into a plain one."""
    with _usage():
        element = None if dtype is None else jobs.dense_dtype(dtype)
    job = partial(checkpoint.dequantize, source, destination, element)
    _write("Dequantizing", job, dry_run, overwrite, timeout, as_json)


def convert(
    source: Source,
    destination: Destination,
    dialect: Dialect,
    dynamic_activations: Dynamic = False,
    servers_only: ServersOnly = False,
    dry_run: DryRun = False,
    overwrite: Overwrite = False,
    timeout: Timeout = TIMEOUT,
    as_json: Json = False,
) -> None:
    """Rewrite a quantized checkpoint for another loader."""
    with _usage():
        dialects.named(dialect)
    options = {"dynamic_activations": dynamic_activations, "servers_only": servers_only}
    job = partial(checkpoint.convert, source, destination, dialect, **options)  # type: ignore[arg-type]
    _write("Converting", job, dry_run, overwrite, timeout, as_json)


def check(
    source: Source,
    against: Annotated[
        str | None, typer.Option(metavar="ORIGINAL", help="Compare each tensor with this model's.")
    ] = None,
    report: Annotated[
        Path | None, typer.Option(metavar="FILE.html", help="Also write a page with a heat map.")
    ] = None,
    everything: Annotated[bool, typer.Option("--all", help="List every tensor compared.")] = False,
    timeout: Timeout = TIMEOUT,
    as_json: Json = False,
) -> None:
    """Look for faults that load silently and generate garbage."""
    with failing_cleanly(as_json):
        if report and report.is_file() and report.suffix.lower() not in (".html", ".htm"):
            raise CheckpointError(f"--report would overwrite {report}, which is no HTML file")
        with progress_bar("Checking") as progress:
            found = checkpoint.check(
                source, against, progress=progress, distributed=True, timeout=timeout
            )
        if not speaks():
            return
        if report:
            with reporting("write", report):
                report.parent.mkdir(parents=True, exist_ok=True)
                report.write_text(found.to_html(), encoding="utf-8")
    if as_json:
        print_json(found.to_json())
    else:
        print_check(found, everything=everything)
    raise typer.Exit(0 if found.ok else 1)


def demo(
    folder: Annotated[
        Path | None,
        typer.Argument(metavar="[FOLDER]", help="Keep the model and the result in this folder."),
    ] = None,
    recipe: Recipe = "mxfp8",
    as_json: Json = False,
) -> None:
    """Quantize and check a small generated model, with no network."""
    import tempfile

    from ferrule.checkpoint.sample import write_sample

    with _usage():
        jobs.choose(recipe, None, dialects.DEFAULT_DIALECT)
    with failing_cleanly(as_json), tempfile.TemporaryDirectory(prefix="ferrule-demo-") as scratch:
        original, result = (Path(folder or scratch, name) for name in ("original", recipe))
        write_sample(original)
        written = checkpoint.quantize(original, result, recipe)
        found = checkpoint.check(result, original)
    if as_json:
        print_json({"quantize": written.to_json(), "check": found.to_json()})
    else:
        say(f"Generated a small Llama with random weights in {original}.")
        say()
        print_report(written)
        say(f"The check against the original {'passed' if found.ok else 'failed'}.")
        if folder is None:
            say("Both are deleted again; `ferrule demo FOLDER` keeps them.")
    raise typer.Exit(0 if found.ok else 1)


def _write(
    title: str,
    job: Callable[..., checkpoint.Report],
    dry_run: bool,
    overwrite: bool,
    timeout: float,
    as_json: bool,
) -> None:
    with failing_cleanly(as_json), progress_bar(title) as bar:
        report = job(
            dry_run=dry_run, overwrite=overwrite, progress=bar, distributed=True, timeout=timeout
        )
    if speaks() and as_json:
        print_json(report.to_json())
    elif speaks():
        print_report(report)


@contextlib.contextmanager
def _usage() -> Iterator[None]:
    """An option's value that is wrong whatever the files hold."""
    try:
        yield
    except Error as error:
        raise typer.BadParameter(str(error)) from None


COMMANDS: tuple[Callable[..., None], ...] = (quantize, dequantize, convert, check, demo)
