"""Quantizing a DTensor gives the bits that one device gives."""

import os
import time

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import ferrule
from tests.distributed.rank_groups import on_ranks
from tests.distributed.sharded_cases import (
    DELAYED,
    RECIPES,
    assert_same_bits,
    options_for,
    scale_layouts,
    varied,
)
from tests.frameworks.torch.test_sharding import (
    CommDebugMode,
    Partial,
    Replicate,
    Shard,
    dtensor,
    mesh_of,
    put,
    torch,
    whole,
)
from tests.quant import products


def check(values, name, placements, **options):
    """Compares everything with NumPy's result, and returns the sharded one."""
    options |= options_for(name)
    case = f"{name} {values.shape} {placements} {options}"
    found = ferrule.quantize(put(values, *placements), RECIPES[name], **options)
    expected = ferrule.quantize(values, RECIPES[name], **options)
    both = options.get("layout") == "both"
    for q, single in zip(found, expected, strict=True) if both else [(found, expected)]:
        assert_same_bits(ferrule.distributed.all_gather(q), single, case)
        assert_array_equal(whole(q.dequantize()), single.dequantize(), case)
    return found


@pytest.mark.parametrize("name", RECIPES)
@on_ranks("torch", 2, 4)
def test_every_layout_along_each_axis(name):
    # Two ranks cut the rows at 256 and the columns at 80; four at 128 and at 40.
    values = varied(512, 160)
    for scale_layout in scale_layouts(name):
        for axis in (0, 1):
            check(values, name, [Shard(axis)], layout="both", scale_layout=scale_layout)


@pytest.mark.parametrize("name", ["mxfp8", "nvfp4"])
@on_ranks("torch", 4)
def test_the_hadamard_transform_never_spans_two_shards(name):
    for rows in (128, 96):  # Four ranks cut 96 rows inside the transform's runs of 16.
        for axis in (0, 1):
            check(varied(rows, 128), name, [Shard(axis)], layout="both", hadamard=True)


@pytest.mark.parametrize("name", RECIPES)
@on_ranks("torch", 4)
def test_uneven_and_empty_shards(name):
    for rows in (509, 5) if name != "nvfp4-2d" else (496, 48):
        for scale_layout in scale_layouts(name):
            check(varied(rows, 32), name, [Shard(0)], scale_layout=scale_layout)
    check(varied(16, 96), name, [Shard(1)])


@pytest.mark.parametrize("name", ["fp8", "fp8-channel", "1x128", "mxfp8", "nvfp4"])
@on_ranks("torch", 4)
def test_more_axes_on_a_square_mesh(name):
    values = varied(4, 64, 256)
    for placements in ([Shard(0), Shard(2)], [Shard(1), Shard(1)]):
        check(values, name, placements, layout="both", scale_layout=scale_layouts(name)[-1])
    check(varied(64, 4, 32), name, [Shard(0), Shard(1)], layout="colwise", flatten_axis=1)


@on_ranks("torch", 4)
def test_only_what_must_travel_does():
    reduce, gather = {"all_reduce": 1}, {"all_gather_into_tensor": 1}
    cases = [
        ("mxfp8", (5, 64), 0, {}, {}),
        ("mxfp4", (8, 128), 1, {}, {}),
        ("mxfp8", (128, 32), 0, {"layout": "both"}, {}),
        ("mxfp8", (509, 32), 0, {"scale_layout": "swizzled"}, {}),
        ("mxfp8", (3, 512), 1, {"scale_layout": "padded"}, {}),
        ("fp8-block", (510, 9), 0, {}, {}),
        ("fp8", (5, 7), 1, {}, reduce),
        ("fp8", (5, 7), 1, {"amax": 3.0}, {}),
        ("nvfp4", (5, 64), 1, {}, reduce),
        ("delayed", (5, 7), 0, {"layout": "both", **options_for("delayed")}, reduce),
        ("mxfp8", (8, 64), 1, {}, gather),
        ("fp8-channel", (8, 64), 1, {}, gather),
    ]
    for name, shape, axis, options, expected in cases:
        x = put(varied(*shape), Shard(axis))
        with CommDebugMode() as traffic:
            q = ferrule.quantize(x, RECIPES[name], **options)
            y = (q[1] if isinstance(q, tuple) else q).dequantize()
        counts = {str(op).split(".")[-1]: n for op, n in traffic.get_comm_counts().items()}
        assert counts == expected, (name, shape, options, counts)
        assert y.placements == ((Replicate(),) if expected is gather else x.placements)
        check(varied(*shape), name, [Shard(axis)], **options)


@on_ranks("torch", 2)
def test_stochastic_rounding_and_other_options():
    values = varied(256, 64)
    for name in ("mxfp4", "fp8", "delayed"):
        check(values, name, [Shard(0)], seed=7)
    check(values * np.float32(1e-42), "fp8", [Shard(0)])
    check(values.astype(np.float16), "nvfp4", [Shard(1)])
    q = check(values, "nvfp4", [Shard(0)])
    single = ferrule.quantize(values, "nvfp4", scale_layout="swizzled")
    assert_same_bits(q.with_scale_layout("swizzled"), single)
    assert_array_equal(q.codes(), single.codes())
    assert_array_equal(q.block_scales(), single.block_scales())
    share = dtensor.DTensor.from_local(torch.tensor(values / 2), mesh_of(1), [Partial()])
    assert_same_bits(ferrule.quantize(share, "nvfp4", scale_layout="swizzled"), single)
    with pytest.raises(ferrule.Error, match="out= is not supported"):
        ferrule.quantize(put(values, Shard(0)), "nvfp4", out=q)


@on_ranks("torch", 2, 4)
def test_fake_quantize_keeps_the_placements_and_passes_the_gradient():
    values = varied(5, 64)
    for name, axis in (("nvfp4", 0), ("mxfp8", 1), ("fp8-channel", 1)):
        x = put(values, Shard(axis)).requires_grad_()
        y = ferrule.fake_quantize(x, name)
        y.backward(x.detach())
        assert y.placements == x.placements
        assert_array_equal(whole(y), ferrule.fake_quantize(values, name))
        assert_array_equal(whole(x.grad), values)
    with pytest.raises(ferrule.Error, match="no vjp"):
        ferrule.amax(x).sum().backward()


@on_ranks("torch", 2, 4)
def test_delayed_states_follow_those_of_one_device():
    state = single = DELAYED.init()
    for step in range(3):
        values = varied(5, 8, seed=step)
        q = ferrule.quantize(put(values, Shard(0)), DELAYED, state=state)
        expected = ferrule.quantize(values, DELAYED, state=single)
        assert_same_bits(q, expected)
        state, single = DELAYED.update(state, q.amax), DELAYED.update(single, expected.amax)
        assert_array_equal(state.multiplier.to_local(), single.multiplier)
        assert_array_equal(state.history.to_local(), single.history)


@on_ranks("torch", 2)
def test_under_torch_compile():
    values = varied(5, 64)
    for name, axis in (("nvfp4", 0), ("mxfp8", 1)):
        options = {"fullgraph": True, "backend": "aot_eager", "dynamic": axis == 1}
        x = put(values, Shard(axis)).requires_grad_()
        y = torch.compile(ferrule.fake_quantize, **options)(x, name)
        assert_array_equal(whole(y), ferrule.fake_quantize(values, name))


@on_ranks("torch", 2, dying=[1])
def test_a_rank_that_dies_gives_the_other_an_error():
    x = put(varied(4, 32), Shard(0))
    torch.distributed.barrier()
    if torch.distributed.get_rank() == 1:
        time.sleep(0.3)  # So that the other is past what came before.
        os._exit(1)
    with pytest.raises(ferrule.Error, match="amax: a rank was lost"):
        ferrule.quantize(x, "nvfp4")


@pytest.mark.parametrize("name", ["nvfp4", "mxfp8", "fp8", "fp8-channel", "fp8-block", "1x128"])
@on_ranks("torch", 2)
def test_a_packed_weight_stays_sharded_by_rows_or_columns(name):
    w, x, bias, dy = varied(256, 512) / 8, varied(5, 512), varied(256), varied(5, 256, seed=1)
    values = ferrule.quantize(w, RECIPES[name]).dequantize()
    for axis, of_x, of_y in [(0, Replicate(), Shard(1)), (1, Shard(1), Replicate())]:
        q = ferrule.quantize(put(w, Shard(axis)), RECIPES[name])
        if name == "fp8-channel":  # Quantizing has gathered whole rows.
            q.data = q.data.redistribute(placements=[Shard(axis)])
        given, plain_bias = put(x, of_x).requires_grad_(), torch.tensor(bias, requires_grad=True)
        with CommDebugMode() as traffic:
            y = ferrule.linear(given, q, bias=plain_bias)
        assert (y.placements, traffic.get_total_counts()) == ((of_y,), axis)
        y.backward(put(dy, of_y))
        products.assert_product(whole(y), x, values, bias)
        products.assert_product(whole(given.grad), dy, values.T)
        np.testing.assert_allclose(plain_bias.grad, dy.sum(0), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("name", ["nvfp4", "fp8-block"])
@on_ranks("torch", 4)
def test_packed_weights_in_uneven_shards_and_groups(name):
    w, x, bias, sizes = varied(3, 50, 256), varied(7, 256), varied(3, 50), [3, 0, 4]
    for placements in ([Shard(1), Shard(2)], [Shard(0), Shard(1)]):
        q, own_bias = ferrule.quantize(put(w, *placements), name), torch.tensor(bias)
        given = (put(x, Shard(0), Shard(1)), q, torch.tensor(sizes))
        y = ferrule.grouped_linear(*given, bias=own_bias.requires_grad_())
        products.assert_grouped(whole(y), x, ferrule.quantize(w, name).dequantize(), sizes, bias)
        y.sum().backward()
        assert own_bias.grad[:, 0].tolist() == sizes
    q = ferrule.quantize(put(w[0, :, :96], Shard(0), Shard(1)), name)
    y = ferrule.linear(put(x[:, :96], Replicate(), Shard(0)), q)
    products.assert_product(whole(y), x[:, :96], whole(q.dequantize()))
