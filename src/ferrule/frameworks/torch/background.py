"""Runs work beside the backward pass, on a thread or on a CUDA stream."""

from __future__ import annotations

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch
from torch.futures import Future

from ferrule.core.errors import Code, Error


class Worker:
    """One thread, which takes jobs in order and gives up after the first that fails."""

    def __init__(self) -> None:
        # Python waits for this thread at exit. A daemon inside torch would abort the process.
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="ferrule-ddp")
        self._failure: str | None = None

    def start(self, job: Callable[[], torch.Tensor]) -> Future[torch.Tensor]:
        outcome: Future[torch.Tensor] = Future()
        # DDP would take what `set_exception` stores for a value, but it sees a callback's error.
        result = outcome.then(Future.wait)
        self._thread.submit(self._run, job, outcome)
        return result

    def _run(self, job: Callable[[], torch.Tensor], outcome: Future[torch.Tensor]) -> None:
        try:
            # The other ranks may be in the middle of the failed job, and would misread the next.
            if self._failure is not None:
                raise Error(
                    "ddp_hook: the process group cannot be used again after this failure: "
                    f"{self._failure}",
                    code=Code.FAILED_PRECONDITION,
                )
            value = job()
        except Exception as error:
            self._failure = self._failure or f"{type(error).__name__}: {error}"
            outcome.set_exception(error)
        else:
            outcome.set_result(value)


def on_this_thread(job: Callable[[], torch.Tensor], source: torch.Tensor) -> Future[torch.Tensor]:
    """Runs a job that reads `source`. On CUDA its kernels go on a second stream."""
    future: Future[torch.Tensor] = Future(devices=[source.device] if source.is_cuda else None)
    if not source.is_cuda:
        future.set_result(job())
        return future
    stream = _second_stream(source.device)
    stream.wait_stream(torch.cuda.current_stream(source.device))
    source.record_stream(stream)
    with torch.cuda.stream(stream):
        # This records an event on the stream, and whoever waits for the future waits for that.
        future.set_result(job())
    return future


@functools.cache
def _second_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
