"""The coordinator for torchrun's ranks, which talk through torch.distributed's store.

A collective's timeout cannot tell a slow rank from a dead one. Here a thread of each rank shows
that it is alive, and watches the next rank's. Only that thread touches the store, so that a store
which stops answering hangs nobody.
"""

from __future__ import annotations

import contextlib
import datetime
import itertools
import json
import os
import queue
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ferrule.checkpoint.parallel.coordinator import Coordinator, start
from ferrule.core.errors import CheckpointError, Code, Error
from ferrule.core.extras import require

_POLL_SECONDS = 0.01
_BEAT_SECONDS = 0.2
# torchrun kills every rank when one exits, so one that fails lets the others tidy up first.
_SHUTDOWN_SECONDS = 3.0
_jobs = itertools.count()


class RankCoordinator(Coordinator):
    def __init__(self, timeout: float) -> None:
        if not 0 < timeout < 10**6:
            raise CheckpointError(f"timeout must be a positive number of seconds, not {timeout}")
        self.rank, self.size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        self._timeout = timeout
        self._distributed = require("torch.distributed", extra="torch")
        self._prefix = f"ferrule/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_jobs)}"
        self._outbox: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._inbox: queue.SimpleQueue[list[bytes]] = queue.SimpleQueue()
        self._failure: CheckpointError | None = None  # Of another rank, or of the store.
        self._own_failure: tuple[int, str] | None = None
        self._leaving = threading.Event()
        self._last_contact = time.monotonic()
        self._thread = threading.Thread(target=self._serve, name="ferrule-ranks", daemon=True)

    def __enter__(self) -> RankCoordinator:
        start(self._thread)
        try:
            names = self.gather(_machine_name())
        except BaseException as error:
            self._leave(error)
            raise
        machines: dict[str, list[int]] = {}
        for rank, name in enumerate(names):
            machines.setdefault(name, []).append(rank)
        self.machines = [*machines.values()]
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._leave(error)
        if isinstance(error, Error) and self._failure and error is not self._failure:
            raise self._failure from None  # The first failure explains those that follow.

    def gather(self, value: Any) -> list[Any]:
        self._outbox.put(json.dumps(value))
        while True:
            try:
                return [json.loads(answer) for answer in self._inbox.get(timeout=_POLL_SECONDS)]
            except queue.Empty:
                self.require_healthy()

    def require_healthy(self) -> None:
        if self._failure is None and time.monotonic() - self._last_contact > self._timeout:
            self._failure = self._silence("the ranks' store (MASTER_ADDR), or some rank,")
        if self._failure:
            raise self._failure

    def _leave(self, error: BaseException | None) -> None:
        if error is not None and error is not self._failure:
            code = error.code if isinstance(error, Error) else Code.ABORTED
            self._own_failure = code, f"rank {self.rank}: {str(error) or 'interrupted'}"
        self._leaving.set()
        self._thread.join(2 * _SHUTDOWN_SECONDS)

    def _silence(self, who: str) -> CheckpointError:
        message = f"{who} did not answer for {self._timeout:g} seconds (--timeout)"
        return CheckpointError(message, code=Code.DEADLINE_EXCEEDED)

    def _serve(self) -> None:
        try:
            limit = datetime.timedelta(seconds=self._timeout)
            store, _, _ = next(self._distributed.rendezvous("env://", timeout=limit))
            store = self._distributed.PrefixStore(self._prefix, store)
            self._relay(store)
            self._shut_down(store)
        except Exception as error:  # torch raises several types for a lost connection.
            if not self._failure and not self._leaving.is_set():
                cause = str(error).partition("\n")[0]
                message = f"rank {self.rank} lost the other ranks: {cause}"
                self._failure = CheckpointError(message, code=Code.UNAVAILABLE)

    def _relay(self, store: Any) -> None:
        watched = (self.rank + 1) % self.size
        beats, heard, next_beat = 0, time.monotonic(), 0.0
        turn, is_waiting = 0, False
        while not self._leaving.is_set():
            if is_waiting:
                self._leaving.wait(_POLL_SECONDS)
            else:
                with contextlib.suppress(queue.Empty):
                    store.set(f"{turn}/{self.rank}", self._outbox.get(timeout=5 * _POLL_SECONDS))
                    store.add(f"{turn}/count", 1)
                    is_waiting = True
            if is_waiting and store.add(f"{turn}/count", 0) == self.size:
                self._inbox.put(store.multi_get([f"{turn}/{rank}" for rank in range(self.size)]))
                turn, is_waiting = turn + 1, False
            now = self._last_contact = time.monotonic()
            if now < next_beat:
                continue
            next_beat = now + _BEAT_SECONDS
            store.add(f"alive/{self.rank}", 1)
            if (count := store.add(f"alive/{watched}", 0)) > beats:
                beats, heard = count, now
            elif now - heard > self._timeout:
                _post(store, (Code.DEADLINE_EXCEEDED, str(self._silence(f"rank {watched}"))))
            if self._failure is None and store.check(["failure"]):
                self._adopt(store.get("failure"))

    def _shut_down(self, store: Any) -> None:
        if self._own_failure and not self._failure:
            first = _post(store, self._own_failure)
            if json.loads(first)[1] != self._own_failure[1]:
                self._adopt(first)
        # The store may live in rank 0, which must therefore not exit while others need it.
        store.add("left", 1)
        deadline = time.monotonic() + _SHUTDOWN_SECONDS
        while store.add("left", 0) < self.size and time.monotonic() < deadline:
            if self.rank and not (self._own_failure or self._failure):
                return
            time.sleep(_POLL_SECONDS)

    def _adopt(self, failure: bytes) -> None:
        code, message = json.loads(failure)
        self._failure = CheckpointError(message, code=code)


def _post(store: Any, failure: tuple[int, str]) -> bytes:
    """Records `failure` unless there is one already, and returns the one that stands."""
    return bytes(store.compare_set("failure", "", json.dumps(failure)))


def _machine_name() -> str:
    """Equal for processes that share a page cache, and so can safely write to one file."""
    boot = Path("/proc/sys/kernel/random/boot_id")
    return f"{os.uname().nodename} {boot.read_text() if boot.exists() else ''}"


def launched_rank() -> int | None:
    """This process's rank, if a launcher started it as one of several."""
    rank, size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    is_one_of_many = rank.isdecimal() and size.isdecimal() and int(size) > 1
    return int(rank) if is_one_of_many and "MASTER_ADDR" in os.environ else None


@contextlib.contextmanager
def joined(distributed: bool, timeout: float) -> Iterator[Coordinator]:
    if not distributed or launched_rank() is None:
        yield Coordinator()
        return
    with RankCoordinator(timeout) as coordinator:
        yield coordinator
