"""The `ferrule` command."""

from __future__ import annotations

import contextlib
import gc
import signal
import sys
from collections.abc import Sequence

from ferrule.cli import streams
from ferrule.cli.arguments import parse
from ferrule.cli.terminal import flush, is_first_rank, print_json, warn
from ferrule.core.errors import Code, Error

_FAILED = 1
_INTERRUPTED = 130


def run(arguments: Sequence[str] | None = None) -> int:
    """Runs one command, and returns its exit status. A failure prints one message."""
    options = parse(arguments)
    try:
        status: int = options.run(options)
        flush()
        return status
    except streams.OutputError as error:
        return _lost_output(error)
    except KeyboardInterrupt:
        resumes = "; the same command goes on from the last finished shard"
        code, message = Code.CANCELLED, f"interrupted{resumes * ('destination' in options)}"
    except Error as error:
        code, message = error.code, str(error)
    except OSError as error:
        code, message = Code.UNAVAILABLE, str(error)
    except MemoryError:
        code, message = Code.RESOURCE_EXHAUSTED, "out of memory"
    warn(f"error: {message}")
    if options.json and is_first_rank():
        with contextlib.suppress(streams.OutputError):
            print_json({"error": {"code": code.name, "message": message}})
            flush()
    return _INTERRUPTED if code is Code.CANCELLED else _FAILED


def main() -> None:
    gc.freeze()  # The collector would search all that is imported, again and again.
    # Schedulers and torchrun stop a job with SIGTERM. It should tidy up as for Ctrl-C.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    streams.prepare()
    try:
        sys.exit(run())
    finally:
        try:
            flush()  # What argparse has printed.
        except streams.OutputError as error:
            sys.exit(_lost_output(error))


def _lost_output(error: streams.OutputError) -> int:
    if not error.is_closed_pipe:
        warn(f"error: {error}")
    return _FAILED
