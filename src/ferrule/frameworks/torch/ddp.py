"""The communication hook that DistributedDataParallel calls for each bucket of gradients."""

# DDP compares the hook's annotations with its own classes, so they must not become strings.

import datetime
import itertools
import weakref
from collections.abc import Callable
from typing import Any, Final

import torch
import torch.distributed as dist
from torch.futures import Future

from ferrule.core.errors import Code, Error
from ferrule.frameworks.torch.background import Worker, on_this_thread
from ferrule.frameworks.torch.collectives import Route, goes_by_pairs, goes_on_stream, process_group

_COMPRESSED: Final = (torch.float32, torch.bfloat16, torch.float16)
_SERIALS: Final = itertools.count()


class _Shared:
    """What the hooks on one process group share. One worker keeps their buckets in one order."""

    def __init__(self) -> None:
        self.worker = Worker()
        self._serials: set[int] = set()

    def number_of(self, serial: int) -> int:
        """A hook's place among those on this group, which no rank's other hooks can change."""
        self._serials.add(serial)
        return sorted(self._serials).index(serial)


_SHARED: Final[weakref.WeakKeyDictionary[Any, _Shared]] = weakref.WeakKeyDictionary()


class Hook:
    """`mean` takes a bucket's values, a group, and the count of the buckets before it."""

    def __init__(
        self, mean: Callable[[torch.Tensor, Route, int], torch.Tensor], timeout: float
    ) -> None:
        self.__name__ = self.__qualname__ = "ddp_hook"  # DDP logs them.
        self._mean, self._timeout = mean, timeout
        self._serial, self._count = next(_SERIALS), 0

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, state: object, bucket: dist.GradBucket) -> Future[torch.Tensor]:
        if isinstance(bucket, tuple):
            raise Error(
                "ddp_hook: it needs DDP's buckets, and optimize_ddp='python_reducer' makes none",
                code=Code.UNIMPLEMENTED,
            )
        group, values = process_group("ddp_hook", state), bucket.buffer().detach()
        if values.is_sparse or values.dtype not in _COMPRESSED:
            return _uncompressed_mean(values, group, self._timeout)
        shared = _SHARED.get(group) or _SHARED.setdefault(group, _Shared())
        route = Route(
            group,
            f"ddp_hook {shared.number_of(self._serial)}, bucket {bucket.index()}",
            # At that level torch compares the ranks' counts of messages, which a thread upsets.
            in_background=goes_by_pairs(values, group)
            and dist.get_debug_level() != dist.DebugLevel.DETAIL,
            agreed=goes_on_stream(values, group) and bucket.index() > 0,
        )
        count, self._count = self._count, self._count + 1

        def job() -> torch.Tensor:
            # In place, or DDP would hold a second copy of every gradient.
            return values.copy_(self._mean(values, route, count))

        # NCCL has no tags, and can deadlock if two threads race, even on two groups. But it only
        # queues work, so it overlaps without a thread.
        return shared.worker.start(job) if route.in_background else on_this_thread(job, values)


def _uncompressed_mean(values: torch.Tensor, group: Any, timeout: float) -> Future[torch.Tensor]:
    options = dist.AllreduceOptions()
    options.timeout = datetime.timedelta(seconds=timeout)
    work = group.allreduce([values.div_(group.size())], options)
    return work.get_future().then(lambda done: done.value()[0])
