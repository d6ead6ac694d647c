"""Quantized collectives, on a torch process group or along a JAX mesh axis.

`group` is a process group or a one-axis DeviceMesh in PyTorch, where None means all ranks. In JAX
it is the name of an axis of `shard_map`, or a tuple of names. `timeout` is how many seconds a
PyTorch rank waits for the others in each step.

In PyTorch, a call opens with an all-reduce of 1 KiB, in which the ranks compare their arguments. Up
to 252 maxima travel in it, and a longer list takes one more collective. The host reads the answer,
so a call waits for the GPU's stream, cannot be captured in a CUDA graph, and breaks a compiled
graph. Calls on DTensors compare nothing, and wait as long as their process group does.

    What happens                         What the other ranks raise
    The calls differ, or one is invalid  An `Error` with each rank's call; the group can go on
    A rank dies                          UNAVAILABLE if its connection closes, or else as below
    A rank does not arrive               DEADLINE_EXCEEDED, after `timeout` seconds

After the last two the job must restart. With NCCL the error is an `NcclError`, and `timeout` covers
only the opening all-reduce. A rank that is lost after it is left to the group's own timeout.

In JAX, failures arrive as `JaxRuntimeError`, and a dead process ends the others after the
`heartbeat_timeout_seconds` of `jax.distributed.initialize`. They wait without limit for a live one
that never makes the call, so let an error while tracing end its process.
"""

from ferrule.core import saving as _saving
from ferrule.distributed.ddp import ddp_hook
from ferrule.distributed.gather import all_gather
from ferrule.distributed.maxima import amax
from ferrule.distributed.reduce import all_reduce, reduce_scatter

__all__ = ["all_gather", "all_reduce", "amax", "ddp_hook", "reduce_scatter"]

_saving.answer_for(__name__, "gathering", "reducing")
