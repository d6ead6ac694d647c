"""Quantized gradients for PyTorch's DistributedDataParallel."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, Final

from ferrule.core import frameworks
from ferrule.core.errors import Error
from ferrule.distributed.group import TIMEOUT, checked_timeout
from ferrule.distributed.reduce import all_reduce
from ferrule.kernels.adapter import Tensor
from ferrule.quant.options import is_integer
from ferrule.quant.recipes import Recipe
from ferrule.quant.training import Training, resolve_training

# Odd, so that no two buckets get one seed. `vary_seed` would not do: `all_reduce` varies the same
# bits by rank, and they repeat after 2**15 buckets.
_SEED_STRIDE: Final = 0x9E3779B97F4A7C15


def ddp_hook(
    recipe: Recipe | Training | str, *, seed: int | None = None, timeout: float = TIMEOUT
) -> Callable[[Any, Any], Any]:
    """A hook for `ddp.register_comm_hook(group, hook)`, where a `group` of None means all ranks.

    It takes the mean of each bucket of gradients with `all_reduce`, while the backward pass goes
    on. A training recipe stands for its `grad` recipe. With `seed`, rounding is stochastic, and
    differs for each step, bucket and rank. A new hook starts that sequence again, so give a resumed
    run another seed. Sparse and float64 gradients travel uncompressed. There is no Hadamard
    transform, and `Delayed` is refused.

    Every rank gets the same bits, and Inf or NaN on any rank makes that bucket NaN on all. As with
    torch's hooks, `join` divides by the whole group's size, and models that share a group must run
    in the same order on all ranks. A failure makes `backward()` raise a `RuntimeError`, after which
    the job must restart.

    On gloo, a thread takes the buckets in order. On NCCL they are queued on a second stream, and
    `timeout` covers only the start of each step's first bucket. With any other back end, or with
    `TORCH_DISTRIBUTED_DEBUG=DETAIL` on gloo, the backward pass waits for each bucket.
    """
    grad = resolve_training(recipe).grad
    if grad._rule.is_delayed:
        raise Error("ddp_hook: Delayed needs a state; use Current or a block recipe")
    if seed is not None and not (is_integer(seed) and 0 <= int(seed) < 2**64):
        raise Error(
            f"ddp_hook: seed is expected to be an integer from 0 to 2**64 - 1, but got {seed!r}"
        )
    timeout = checked_timeout("ddp_hook", timeout)
    mean = functools.partial(_mean, grad, seed, timeout)
    return frameworks.load("torch", "ddp").Hook(mean, timeout)  # type: ignore[no-any-return]


def _mean(
    recipe: Recipe, seed: int | None, timeout: float, x: Tensor, group: object, count: int
) -> Tensor:
    if seed is not None:
        seed = (int(seed) + count * _SEED_STRIDE) % 2**64
    return all_reduce(x, recipe, group, op="mean", seed=seed, timeout=timeout)
