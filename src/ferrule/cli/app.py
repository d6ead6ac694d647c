"""The `ferrule` command."""

from __future__ import annotations

import gc
import io
import os
import signal
import sys
from collections.abc import Sequence

from ferrule.cli.arguments import parse
from ferrule.cli.terminal import print_json, speaks, warn
from ferrule.core.errors import Code, Error

_FAILED = 1
_INTERRUPTED = 130


def run(arguments: Sequence[str] | None = None) -> int:
    """Runs one command, and returns its exit status. A failure prints one message."""
    options = parse(arguments)
    try:
        status: int = options.run(options)
        sys.stdout.flush()
        return status
    except BrokenPipeError:  # As in `ferrule dtypes | head`. Python would try again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _FAILED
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
    if options.json and speaks():
        print_json({"error": {"code": code.name, "message": message}})
    return _INTERRUPTED if code is Code.CANCELLED else _FAILED


def main() -> None:
    gc.freeze()  # The collector would search all that is imported, again and again.
    # Schedulers and torchrun stop a job with SIGTERM. It should tidy up as for Ctrl-C.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    sys.exit(run())
