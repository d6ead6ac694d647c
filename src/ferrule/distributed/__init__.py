"""Quantized collectives, on a torch process group or along a JAX mesh axis.

`group` is a process group or a one-axis DeviceMesh in PyTorch, where None means all ranks. In JAX
it is the name of an axis of `shard_map`, or a tuple of names. `timeout` is how many seconds a
PyTorch rank waits for the others in each step.
"""

from ferrule.core import saving as _saving
from ferrule.distributed.ddp import ddp_hook
from ferrule.distributed.gather import all_gather
from ferrule.distributed.maxima import amax
from ferrule.distributed.reduce import all_reduce, reduce_scatter

__all__ = ["all_gather", "all_reduce", "amax", "ddp_hook", "reduce_scatter"]

_saving.answer_for(__name__, "gathering", "reducing")
