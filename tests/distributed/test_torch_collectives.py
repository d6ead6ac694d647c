"""The collectives on gloo process groups."""

import contextlib
import os
import runpy
import time
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ferrule
from ferrule.distributed import all_gather, all_reduce, amax, reduce_scatter
from tests.distributed.rank_groups import on_ranks
from tests.distributed.sharded_cases import (
    DELAYED,
    RECIPES,
    STEP,
    assert_same_bits,
    assert_within_bound,
    gaussians,
    modelled_sum,
    options_for,
    scale_layouts,
    varied,
)
from tests.frameworks.torch.test_sharding import CommDebugMode, mesh_of, torch
from tests.support import ROOT

dist = torch.distributed


def own(arrays):
    return torch.tensor(arrays[dist.get_rank()])


def assert_same_on_all_ranks(tensor):
    everyone = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, tensor.float().numpy().tobytes())
    assert len(set(everyone)) == 1


def check_gather(name, shard_shape, axis, **options):
    shards = [varied(*shard_shape, seed=rank) for rank in range(dist.get_world_size())]
    x, options = own(shards), options | options_for(name)
    shared = {"amax": amax(x)} if name in ("fp8", "nvfp4", "nvfp4-2d") else {}
    found = all_gather(ferrule.quantize(x, RECIPES[name], **options, **shared), axis=axis)
    expected = ferrule.quantize(np.concatenate(shards, axis), RECIPES[name], **options)
    assert_same_bits(found, expected, f"{name} {shard_shape} {axis} {options}")
    assert_array_equal(found.dequantize(), expected.dequantize())


@pytest.mark.parametrize("name", RECIPES)
@on_ranks("torch", 2, 4)
def test_all_gather_equals_quantizing_the_whole(name):
    side = 128 if name in ("fp8-block", "1x128") else 32
    for scale_layout in scale_layouts(name):
        check_gather(name, (side, 96), 0, scale_layout=scale_layout)
        check_gather(name, (32, side), -1, scale_layout=scale_layout, layout="colwise")
    check_gather(name, (128, 32), 0, scale_layout=scale_layouts(name)[-1])
    check_gather(name, (2, side, 32), 0)
    check_gather(name, (0, 32), 0)


@on_ranks("torch", 2)
def test_all_gather_refuses_what_it_cannot_join():
    x = own([varied(100, 128, seed=rank) for rank in range(2)])
    for name, axis in (("fp8-block", 0), ("fp8-channel", 1)):
        with pytest.raises(ferrule.ShapeError, match=f"cannot be joined along axis {axis}"):
            all_gather(ferrule.quantize(x, name), axis=axis)
    for name in ("fp8", "nvfp4"):
        with pytest.raises(ferrule.Error, match="a scale of their own; quantize with amax="):
            all_gather(ferrule.quantize(x, name))


@pytest.mark.parametrize("count", [3, 300])
@on_ranks("torch", 2, 4)
def test_many_delayed_states_update_together(count):
    states = single = DELAYED.init(count)
    for step in range(2):
        tensors = varied(dist.get_world_size(), count, 8, seed=step)
        mine = own(tensors)
        quantized = [ferrule.quantize(mine[i], DELAYED, state=states[i]) for i in range(count)]
        with CommDebugMode() as traffic:
            states = DELAYED.update(states, amax(quantized))
        assert traffic.get_total_counts() == (1 if count <= 252 else 2)
        single = DELAYED.update(single, np.abs(tensors).max((0, 2)))
    assert_array_equal(states.history, single.history)
    assert_array_equal(states.multiplier, single.multiplier)


@on_ranks("torch", 4)
def test_amax_takes_uneven_tensors_and_any_group():
    rank, tiny = dist.get_rank(), np.float32(1e-44)
    x = torch.tensor([np.nan, -tiny * rank, 0][: 3 * (rank > 0)], dtype=torch.float32)
    assert_array_equal(amax(x), [tiny * 3])
    assert_array_equal(amax(x, mesh_of(2)["b"]), [tiny * (rank | 1)])
    assert_array_equal(amax([x], mesh_of(2).get_group(0)), [[tiny * (rank | 2)]])


@pytest.mark.parametrize("name", STEP)
@on_ranks("torch", 2, 4)
def test_sums_keep_to_their_bound_and_are_equal_on_all_ranks(name):
    size, rank = dist.get_world_size(), dist.get_rank()
    tensors = gaussians(size, size * 3, 128)
    found, rows = reduce_scatter(own(tensors), RECIPES[name]), slice(3 * rank, 3 * rank + 3)
    assert_within_bound(found, tensors, name, rows)
    if name in ("mxfp8", "mxfp4", "nvfp4"):
        assert_allclose(found, modelled_sum(tensors, name)[rows], rtol=0, atol=1e-6)
    for shape in ((7, 45), ()):
        tensors = gaussians(size, *shape)
        found = all_reduce(own(tensors), RECIPES[name])
        assert_within_bound(found, tensors, name, requantized=True)
        assert_same_on_all_ranks(found)


@on_ranks("torch", 4)
def test_sums_are_taken_in_float32():
    # Each term is exact in MXFP8, and bfloat16 would lose the small ones on the way.
    x = torch.full((4, 32), [256.0, 0.5, 0.5, -256.0][dist.get_rank()], dtype=torch.bfloat16)
    assert torch.equal(all_reduce(x, "mxfp8"), torch.ones_like(x))
    found = reduce_scatter(x, "mxfp8", axis=1, op="mean")
    assert (found.dtype, found.tolist()) == (torch.bfloat16, [[0.25] * 8] * 4)
    assert all_reduce(x[:0], "nvfp4").shape == (0, 32)
    assert reduce_scatter(x[:0], "mxfp4").shape == (0, 32)


@on_ranks("torch", 4)
def test_stochastic_errors_cancel_between_ranks():
    (x,) = gaussians(1, 64, 128)
    rows = np.split(x, 4)[dist.get_rank()]
    error = reduce_scatter(torch.tensor(x), "mxfp4", op="mean", seed=5).numpy() - rows
    alone = ferrule.fake_quantize(rows, "mxfp4", seed=5) - rows
    assert 0.4 < error.std() / alone.std() < 0.6
    assert_same_on_all_ranks(all_reduce(torch.tensor(x), "nvfp4", seed=torch.tensor([5])))


@on_ranks("torch", 2)
def test_inf_and_nan_are_never_hidden():
    for bad in (np.nan, -np.inf):
        for name in ("fp8", "mxfp4", "nvfp4"):
            x = torch.ones(2, 32)
            x[0, 0] = bad if dist.get_rank() else 1
            assert all_reduce(x, name).isnan().all()
            assert reduce_scatter(x, name).isnan().all()
    assert all_reduce(torch.full((3,), 3e38), "fp8").isnan().all()


@on_ranks("torch", 2)
def test_a_compiled_function_may_call_them():
    def mean(x):
        return all_reduce(x * 2, "mxfp8", op="mean") + 1

    x = own(gaussians(2, 64))
    assert torch.equal(torch.compile(mean, backend="eager")(x), mean(x))


@on_ranks("torch", 2)
def test_bad_arguments():
    x = torch.ones(3, 32)
    for call, words in [
        (lambda: reduce_scatter(x, "mxfp8"), "axis 0 to be a multiple of 2"),
        (lambda: reduce_scatter(x, "mxfp8", axis=2), "has no axis 2"),
        (lambda: all_reduce(x, DELAYED), "Delayed needs a state"),
        (lambda: all_reduce(x, "mxfp8", op="max"), "'sum' or 'mean'"),
        (lambda: all_reduce(x.double(), "mxfp8"), "dtype of x"),
        (lambda: all_reduce(x.clone().requires_grad_(), "mxfp8"), "no gradient"),
        (lambda: all_reduce(x, "mxfp8", "data"), "group is expected to be a process group"),
        (lambda: all_reduce(x, "mxfp8", timeout=0), "timeout is expected"),
        (lambda: all_reduce(x.numpy(), "mxfp8"), "PyTorch and JAX arrays"),
        (lambda: all_gather(x), "expected to be a Quantized"),
        (lambda: amax(ferrule.quantize(x, "mxfp8")), "has no amax"),
    ]:
        with pytest.raises(ferrule.Error, match=words):
            call()


def test_there_must_be_a_process_group():
    with pytest.raises(ferrule.Error, match="init_process_group"):
        all_reduce(torch.ones(32), "mxfp8")


@on_ranks("torch", 2, 4)
def test_ranks_that_disagree_all_hear_of_it_and_can_go_on():
    odd, x = dist.get_rank() == 1, torch.ones(4, 32)
    for call, words in [
        (lambda: all_reduce(x, "nvfp4" if odd else "mxfp8"), "rank 1: all_reduce .* as nvfp4"),
        (lambda: reduce_scatter(x.repeat(1 + odd, 1), "mxfp8"), r"rank 1: .*float32\[8, 32\]"),
        (lambda: all_gather(ferrule.quantize(x[odd:], "mxfp8")), r"rank 1: .*shape=\(3, 32\)"),
        (lambda: amax([x] * (300 if odd else 2)), "rank 1: amax of 300 tensors"),
        (lambda: amax(x) if odd else all_reduce(x, "fp8"), "rank 0.*: all_reduce"),
        (lambda: all_reduce(x, "mxfp9" if odd else "mxfp8"), "unknown recipe 'mxfp9'"),
    ]:
        with pytest.raises(ferrule.Error, match=words):
            call()
    assert torch.equal(all_reduce(x, "mxfp8", op="mean"), x)


@on_ranks("torch", 2, spoils=True)
def test_a_rank_that_never_calls_costs_only_the_timeout():
    if dist.get_rank() == 0:
        with pytest.raises(ferrule.Error, match=r"timeout=0\.5") as caught:
            all_reduce(torch.ones(32), "mxfp8", timeout=0.5)
        assert caught.value.code is ferrule.Code.DEADLINE_EXCEEDED
        dist.destroy_process_group()  # It would block if gloo were still waiting.


@on_ranks("torch", 4, dying=[2])
def test_a_rank_that_dies_in_the_middle_gives_the_others_an_error():
    if dist.get_rank() == 2:
        from ferrule.frameworks.torch.collectives import TorchCommunicator

        TorchCommunicator.exchange = lambda *_: (time.sleep(0.1), os._exit(1))
    with pytest.raises(ferrule.Error, match="cannot be used again") as caught:
        all_reduce(torch.ones(4, 4096), "mxfp8", timeout=3)
    assert caught.value.code in (ferrule.Code.UNAVAILABLE, ferrule.Code.DEADLINE_EXCEEDED)


@contextlib.contextmanager
def as_if_on_nccl():
    """gloo carries the calls that NCCL would get. Yields each wait's timeout and each host read."""
    events = []

    def recorded(owner, name, describe):
        function = getattr(owner, name)

        def call(self, *args):
            events.append(describe(*args))
            return function(self, *args)

        return mock.patch.object(owner, name, call)

    with (
        mock.patch.object(dist, "get_backend_config", lambda group: "cpu:nccl"),
        recorded(dist.Work, "wait", lambda timeout=None: timeout and timeout.total_seconds()),
        recorded(torch.Tensor, "tolist", lambda: "read"),
        recorded(torch.Tensor, "item", lambda: "read"),
        recorded(torch.Tensor, "__bool__", lambda: "read"),
    ):
        yield events


@on_ranks("torch", 1, 2, 4)
def test_the_path_for_nccl_gives_the_bits_of_that_for_gloo():
    x = own(gaussians(dist.get_world_size(), 8, 128))
    infinite = x / (dist.get_rank() > 0)

    def results():
        found = [amax([x * i for i in range(300)]), all_reduce(x[0, 0], "fp8")]
        for recipe in ("fp8", "fp8-channel", RECIPES["1x128"], "mxfp8", "nvfp4"):
            for values in (x, x.bfloat16().T, x[:0], infinite):
                found.append(all_reduce(values, recipe, op="mean", seed=3))
                found.append(reduce_scatter(values, recipe, axis=1))
        return [tensor.float().numpy() for tensor in found]

    with as_if_on_nccl():
        found = results()
        for name in RECIPES:
            check_gather(name, (128, 128), 0, scale_layout=scale_layouts(name)[-1])
            check_gather(name, (0, 32), 0)
    for pair in zip(found, results(), strict=True):
        assert_array_equal(*pair, strict=True)


@on_ranks("torch", 2)
def test_on_nccl_the_host_waits_for_the_opening_alone():
    x = torch.ones(4, 32)
    for call, later_collectives in [
        (lambda: all_reduce(x, "mxfp8", timeout=70), 5),
        (lambda: reduce_scatter(x, "nvfp4", timeout=70), 2),
        (lambda: all_gather(ferrule.quantize(x, "mxfp8"), timeout=70), 2),
        (lambda: amax([x] * 300, timeout=70), 1),
    ]:
        with as_if_on_nccl() as events:
            call()
        assert events == [70, "read", *[None] * later_collectives]


@on_ranks("torch", 2, spoils=True)
def test_on_nccl_ranks_that_disagree_or_never_call_are_reported():
    x = torch.ones(32)
    with as_if_on_nccl():
        with pytest.raises(ferrule.Error, match=r"rank 1: all_reduce .* as nvfp4"):
            all_reduce(x, "nvfp4" if dist.get_rank() else "mxfp8")
        if dist.get_rank() == 0:
            with pytest.raises(ferrule.Error, match=r"timeout=0\.5") as caught:
                all_reduce(x, "mxfp8", timeout=0.5)
            assert caught.value.code is ferrule.Code.DEADLINE_EXCEEDED


def test_the_cause_that_nccl_gives_is_kept():
    from ferrule.frameworks.torch.failures import peer_failure

    report = (
        "NCCL error in: ProcessGroupNCCL.cpp:3699, remote process exited or there was a network "
        "error, NCCL version 2.28.9\nncclRemoteError: A call failed.\nLast error:\nsocket closed"
    )
    error = peer_failure("all_gather", dist.DistBackendError(report))
    assert isinstance(error, ferrule.NcclError)
    assert str(error).startswith("all_gather: ")
    assert "socket closed" in str(error)
    assert peer_failure("all_gather", RuntimeError("out of memory")) is None


@on_ranks("torch", 2)
def test_training_with_quantized_gradients_tracks_the_plain_run():
    example = runpy.run_path(str(ROOT / "examples/data_parallel.py"))
    plain, plain_weights = example["train"]()
    assert plain[-1] < plain[0] / 20
    for recipe, tolerance in (("mxfp8", 0.02), ("nvfp4", 0.1)):
        losses, weights = example["train"](recipe)
        assert_allclose(losses, plain, rtol=tolerance)
        assert not torch.equal(weights, plain_weights)
        assert_same_on_all_ranks(weights)
