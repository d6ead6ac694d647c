"""The processes that share a job: this one alone, or the ranks that torchrun started."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from typing import Any

from ferrule.core.errors import CheckpointError, Code

#: Seconds of silence after which a rank counts as dead.
TIMEOUT = 60.0


class Coordinator:
    """Keeps a job's processes in step. This base class is for a job in one process."""

    rank = 0
    size = 1

    def __init__(self) -> None:
        #: The ranks of each machine.
        self.machines = [[0]]

    @property
    def neighbours(self) -> list[int]:
        """The ranks of this machine."""
        return next(ranks for ranks in self.machines if self.rank in ranks)

    def gather(self, value: Any) -> list[Any]:
        """Waits for every rank's `value`, which travels as JSON."""
        return [value]

    def require_healthy(self) -> None:
        """Raises once another rank has failed."""

    def agree(self, facts: Mapping[str, Any]) -> None:
        first, *others = self.gather(facts)
        for rank, theirs in enumerate(others, 1):
            for topic in first:
                if theirs.get(topic) != first[topic]:
                    raise CheckpointError(
                        f"the ranks disagree on the {topic}: rank 0 has {first[topic]!r}, "
                        f"and rank {rank} has {theirs.get(topic)!r}",
                        code=Code.FAILED_PRECONDITION,
                    )


def start(thread: threading.Thread) -> None:
    try:
        thread.start()
    except RuntimeError as error:
        raise CheckpointError(
            f"{error}; check the limits on threads and memory (`ulimit -u`, `ulimit -v`)",
            code=Code.RESOURCE_EXHAUSTED,
        ) from None
