"""Kernels on DTensors, with gloo."""

import functools

import pytest
from numpy.testing import assert_array_equal

import ferrule
from tests.distributed.rank_groups import on_ranks
from tests.distributed.sharded_cases import add_, affine, exact, running_sum, seen
from tests.support import need

torch = need("torch")
dtensor = need("torch.distributed.tensor")
CommDebugMode = need("torch.distributed.tensor.debug").CommDebugMode
implicit_replication = need("torch.distributed.tensor.experimental").implicit_replication
Shard, Replicate, Partial = dtensor.Shard, dtensor.Replicate, dtensor.Partial
W = exact(6)


@functools.cache
def mesh_of(rank):
    """All ranks in a line, or in a square."""
    shape = (torch.distributed.get_world_size(),) if rank == 1 else (2, 2)
    return dtensor.init_device_mesh("cpu", shape, mesh_dim_names=("a", "b")[:rank])


def put(array, *placements):
    whole = torch.as_tensor(array).clone()
    return dtensor.distribute_tensor(
        whole, mesh_of(len(placements)), placements, src_data_rank=None
    )


def whole(tensor):
    return tensor.full_tensor().detach().numpy()


@pytest.mark.parametrize("rows", [8, 5, 1], ids=["even", "uneven", "empty"])
@on_ranks("torch", 2, 4)
def test_batch_axes_stay_sharded_with_no_collective(rows):
    values = exact(rows, 3, 6)
    for axis in (0, 1):
        x, w = put(values, Shard(axis)).requires_grad_(), put(W, Replicate()).requires_grad_()
        cotangent = put(values, Shard(axis))
        with CommDebugMode() as traffic:
            y = affine(x, w)
            y.backward(cotangent)
        # Older torch gathers the gradient of uneven shards along any axis but the first.
        if axis == 0 or torch.__version__ >= "2.13":
            assert traffic.get_total_counts() == 0
        assert (y.placements, y.to_local().shape) == (x.placements, x.to_local().shape)
        assert_array_equal(whole(y), values[..., ::-1] * W)
        assert_array_equal(whole(x.grad), (values * W)[..., ::-1])
        assert_array_equal(whole(w.grad), (values * values[..., ::-1]).sum((0, 1)))


@on_ranks("torch", 4)
def test_every_pair_of_placements_on_a_square_mesh():
    values, choices = exact(5, 3, 6), [Shard(0), Shard(1), Shard(2), Replicate()]
    for first in choices:
        for second in choices:
            x = put(values, first, second).requires_grad_()
            w = put(W, Replicate(), Shard(0)).requires_grad_()
            y = affine(x, w)
            y.sum().backward()
            assert y.placements == tuple(Replicate() if p == Shard(2) else p for p in x.placements)
            assert_array_equal(whole(y), values[..., ::-1] * W)
            assert_array_equal(whole(x.grad), (values * 0 + W)[..., ::-1])
            assert_array_equal(whole(w.grad), values[..., ::-1].sum((0, 1)))


@on_ranks("torch", 4)
def test_the_strided_shards_of_fsdp_with_tensor_parallelism():
    strided = dtensor.placement_types._StridedShard(0, split_factor=2)
    x, w = put(exact(8, 6), strided, Shard(0)), put(W, Replicate(), Replicate())
    with CommDebugMode() as traffic:
        y = affine(x, w)
    assert (traffic.get_total_counts(), y.placements) == (0, x.placements)
    assert_array_equal(whole(y), exact(8, 6)[:, ::-1] * W)


@on_ranks("torch", 2, 4)
def test_a_partial_input_is_summed_first():
    size = torch.distributed.get_world_size()
    shares = exact(size, 5, 6)
    own = torch.tensor(shares[torch.distributed.get_rank()], requires_grad=True)
    x = dtensor.DTensor.from_local(own, mesh_of(1), [Partial()])
    y = affine(x, put(W, Replicate()))
    y.sum().backward()
    assert_array_equal(whole(y), shares.sum(0)[:, ::-1] * W)
    assert_array_equal(own.grad, (shares[0] * 0 + W)[:, ::-1])


@on_ranks("torch", 2, 4)
def test_a_kernel_without_batch_axes_sees_everything():
    seen.clear()
    y = running_sum(put(exact(5, 6), Shard(0)))
    assert seen == [(5, 6)]
    assert_array_equal(whole(y), exact(5, 6).cumsum(0).cumsum(1))


@on_ranks("torch", 2, 4)
def test_mut_and_out_are_written_where_they_lie():
    start, step = exact(5, 6), exact(5, 6, seed=1)
    for placement in (Shard(0), Shard(1), Replicate()):
        total, out = put(start, placement), put(start[:, 0], Replicate())
        pointer, version = total.to_local().data_ptr(), total._version
        returned = add_(total, put(step, Shard(0)), out=out)
        assert returned[0] is total
        assert returned[1] is out
        assert total.to_local().data_ptr() == pointer
        assert total._version > version
        assert_array_equal(whole(total), start + step)
        assert_array_equal(whole(out), (start + step).max(-1))


@on_ranks("torch", 2)
def test_under_torch_compile():
    values = exact(5, 6)
    x, w = put(values, Shard(0)), put(W, Replicate()).requires_grad_()
    y = torch.compile(affine, fullgraph=True, backend="aot_eager")(x, w)
    y.backward(x)
    assert y.placements == (Shard(0),)
    assert_array_equal(whole(y), values[:, ::-1] * W)
    assert_array_equal(whole(w.grad), (values * values[:, ::-1]).sum(0))


@on_ranks("torch", 4)
def test_what_is_refused():
    x = put(exact(8, 6), Shard(0))
    with pytest.raises(ferrule.DeviceError, match="w is expected to be a DTensor"):
        affine(x, torch.tensor(W))
    with implicit_replication():
        assert_array_equal(whole(affine(x, torch.tensor(W))), exact(8, 6)[:, ::-1] * W)
    with pytest.raises(ferrule.DeviceError, match="two meshes"):
        affine(x, put(W, Replicate(), Replicate()))
    with pytest.raises(ferrule.ShapeError, match=r"got \(4, 6\).*\(8,\)"):
        add_(x, put(exact(4, 6), Shard(0)))
    with pytest.raises(ferrule.DeviceError, match="is written"):
        add_(dtensor.DTensor.from_local(torch.zeros(8, 6), mesh_of(1), [Partial()]), x)
    with pytest.raises(ferrule.Error, match="mut arguments"):
        add_(x, x.clone().requires_grad_())
