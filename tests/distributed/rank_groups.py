"""Groups of real processes on loopback. Each starts once, and runs the bodies of many tests."""

import atexit
import functools
import importlib
import multiprocessing.connection  # Its exit handler must run after ours, so it is imported first.
import os
import socket
import tempfile
import time
import traceback

import pytest

_SECONDS = int(os.environ.get("FERRULE_TEST_RANK_SECONDS", 240))
_running = {}


def _join_torch(rank, size, folder, port):
    import torch

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    store = f"file://{folder}/store"
    torch.distributed.init_process_group("gloo", init_method=store, rank=rank, world_size=size)


def _join_jax(rank, size, folder, port):
    import jax

    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 8 if size == 1 else 2)
    if size > 1:
        address = f"127.0.0.1:{port}"
        jax.distributed.initialize(address, size, rank, coordinator_bind_address=address)


def _serve(join, connection, *place):
    os.environ["FERRULE_NUM_THREADS"] = "1"
    join(*place)
    while True:
        try:
            module, name, arguments = connection.recv()
        except EOFError:
            os._exit(0)
        try:
            getattr(importlib.import_module(module), name).__wrapped__(**arguments)
        except BaseException:
            connection.send(traceback.format_exc())
        else:
            connection.send(None)


class Group:
    def __init__(self, framework, size):
        # Importing torch is the cost of a rank, so its ranks are forked from one that has.
        context = multiprocessing.get_context("forkserver" if framework == "torch" else "spawn")
        context.set_forkserver_preload(
            ["torch._dynamo", "torch.distributed.tensor.debug", "pytest"]
        )
        self.folder = tempfile.TemporaryDirectory()
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        self.ranks = []
        for rank in range(size):
            ours, theirs = context.Pipe()
            join = _join_torch if framework == "torch" else _join_jax
            arguments = (join, theirs, rank, size, self.folder.name, port)
            process = context.Process(target=_serve, args=arguments, daemon=True)
            process.start()
            theirs.close()
            self.ranks.append((process, ours))

    def run(self, function, arguments):
        """What went wrong on each rank, or None."""
        for _, connection in self.ranks:
            connection.send((function.__module__, function.__name__, arguments))
        waiting = {connection: rank for rank, (_, connection) in enumerate(self.ranks)}
        outcomes, deadline = ["no answer"] * len(waiting), time.monotonic() + _SECONDS
        while waiting and time.monotonic() < deadline:
            for connection in multiprocessing.connection.wait(waiting, deadline - time.monotonic()):
                rank = waiting.pop(connection)
                try:
                    outcomes[rank] = connection.recv()
                except (EOFError, ConnectionError):
                    outcomes[rank] = "died"
                if outcomes[rank] not in (None, "died"):  # The others may be waiting for it.
                    deadline = min(deadline, time.monotonic() + 5)
        return outcomes

    def stop(self):
        for process, connection in self.ranks:
            process.kill()
            process.join()
            connection.close()
        self.folder.cleanup()


@atexit.register
def stop_all():
    while _running:
        _running.popitem()[1].stop()


def _take_group(framework, size):
    group = _running.pop((framework, size), None)
    # TileLang's sys.excepthook ends all child processes, and Paddle calls it to print an error.
    if group and not all(process.is_alive() for process, _ in group.ranks):
        group.stop()
        group = None
    return group or Group(framework, size)


def on_ranks(framework, *sizes, dying=(), spoils=False):
    """Runs a test's body on every rank of a group of each size. One JAX process has 8 devices."""

    def decorate(function):
        @functools.wraps(function)
        def test(**arguments):
            for size in sizes:
                group = _take_group(framework, size)
                outcomes = group.run(function, arguments)
                expected = ["died" if rank in dying else None for rank in range(size)]
                if spoils or dying or outcomes != expected:
                    group.stop()
                else:
                    _running[framework, size] = group
                if outcomes != expected:
                    told = {outcome: rank for rank, outcome in enumerate(outcomes)}
                    lines = [f"rank {rank} of {size}: {outcome}" for outcome, rank in told.items()]
                    pytest.fail("\n".join(lines), pytrace=False)

        return test

    return decorate
