"""Runs tasks on each rank's threads. While one thread reads or writes, the others compute.

ThreadPoolExecutor refuses new work once the main thread has ended, which would fail a job that a
training script leaves running in the background.
"""

from __future__ import annotations

import os
import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar

from ferrule.checkpoint.files.io import Buffers
from ferrule.checkpoint.parallel.coordinator import Coordinator, start
from ferrule.core.cpu import num_threads

T = TypeVar("T")
#: Called with the elements that are done, and with all that there are to do.
Progress = Callable[[int, int], None]

_MAX_THREADS = 16
#: Elements in all threads' buffers at once. Each takes about a dozen bytes.
_MAX_ELEMENTS = 24 << 20


class Task(NamedTuple, Generic[T]):
    name: str
    elements: int
    work: Callable[[Buffers], T]


class Workers:
    def __init__(self, coordinator: Coordinator, total: int, progress: Progress | None) -> None:
        self._coordinator = coordinator
        self._total = total
        self._done = 0
        self._progress = progress
        cores = min(num_threads(), len(os.sched_getaffinity(0)) // len(coordinator.neighbours))
        self._threads = min(max(cores, 1) + 1, _MAX_THREADS)

    def advance(self, elements: int) -> None:
        self._done = min(self._done + elements, self._total)
        if self._progress:
            self._progress(self._done, self._total)

    def share(
        self, tasks: Sequence[Task[T]], ranks: Sequence[int], *, counts: bool = True
    ) -> list[tuple[str, T]]:
        """Divides `tasks` among `ranks`. Every rank calls it, and gets the results of all."""
        mine = divide(tasks, len(ranks))[ranks.index(self._coordinator.rank)]
        results = dict(self._run(mine, self._coordinator.size if counts else 0))
        named = [(task.name, results[number]) for number, task in enumerate(mine)]
        return [(name, result) for part in self._coordinator.gather(named) for name, result in part]

    def _run(self, tasks: Sequence[Task[T]], weight: int) -> Iterator[tuple[int, T]]:
        pending = iter(range(len(tasks)))
        finished: queue.SimpleQueue[tuple[int, T | BaseException]] = queue.SimpleQueue()
        stop = threading.Event()

        def work() -> None:
            buffers = Buffers()
            for number in pending:
                try:
                    finished.put((number, tasks[number].work(buffers)))
                except BaseException as error:
                    finished.put((number, error))
                    stop.set()
                if stop.is_set():
                    return

        room = _MAX_ELEMENTS // max((task.elements + 1 for task in tasks), default=1)
        count = min(self._threads, max(room, 1), len(tasks))
        threads = [threading.Thread(target=work, name="ferrule-checkpoint") for _ in range(count)]
        try:
            for thread in threads:
                start(thread)
            for _ in tasks:
                number, result = finished.get()
                if isinstance(result, BaseException):
                    raise result
                self._coordinator.require_healthy()
                self.advance(tasks[number].elements * weight)
                yield number, result
        finally:
            stop.set()
            for thread in threads:
                if thread.ident is not None:
                    thread.join()


def divide(tasks: Sequence[Task[T]], count: int) -> list[list[Task[T]]]:
    """`count` runs of neighbouring tasks, as equal in size as the tasks allow."""
    total = sum(task.elements for task in tasks) + 1
    parts: list[list[Task[T]]] = [[] for _ in range(count)]
    before = 0
    for task in tasks:
        parts[(before + task.elements // 2) * count // total].append(task)
        before += task.elements
    return parts
