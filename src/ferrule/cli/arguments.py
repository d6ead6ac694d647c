"""The grammar of the command line. Typer's imports would take as long as a small model's job."""

from __future__ import annotations

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Sequence
from pathlib import Path

import ferrule
from ferrule.checkpoint import dialects
from ferrule.checkpoint.conversion import calibrated, jobs
from ferrule.checkpoint.conversion.audience import Audience
from ferrule.checkpoint.conversion.calibration import TOKENS
from ferrule.checkpoint.conversion.defaults import NAMED_FORMATS, RULES
from ferrule.checkpoint.loaders import LOADERS
from ferrule.checkpoint.parallel.coordinator import TIMEOUT
from ferrule.cli import checkpoints, lookups, models

_RECIPES = ", ".join(NAMED_FORMATS)
_DIALECTS = ", ".join(dialects.DIALECTS)
_RULES = "; ".join(f"{format.name}: {', '.join(rules)}" for format, rules in RULES.items() if rules)


def parse(arguments: Sequence[str] | None) -> Namespace:
    """The options, and as `run` the command's function. Wrong usage exits with status 2."""
    parser = ArgumentParser(
        "ferrule", description="One kernel, every framework, down to four bits."
    )
    parser.add_argument("--version", action="version", version=f"ferrule {ferrule.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    for function, add_arguments in _COMMANDS.items():
        summary = function.__doc__
        command = commands.add_parser(
            function.__name__, help=summary, description=summary, allow_abbrev=False
        )
        command.set_defaults(run=function, parser=command)
        add_arguments(command)
        _flag(command, "--json", "print one JSON document on standard output")
    options = parser.parse_args(arguments)
    if "run" not in options:
        parser.exit(2, parser.format_help())
    try:
        _validate(options)
    except ferrule.Error as error:
        options.parser.error(str(error))
    return options


def _validate(options: Namespace) -> None:
    """Refuses the values that are wrong whatever the files hold."""
    dialect = dialects.named(getattr(options, "dialect", None) or dialects.DEFAULT_DIALECT)
    if getattr(options, "recipe", None) is not None:
        jobs.choose(options.recipe, getattr(options, "rule", None), dialect.name)
    if "calibrate" in options:
        names = (*checkpoints.CALIBRATING, "dynamic_activations")
        format = jobs.choose(options.recipe, None, dialect.name)
        calibrated.asked(format, dialect, distributed=False, **{n: vars(options)[n] for n in names})
    for _, name in getattr(options, "recipe_for", ()):
        jobs.choose(name, None, dialect.name)
    Audience.asked(getattr(options, "loaders", ()), getattr(options, "servers_only", False))
    if getattr(options, "dtype", None) is not None:
        options.dtype = jobs.dense_dtype(options.dtype).name


def _flag(command: ArgumentParser, name: str, text: str) -> None:
    command.add_argument(name, action="store_true", help=text)


def _reading(command: ArgumentParser) -> None:
    command.add_argument(
        "source", metavar="SRC", help="a .safetensors file, a model folder or a Hugging Face id"
    )
    command.add_argument(
        "--timeout",
        type=float,
        default=TIMEOUT,
        metavar="SECONDS",
        help="under torchrun, when a silent rank counts as dead (default: %(default)g)",
    )


def _writing(command: ArgumentParser) -> None:
    _reading(command)
    command.add_argument("destination", metavar="DST", help="a new or empty folder")
    _flag(command, "--dry-run", "show the plan and write nothing")
    _flag(command, "--overwrite", "replace the checkpoint in DST, and leave its other files")


def _loaders(command: ArgumentParser, text: str) -> None:
    command.add_argument(
        "--for",
        dest="loaders",
        action="append",
        default=[],
        metavar="LOADER",
        help=f"{text}: {', '.join(LOADERS)}; may be repeated",
    )


def _pattern_and_recipe(text: str) -> tuple[str, str]:
    pattern, _, name = text.rpartition("=")
    if not pattern:
        raise ArgumentTypeError(
            f"expected GLOB=NAME, such as '*.self_attn.*=fp8', but got {text!r}"
        )
    return pattern, name


def _for_loaders(command: ArgumentParser) -> None:
    _loaders(command, "write what this loader loads rightly, or refuse")
    _flag(command, "--dynamic-activations", "have the loader quantize activations too")
    _flag(command, "--servers-only", "like --for vllm, but only warn where vLLM would fail")
    _writing(command)


def _quantize(command: ArgumentParser) -> None:
    command.add_argument("--recipe", required=True, metavar="NAME", help=_RECIPES)
    command.add_argument("--rule", help=f"how scales are chosen, by default the first. {_RULES}")
    command.add_argument(
        "--recipe-for",
        type=_pattern_and_recipe,
        action="append",
        default=[],
        metavar="GLOB=NAME",
        help="give these tensors or modules another recipe; may be repeated",
    )
    command.add_argument(
        "--ignore",
        action="append",
        default=[],
        metavar="GLOB",
        help="leave these tensors or modules unquantized; may be repeated",
    )
    command.add_argument(
        "--dialect",
        metavar="NAME",
        help=f"{_DIALECTS} (default: {dialects.DEFAULT_DIALECT}; mxfp4 for gpt-oss in mxfp4)",
    )
    _for_loaders(command)
    _calibration(command)


def _calibration(command: ArgumentParser) -> None:
    add = command.add_argument_group("calibration").add_argument
    add(
        "--calibrate",
        action="store_true",
        help="run the model, and choose the codes that change its output least",
    )
    add(
        "--text",
        type=Path,
        metavar="FILE",
        help="plain text, or JSON Lines with text or messages (default: the model writes its own)",
    )
    add(
        "--tokens",
        type=int,
        metavar="N",
        help=f"how much text, rounded up to whole sequences (default: {TOKENS})",
    )
    add(
        "--bits",
        type=float,
        metavar="AVERAGE",
        help="keep in FP8 what matters most, within this many bits for each weight",
    )
    add("--kv-cache", metavar="fp8", help="also write the scales of an FP8 KV cache")
    add("--trust-remote-code", action="store_true", help="run the model's own Python files")


def _dequantize(command: ArgumentParser) -> None:
    command.add_argument(
        "--dtype",
        metavar="NAME",
        help="bfloat16 (default), float16 or float32; if given, it also becomes the config's dtype",
    )
    _writing(command)


def _convert(command: ArgumentParser) -> None:
    command.add_argument("--dialect", required=True, metavar="NAME", help=_DIALECTS)
    _for_loaders(command)


def _check(command: ArgumentParser) -> None:
    command.add_argument("--against", metavar="ORIGINAL", help="compare each tensor with its own")
    command.add_argument(
        "--report", type=Path, metavar="FILE.html", help="also write a page with a heat map"
    )
    _loaders(command, "fail unless this loader loads it rightly")
    _flag(command, "--all", "list every finding, and every tensor compared")
    _reading(command)


def _demo(command: ArgumentParser) -> None:
    command.add_argument(
        "folder", nargs="?", metavar="FOLDER", help="keep the model and the result in this folder"
    )
    command.add_argument(
        "--recipe", default="mxfp8", metavar="NAME", help=f"{_RECIPES} (default: %(default)s)"
    )


def _at_least(kind: Callable[[str], float], least: int) -> Callable[[str], float]:
    def number(text: str) -> float:
        if kind(text) >= 2**63:
            raise ArgumentTypeError(f"expected less than 2^63, but got {text}")
        if not least <= kind(text):
            raise ArgumentTypeError(f"expected {least} or more, but got {text}")
        return kind(text)

    return number


def _generate(command: ArgumentParser) -> None:
    command.add_argument("source", metavar="SRC", help="a model folder or a Hugging Face id")
    command.add_argument("prompt", metavar="PROMPT", help="the user's message")
    command.add_argument("--recipe", metavar="NAME", help=f"quantize it first: {_RECIPES}")
    command.add_argument(
        "--max-new-tokens",
        type=_at_least(int, 1),
        default=256,
        metavar="N",
        help="the longest reply (default: %(default)s)",
    )
    command.add_argument(
        "--temperature",
        type=_at_least(float, 0),
        metavar="T",
        help="0 takes the likeliest token (default: the model's own settings)",
    )
    command.add_argument("--seed", type=_at_least(int, 0), metavar="N", help="for sampling")
    _flag(command, "--raw", "continue the prompt as it is, with no chat template")
    command.add_argument(
        "--dtype", metavar="NAME", help="of the activations (default: the model's)"
    )
    command.add_argument("--device", metavar="NAME", help="such as cuda, or auto (default: cpu)")
    _flag(command, "--weights-only", "quantize no activations, whatever the checkpoint declares")
    _flag(command, "--trust-remote-code", "run the model's own Python files")


def _eval(command: ArgumentParser) -> None:
    command.add_argument("source", metavar="SRC", help="a model folder or a Hugging Face id")
    command.add_argument(
        "--against", required=True, metavar="ORIGINAL", help="the model that it was made from"
    )
    command.add_argument(
        "--text",
        type=Path,
        metavar="FILE",
        help="plain text, or JSON Lines with text or messages (default: the original writes it)",
    )
    command.add_argument(
        "--tokens",
        type=_at_least(int, 1),
        default=8192,
        metavar="N",
        help="how many to judge on (default: %(default)s)",
    )
    command.add_argument(
        "--report", type=Path, metavar="FILE.html", help="also draw what each layer costs"
    )
    command.add_argument("--device", metavar="NAME", help="such as cpu (default: a GPU, if any)")
    _flag(command, "--weights-only", "quantize no activations and no KV cache")
    _flag(command, "--trust-remote-code", "run the model's own Python files")


def _inspect(command: ArgumentParser) -> None:
    command.add_argument("library", type=Path, metavar="LIB", help="a shared library of kernels")


def _dtypes(command: ArgumentParser) -> None:
    command.add_argument("name", nargs="?", metavar="NAME", help="such as bf16 or torch.half")


_COMMANDS: dict[Callable[[Namespace], int], Callable[[ArgumentParser], None]] = {
    checkpoints.quantize: _quantize,
    checkpoints.dequantize: _dequantize,
    checkpoints.convert: _convert,
    checkpoints.check: _check,
    checkpoints.demo: _demo,
    models.generate: _generate,
    models.eval: _eval,
    lookups.inspect: _inspect,
    lookups.dtypes: _dtypes,
    lookups.info: lambda command: None,
}
