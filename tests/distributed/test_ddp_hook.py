"""The hook for DistributedDataParallel, on gloo process groups."""

import contextlib
import pickle
import threading
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import ferrule
from ferrule.distributed import all_reduce, ddp_hook
from tests.distributed.rank_groups import on_ranks
from tests.distributed.test_torch_collectives import as_if_on_nccl, assert_same_on_all_ranks
from tests.frameworks.torch.test_sharding import torch
from tests.support import run_python

dist, nn = torch.distributed, torch.nn
SIZE = 256


class Chain(nn.Module):
    """Its gradients are the rows of its input, last row first. `between` runs between them."""

    def __init__(self, count=3, between=None):
        super().__init__()
        self.weights = nn.ParameterList(torch.zeros(SIZE) for _ in range(count))
        self.between = between

    def forward(self, rows):
        total = 0
        for weight, row in zip(self.weights, rows, strict=False):
            total = total + (weight * row).sum()
            if self.between:
                total.register_hook(lambda _: self.between())
        return total


def hooked(model, hook=None, group=None, bucket_cap_mb=1e-4, **options):
    """With a bucket for each parameter: from the first step if it looks for unused ones."""
    ddp = nn.parallel.DistributedDataParallel(
        model, process_group=group, bucket_cap_mb=bucket_cap_mb, **options
    )
    ddp.register_comm_hook(group, hook or ddp_hook("mxfp8", timeout=20))
    return ddp


def inputs(step=0, dtype=torch.float32):
    """Each rank's rows."""
    generator = torch.Generator().manual_seed(step)
    return torch.randn(dist.get_world_size(), 3, SIZE, generator=generator).to(dtype)


def gradients(ddp, rows):
    ddp.zero_grad()
    ddp(rows).backward()
    return torch.stack([weight.grad for weight in ddp.parameters() if weight.grad is not None])


def rounded_mean(everyone, recipe="mxfp8"):
    """What an MX recipe should give, with no collective."""
    total = sum(ferrule.fake_quantize(rows.float(), recipe) for rows in everyone)
    return ferrule.fake_quantize(total / len(everyone), recipe).to(everyone.dtype)


def check_steps(ddp, recipe="mxfp8", dtype=torch.float32):
    for step in range(3):  # DDP makes new buckets after one step, or two with a static graph.
        everyone = inputs(step, dtype)
        found = gradients(ddp, everyone[dist.get_rank()])
        assert_array_equal(found.float(), rounded_mean(everyone, recipe).float())


@contextlib.contextmanager
def before_each_bucket(action):
    def call(*args, **options):
        action()
        return all_reduce(*args, **options)

    with mock.patch("ferrule.distributed.ddp.all_reduce", call):
        yield


@pytest.mark.parametrize(
    "option", [None, "gradient_as_bucket_view", "find_unused_parameters", "static_graph"]
)
@on_ranks("torch", 2)
def test_every_rank_gets_the_rounded_mean(option):
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        check_steps(hooked(Chain().to(dtype), **{option: True} if option else {}), dtype=dtype)


@on_ranks("torch", 2)
def test_a_training_recipe_stands_for_that_of_its_gradients():
    check_steps(hooked(Chain(), ddp_hook("mxfp8-training")))
    hook = ddp_hook(ferrule.recipes.Training("fp8", "fp8", "mxfp4"))
    check_steps(hooked(Chain(), pickle.loads(pickle.dumps(hook))), "mxfp4")


@on_ranks("torch", 4)
def test_the_state_is_the_group():
    check_steps(hooked(Chain()))
    rank, (group, _) = dist.get_rank(), dist.new_subgroups(2)
    if rank == 0:
        ddp_hook("fp8")  # A hook that is not used on the group is no business of its other ranks.
    found = gradients(hooked(Chain(), group=group), inputs()[rank])
    assert_array_equal(found, rounded_mean(inputs()[rank & 2 :][:2]))


@on_ranks("torch", 2)
def test_no_sync_and_join():
    rank, ddp = dist.get_rank(), hooked(Chain(), find_unused_parameters=True)
    with ddp.no_sync():
        assert_array_equal(gradients(ddp, inputs(0)[rank]), inputs(0)[rank])
    ddp(inputs(1)[rank]).backward()
    found = torch.stack([weight.grad for weight in ddp.parameters()])
    assert_array_equal(found, rounded_mean(inputs(0) + inputs(1)))
    with ddp.join():
        for step in range(1 + 2 * rank):
            everyone = inputs(step)
            everyone[0] *= step == 0
            assert_array_equal(gradients(ddp, everyone[rank]), rounded_mean(everyone))


@on_ranks("torch", 2)
def test_a_compiled_model():
    check_steps(torch.compile(hooked(Chain(), bucket_cap_mb=1), backend="aot_eager"))
    unbucketed = torch._dynamo.config.patch(optimize_ddp="python_reducer")
    with unbucketed, pytest.raises(ferrule.Error, match="python_reducer"):
        gradients(hooked(Chain()), inputs()[0])


@on_ranks("torch", 2)
def test_inf_and_nan_reach_every_rank():
    ddp = hooked(Chain(), ddp_hook("mxfp4"), find_unused_parameters=True)
    for bad in (np.inf, np.nan):
        everyone = inputs()
        everyone[1, 1, 7] = bad
        found = gradients(ddp, everyone[dist.get_rank()])
        assert found.isnan().sum(1).tolist() == [0, SIZE, 0]
    check_steps(ddp, "mxfp4")


@on_ranks("torch", 2)
def test_a_seed_rounds_each_step_and_bucket_anew():
    def run(seed):
        ddp = hooked(Chain(), ddp_hook("mxfp4", seed=seed), find_unused_parameters=True)
        return torch.cat([gradients(ddp, row.expand(3, SIZE)) for _ in range(8)])

    row = inputs()[0, 0]
    found = run(5)
    assert len(found.unique(dim=0)) == 24
    assert (found.mean(0) - row).std() < 0.4 * (found - row).std()
    assert torch.equal(run(np.int64(5)), found)
    assert not torch.equal(run(2**64 - 1), found)
    assert_same_on_all_ranks(found)


@on_ranks("torch", 2)
def test_sparse_and_float64_gradients_are_not_compressed():
    rank, everyone = dist.get_rank(), inputs(dtype=torch.float64)
    assert_array_equal(gradients(hooked(Chain().double()), everyone[rank]), everyone.mean(0))
    table = hooked(nn.Embedding(3, SIZE, sparse=True))
    (table(torch.arange(3)) * inputs()[rank]).sum().backward()
    assert_array_equal(table.module.weight.grad.to_dense(), inputs().mean(0))


@on_ranks("torch", 2)
def test_fewer_bytes_travel():
    sent, send = [], dist.ProcessGroup.send

    def counted(group, tensors, *args):
        sent.append(tensors[0].nbytes)
        return send(group, tensors, *args)

    for recipe, share in (("mxfp8", 33 / 128), ("nvfp4", 9 / 64)):
        ddp = hooked(nn.Linear(256, 256, bias=False), ddp_hook(recipe))
        sent.clear()
        with mock.patch.object(dist.ProcessGroup, "send", counted):
            ddp(torch.ones(256)).sum().backward()
        # Each of two ranks sends the whole gradient's bytes in a plain all-reduce.
        assert 0 < sum(sent) - share * ddp.module.weight.nbytes < 1100


@on_ranks("torch", 2)
def test_the_backward_pass_goes_on_while_a_bucket_is_held_up():
    events, started, released = [], threading.Event(), threading.Event()

    def between():
        if events:
            assert started.wait(20)
        events.append("layer")
        if len(events) == 3:
            released.set()

    def hold():
        started.set()
        assert released.wait(20)
        events.append("bucket")

    ddp = hooked(Chain(between=between), find_unused_parameters=True)
    with before_each_bucket(hold):
        found = gradients(ddp, inputs()[dist.get_rank()])
    assert events == ["layer"] * 3 + ["bucket"] * 3
    assert_array_equal(found, rounded_mean(inputs()))


@on_ranks("torch", 2, 4)
def test_other_collectives_may_come_before_or_after_a_bucket():
    rank, size = dist.get_rank(), dist.get_world_size()
    sums, started, released = [], threading.Event(), threading.Event()

    def between():
        # Rank 0 begins its first bucket before these, and the others only after all of them.
        if rank == 0 and sums:
            assert started.wait(20)
        plain = torch.ones(SIZE)
        dist.all_reduce(plain)
        sums.append(plain + all_reduce(torch.ones(SIZE), "mxfp8"))
        if len(sums) == 6:
            released.set()

    def hold():
        started.set()
        assert rank == 0 or released.wait(20)

    models = [hooked(Chain(between=between), find_unused_parameters=True) for _ in range(2)]
    with before_each_bucket(hold):
        sum(ddp(inputs(index)[rank]) for index, ddp in enumerate(models)).backward()
    assert_array_equal(torch.stack(sums), np.full((6, SIZE), 2 * size))
    for index, ddp in enumerate(models):
        found = torch.stack([weight.grad for weight in ddp.parameters()])
        assert_array_equal(found, rounded_mean(inputs(index)))


@on_ranks("torch", 2)
def test_a_parameter_may_be_unused_on_some_ranks():
    rank, everyone = dist.get_rank(), inputs()
    found = gradients(hooked(Chain(4), find_unused_parameters=True), everyone[rank, : 2 + rank])
    everyone[0, 2] = 0
    assert_array_equal(found, rounded_mean(everyone))


@on_ranks("torch", 2)
def test_there_is_no_thread_while_torch_compares_every_collective():
    # DDP's own group is a plain one, since torch 2.13 crashes in making DDP on one that compares.
    ddp, threads = nn.parallel.DistributedDataParallel(Chain()), set()
    level = dist.get_debug_level()
    dist.set_debug_level(dist.DebugLevel.DETAIL)
    try:
        ddp.register_comm_hook(dist.new_group(), ddp_hook("mxfp8"))
        with before_each_bucket(lambda: threads.add(threading.get_ident())):
            check_steps(ddp)
        assert threads == {threading.get_ident()}
    finally:
        dist.set_debug_level(level)


@on_ranks("torch", 2)
def test_on_nccl_there_is_no_thread_and_the_host_waits_once_in_a_step():
    ddp, threads = hooked(Chain(), find_unused_parameters=True), []
    with (
        as_if_on_nccl() as events,
        before_each_bucket(lambda: threads.append(threading.get_ident())),
    ):
        found = gradients(ddp, inputs()[dist.get_rank()])
    assert [event for event in events if event] == [20, "read"]
    assert threads == [threading.get_ident()] * 3
    assert_array_equal(found, rounded_mean(inputs()))


@on_ranks("torch", 2)
def test_ranks_that_disagree_get_an_error():
    rank, rows = dist.get_rank(), inputs()[0]
    ddp = hooked(Chain(), ddp_hook(["mxfp8", "nvfp4"][rank]), dist.new_group())
    with pytest.raises(RuntimeError, match=r"rank 1: ddp_hook 0, bucket 0 .* as nvfp4"):
        gradients(ddp, rows)

    group = dist.new_group()
    models = [hooked(Chain(), group=group) for _ in range(2)]
    losses = [ddp(rows) for ddp in (models[::-1] if rank else models)]
    with pytest.raises(RuntimeError, match="the ranks disagree"):
        sum(losses).backward()


@on_ranks("torch", 2)
def test_a_failure_on_one_rank_ends_the_backward_pass_on_all():
    from ferrule.frameworks.torch.collectives import TorchCommunicator

    group = dist.new_group()
    ddp = hooked(Chain(), ddp_hook("mxfp8", timeout=0.5), group, find_unused_parameters=True)
    failing = mock.patch.object(TorchCommunicator, "exchange", side_effect=MemoryError("no room"))
    with (
        failing if dist.get_rank() else contextlib.nullcontext(),
        pytest.raises(RuntimeError, match=["answer in time", "no room"][dist.get_rank()]),
    ):
        gradients(ddp, inputs()[0])
    dist.barrier()


EXITING = """
import os, sys, torch, ferrule
import torch._dynamo, torch.distributed as dist

os.environ["GLOO_SOCKET_IFNAME"] = "lo"
reader, writer = os.pipe()
child = os.fork()
dist.init_process_group("gloo", store=dist.FileStore("store", 2), rank=int(not child), world_size=2)
ddp = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8), find_unused_parameters=True)
ddp.register_comm_hook(None, ferrule.distributed.ddp_hook("mxfp8", timeout=0.5))
ddp(torch.ones(8)).sum().backward()
if child:
    try:
        ddp(torch.ones(8)).sum().backward()
    except RuntimeError as error:
        print(error)
    os.write(writer, b".")
    print("status", os.waitpid(child, 0)[1])
else:
    os.close(writer)
    os.read(reader, 1)
"""


def test_a_rank_that_never_arrives_costs_the_timeout_and_both_exit_cleanly(tmp_path):
    printed = run_python(EXITING, cwd=tmp_path)
    assert "ddp_hook 0, bucket 0 on rank 0 (timeout=0.5): a rank did not answer in time" in printed
    assert printed.endswith("status 0\n")


@pytest.mark.parametrize(
    ("recipe", "options", "words"),
    [
        ("mxfp9", {}, "unknown recipe 'mxfp9'"),
        (None, {}, "recipe"),
        (ferrule.recipes.Delayed("float8_e5m2"), {}, "Delayed needs a state"),
        ("fp8-delayed-training", {}, "Delayed needs a state"),
        ("mxfp8", {"seed": -1}, "seed is expected"),
        ("mxfp8", {"seed": 0.5}, "seed is expected"),
        ("mxfp8", {"timeout": 0}, "timeout is expected"),
    ],
)
def test_bad_arguments_are_refused_when_the_hook_is_made(recipe, options, words):
    with pytest.raises(ferrule.Error, match=words):
        ddp_hook(recipe, **options)
