"""Stops a command at each of its file operations in turn, and checks what is left.

It forks, so it runs in an interpreter of its own.
"""

import itertools
import os
import shutil
import signal
import sys
from pathlib import Path

from ferrule import checkpoint
from ferrule.cli import app
from tests.checkpoint.support import contents

UNRELATED = {
    "thesis.tex": b"years of work",
    "code/.git/HEAD": b"ref: refs/heads/main",
    "checkpoint-500/model.safetensors": b"a training run",
    "adapter_model.safetensors": b"an adapter",
}
RENAMES = ("os.rename",)
EVERYTHING = ("open", "os.", "shutil.")


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def visible(folder):
    return {name: data for name, data in contents(folder).items() if not name.startswith(".")}


def command(arguments, cwd, *, stop=None, events=(), moment=None):
    """The exit status of a command that gets the signal `stop` before one of its `events`."""
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    counter = itertools.count()

    def hook(event, _):
        if event.startswith(events) and event != "os.kill" and next(counter) == moment:
            os.kill(os.getpid(), stop)

    status = 99
    try:
        os.chdir(cwd)
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.argv[1:] = arguments
        sys.addaudithook(hook)
        app.main()
    except SystemExit as end:
        status = end.code
    finally:
        os._exit(status)


def sweep(source, *, here, overwrite, stop, events, step=1, twice=False):
    """Prints how many moments were tried. With `twice`, the run that recovers is stopped too."""
    source = Path(source)
    out = source.with_name("out")
    original = contents(source)
    old = {}
    checkpoint.quantize(source, out, "nvfp4")
    new = contents(out)
    if overwrite:
        checkpoint.quantize(source, out, "fp8", overwrite=True)
        old = {**contents(out), "tokenizer.json": b"the old one"}
    mine = UNRELATED if overwrite else {}
    arguments = ["quantize", str(source), "." if here else "out", "--recipe", "nvfp4"]
    arguments += ["--overwrite"] if overwrite else []
    cwd = out if here else out.parent

    def require_nothing_lost():
        found = visible(out)
        assert mine.items() <= found.items()
        rest = {name: data for name, data in found.items() if name not in mine}
        if stop != signal.SIGKILL or "config.json" in rest or not (here or overwrite):
            assert rest in (old, new)
        else:
            assert {*old.values()} <= {*contents(out).values()}
            assert rest.items() <= old.items() or rest.items() <= new.items()
        assert contents(source) == original
        return rest == new

    for moment in itertools.count(0, step):
        shutil.rmtree(out)
        if here:
            out.mkdir()
        write(out, {**old, **mine})
        status = command(arguments, cwd, stop=stop, events=events, moment=moment)
        if status == 0:
            break
        assert status == (-stop if stop == signal.SIGKILL else 130), (moment, status)
        is_done = require_nothing_lost()
        for again in range(4) if twice else ():
            command(arguments, cwd, stop=stop, events=events, moment=again)
            require_nothing_lost()
        status = command(arguments, cwd)
        assert status == (1 if is_done and not overwrite else 0), (moment, status)
        assert contents(out) == {**new, **mine}, moment
    assert contents(out) == {**new, **mine}
    print(moment // step)
