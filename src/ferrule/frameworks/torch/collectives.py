"""A torch.distributed process group."""

from __future__ import annotations

import contextlib
import datetime
import hashlib
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Final, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from ferrule.core.errors import Code, DeviceError, Error
from ferrule.frameworks.collectives import Communicator
from ferrule.frameworks.torch.adapter import ADAPTER
from ferrule.frameworks.torch.failures import peer_failure
from ferrule.frameworks.torch.tensors import is_sharded
from ferrule.kernels.adapter import Tensor

# Every call opens with a message of this many int32, because gloo aborts the process and NCCL
# hangs when the sizes in a collective differ. Values ride in it as far as they fit.
_OPENING: Final = 256
_DESCRIPTION_BYTES: Final = 512
# Far from the tags that programs give their own messages.
_TAG: Final = 0x46455200
_BACKGROUND_TAG: Final = _TAG + 0x80
# NCCL's timed wait sleeps for a millisecond at a time. After this long, that adds at most 1%.
_SPIN_SECONDS: Final = 0.1
# Newer versions of torch deprecate the second name in favour of the first.
_all_gather: Final = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor


class Route(NamedTuple):
    """Stands for `group` in a call that Ferrule makes on a program's behalf."""

    group: Any
    #: Names the call in errors. The ranks compare it too.
    caller: str
    #: For a second thread, where `goes_by_pairs`. gloo matches collectives by their order, which
    #: two threads cannot keep, so such a call sends only messages with tags of its own.
    in_background: bool = False
    #: Whether an earlier call has compared the ranks' arguments, so that the host need not wait.
    agreed: bool = False


def goes_by_pairs(array: torch.Tensor, group: Any) -> bool:
    return array.is_cpu and "cpu:gloo" in dist.get_backend_config(group)


def goes_on_stream(array: torch.Tensor, group: Any) -> bool:
    """Whether the collectives are queued on a stream, which can wait in the host's place."""
    return f"{array.device.type}:nccl" in dist.get_backend_config(group)


class TorchCommunicator(Communicator):
    adapter, xp = ADAPTER, torch

    def __init__(self, caller: str, array: torch.Tensor, group: Any, timeout: float) -> None:
        if is_sharded(array):
            raise DeviceError(f"{caller}: it takes each rank's own tensor; use DTensor.to_local()")
        route = group if isinstance(group, Route) else Route(group, caller)
        self._caller, self._device = route.caller, array.device
        self._group, self._timeout = process_group(route.caller, route.group), timeout
        self.size = self._group.size()
        self._by_pairs = goes_by_pairs(array, self._group)
        self._on_stream = goes_on_stream(array, self._group)
        self._in_background, self._agreed = route.in_background, route.agreed

    @property
    def rank(self) -> int:
        return int(self._group.rank())

    @contextlib.contextmanager
    def checking(self) -> Iterator[None]:
        try:
            yield
        except Error as error:
            if not self._agreed:
                with contextlib.suppress(Error):
                    self.agree(f"that failed with: {error}")
            raise

    def agree(self, description: str, values: Tensor = None) -> Tensor:
        if self._agreed:  # The ranks have compared this call already, so the host reads nothing.
            largest = values.clone()
            self._maximize(largest)
            return largest
        description = f"{self._caller} {description}"
        own = _fingerprint(description)
        count = 0 if values is None else len(values)
        message = torch.zeros(
            max(_OPENING, len(own) + count), dtype=torch.int32, device=self._device
        )
        # A plain copy to a GPU would wait for the stream, with no timeout.
        words = torch.tensor(own, dtype=torch.int32, device="cpu", pin_memory=message.is_cuda)
        message[: len(own)].copy_(words, non_blocking=True)
        if count:
            message[len(own) : len(own) + count] = values
        self._maximize(message[:_OPENING], for_host=True)
        if message[: len(own)].tolist() != own:
            raise self._disagreement(description)
        self._agreed = True
        if len(message) > _OPENING:
            self._maximize(message[_OPENING:])
        return message[len(own) : len(own) + count]

    def gather(self, parts: Sequence[Tensor]) -> list[Tensor]:
        def start(part: Any, whole: Any) -> Any:
            flat = part.contiguous().view(-1)
            return _all_gather(whole.view(-1), flat, self._group, async_op=True)

        wholes = [part.new_empty((self.size, *part.shape)) for part in parts]
        if self._by_pairs:
            self._swap([part.contiguous().expand(self.size, *part.shape) for part in parts], wholes)
        else:
            self._finish(lambda: list(map(start, parts, wholes)))
        return wholes

    def exchange(self, parts: Sequence[Tensor]) -> list[Tensor]:
        def start(part: Any, answer: Any) -> Any:
            sent = part.contiguous()
            return dist.all_to_all_single(answer, sent, group=self._group, async_op=True)

        answers = [part.new_empty(part.shape) for part in parts]
        if self._by_pairs:
            self._swap([part.contiguous() for part in parts], answers)
        else:
            self._finish(lambda: list(map(start, parts, answers)))
        return answers

    def pad(self, rows: Tensor, count: int) -> Tensor:
        return torch.nn.functional.pad(rows, (0, count))

    def add_rows(self, rows: Tensor) -> Tensor:
        if not rows.is_cpu or len(rows) < 2:
            return rows.sum(0)
        # NumPy asks for huge pages. On torch's small ones, faults take longer than the sum.
        total = torch.add(*rows[:2], out=torch.from_numpy(np.empty(rows.shape[1], np.float32)))
        for row in rows[2:]:
            total += row
        return total

    def amax_bits(self, x: Tensor) -> Tensor:
        ends = torch.stack(torch.aminmax(x)).float() if x.numel() else x.new_zeros(1).float()
        return (ends.view(torch.int32) & 0x7FFFFFFF).amax(0, keepdim=True)

    def nan_if(self, x: Tensor, condition: Tensor) -> Tensor:
        if self._on_stream:  # Reading the flag would make the host wait for the whole call.
            return x.masked_fill_(condition.reshape(()), math.nan)
        return torch.full_like(x, math.nan) if condition else x

    def shared(self, value: Tensor, differs: Tensor, problem: str) -> Tensor:
        if differs:
            raise Error(f"{self._caller}: {problem}", code=Code.FAILED_PRECONDITION)
        return value

    def without_gradient(self, result: Tensor, source: Tensor) -> Tensor:
        if source.requires_grad and torch.is_grad_enabled():
            raise Error(
                f"{self._caller}: it has no gradient, but x requires one; detach it, or call "
                "under torch.no_grad()",
                code=Code.UNIMPLEMENTED,
            )
        return result

    def _swap(self, outgoing: Sequence[Tensor], incoming: Sequence[Tensor]) -> None:
        """Sends row r of each outgoing tensor to rank r, whose answer goes to that incoming row.

        gloo's own collectives often use a link one way at a time: the message that a rank is ready
        to receive queues behind the data that it sends. Here all receives are posted first.
        """
        peers = [(self.rank + step) % self.size for step in range(1, self.size)]
        tag = _BACKGROUND_TAG if self._in_background else _TAG

        def start() -> list[Any]:
            works = [
                move([rows[peer]], peer, tag + index)
                for move, tensors in ((self._group.recv, incoming), (self._group.send, outgoing))
                for index, rows in enumerate(tensors)
                for peer in peers
                if rows.numel()
            ]
            for source, target in zip(outgoing, incoming, strict=True):
                target[self.rank] = source[self.rank]
            return works

        self._finish(start)

    def _maximize(self, values: torch.Tensor, *, for_host: bool = False) -> None:
        """Overwrites `values` with the largest on any rank."""
        if self._in_background:
            values.copy_(self.gather([values])[0].amax(0))
        else:
            self._finish(lambda: self._start_maximum(values), for_host=for_host)

    def _start_maximum(self, values: torch.Tensor) -> list[Any]:
        options = dist.AllreduceOptions()
        options.timeout = datetime.timedelta(seconds=self._timeout)
        options.reduceOp = dist.ReduceOp.MAX
        return [self._group.allreduce([values], options)]

    def _finish(self, start: Callable[[], list[Any]], *, for_host: bool = False) -> None:
        """Orders later work after a collective. `for_host` is for a result that the host reads."""
        try:
            for work in start():
                if not self._on_stream:
                    # gloo keeps to the timeout of the options, and then closes its connections,
                    # which tells the other ranks.
                    work.wait(datetime.timedelta(seconds=self._timeout + 1))
                elif for_host:
                    _spin_until_complete(work)
                    work.wait(datetime.timedelta(seconds=self._timeout))
                else:
                    work.wait()  # With no timeout, only the current stream waits.
        except RuntimeError as error:
            label = f"{self._caller} on rank {self.rank} (timeout={self._timeout:g})"
            failure = peer_failure(label, error) or Error(f"{label}: {error}", code=Code.UNKNOWN)
            raise failure from error

    def _disagreement(self, description: str) -> Error:
        text = description.encode()[:_DESCRIPTION_BYTES].ljust(_DESCRIPTION_BYTES)
        (texts,) = self.gather([torch.tensor(list(text), dtype=torch.uint8, device=self._device)])
        ranks: dict[str, list[int]] = {}
        for rank, row in enumerate(texts.tolist()):
            ranks.setdefault(bytes(row).decode(errors="replace").strip(), []).append(rank)
        lines = [
            f"  rank {', '.join(map(str, some[:8]))}{', ...' * (len(some) > 8)}: {call}"
            for call, some in list(ranks.items())[:8]
        ]
        message = "\n".join([f"{self._caller}: the ranks disagree on this call:", *lines])
        return Error(message, code=Code.FAILED_PRECONDITION)


def _spin_until_complete(work: Any) -> None:
    deadline = time.monotonic() + _SPIN_SECONDS
    while not work.is_completed() and time.monotonic() < deadline:
        time.sleep(0)


def process_group(caller: str, group: Any) -> Any:
    if not dist.is_initialized():
        raise Error(
            f"{caller}: there is no process group; call torch.distributed.init_process_group first",
            code=Code.FAILED_PRECONDITION,
        )
    if isinstance(group, dist.DeviceMesh) and group.ndim == 1:
        group = group.get_group()
    group = dist.group.WORLD if group is None else group
    if not isinstance(group, dist.ProcessGroup):
        raise Error(
            f"{caller}: group is expected to be a process group that holds this rank, a DeviceMesh "
            f"with one axis, or None, but got {group!r}"
        )
    return group


def _fingerprint(description: str) -> list[int]:
    """Two int32 and their complements: the maxima of these are a rank's own only if all agree."""
    digest = hashlib.blake2b(description.encode(), digest_size=8).digest()
    words = [int.from_bytes(digest[start : start + 4], "little", signed=True) for start in (0, 4)]
    return [*words, *(~word for word in words)]


connect = TorchCommunicator
