"""The collectives along mesh axes: on 8 host devices, and on two processes with 2 each."""

import os
import re
import time
import zlib

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ferrule
from ferrule.distributed import all_gather, all_reduce, amax, reduce_scatter
from tests.distributed.rank_groups import on_ranks
from tests.distributed.sharded_cases import (
    DELAYED,
    RECIPES,
    affine,
    assert_same_bits,
    assert_within_bound,
    exact,
    gaussians,
    modelled_sum,
    options_for,
    scale_layouts,
    varied,
)
from tests.frameworks.jax.test_sharding import AxisType, P, jax, run
from tests.support import need


def spread(array, kind=AxisType.Auto):
    """Its rows, over all devices."""
    mesh = jax.make_mesh((jax.device_count() // 2, 2), ("a", "b"), (kind, kind))
    sharding = jax.NamedSharding(mesh, P(AXES))
    return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)


def mapped(function, array, out_specs=None, **options):
    """With P(), shard_map's own check shows that all devices have the same result."""
    x, out_specs = spread(array), P() if out_specs is None else out_specs
    specs = {"mesh": x.sharding.mesh, "in_specs": P(AXES), "out_specs": out_specs}
    return jax.jit(jax.shard_map(function, **specs, **options)), x


def call(*args, **options):
    function, x = mapped(*args, **options)
    return jax.block_until_ready(function(x))


AXES = ("a", "b")
multihost_utils = need("jax.experimental.multihost_utils")


@on_ranks("jax", 1, 2)
def test_all_gather_equals_quantizing_the_whole():
    values = varied(128 * jax.device_count(), 32)

    def cases(quantize):
        return [
            quantize(name, options_for(name) | {"scale_layout": scale_layouts(name)[-1]}, layout)
            for name in RECIPES
            for layout in ["rowwise", "colwise"][: 1 + (name in ("fp8", "mxfp8", "nvfp4"))]
        ]

    def gather_all(x):
        largest = amax(x, AXES)

        def gather(name, options, layout):
            shared = {"amax": largest} if name in ("fp8", "nvfp4", "nvfp4-2d") else {}
            return all_gather(ferrule.quantize(x, RECIPES[name], layout, **options, **shared), AXES)

        return cases(gather)

    expected = cases(
        lambda name, options, side: ferrule.quantize(values, RECIPES[name], side, **options)
    )
    for found, single in zip(jax.device_get(call(gather_all, values)), expected, strict=True):
        assert_same_bits(found, single, repr(single))


@on_ranks("jax", 1, 2)
def test_sums_keep_to_their_bound():
    count, names = jax.device_count(), ("mxfp8", "nvfp4", "1x128")
    tensors = gaussians(count, count, 128)

    def sums(x):
        scattered = [reduce_scatter(x, RECIPES[name], AXES) for name in names]
        gathered = [
            jax.lax.all_gather(part, AXES, tiled=True, to="invarying") for part in scattered
        ]
        return gathered, [all_reduce(x[:, :45], RECIPES[name], AXES) for name in names]

    for name, scattered, whole in zip(names, *call(sums, np.concatenate(tensors)), strict=True):
        assert_within_bound(scattered, tensors, name)
        assert_allclose(scattered, modelled_sum(tensors, RECIPES[name]), rtol=0, atol=1e-5)
        assert_within_bound(whole, [x[:, :45] for x in tensors], name, requantized=True)


@on_ranks("jax", 1)
def test_only_codes_and_scales_travel():
    values = varied(8 * 16, 64).astype(jax.numpy.bfloat16)
    function, x = mapped(lambda x: all_reduce(x, "nvfp4", "a", op="mean", seed=1), values, P("b"))
    lines = re.findall(
        r"= (.*) all-(?:gather|to-all)[-\w]*\(", function.lower(x).compile().as_text()
    )
    assert {kind for line in lines for kind in re.findall(r"(\w+)\[", line)} == {"u8"}
    assert function(x).dtype == values.dtype


@on_ranks("jax", 1)
def test_many_delayed_states_update_in_one_collective():
    values, states = varied(8, 5, 4), DELAYED.init(5)

    def update(x):
        quantized = [ferrule.quantize(x[:, i], DELAYED, state=states[i]) for i in range(5)]
        return DELAYED.update(states, amax(quantized, AXES))

    function, x = mapped(update, values)
    assert function.lower(x).as_text().count("all_reduce") == 1
    assert_array_equal(
        function(x).history, DELAYED.update(states, np.abs(values).max((0, 2))).history
    )


@on_ranks("jax", 1)
def test_what_cannot_be_right_is_refused_or_nan():
    def own_scales(x):
        return all_gather(ferrule.quantize(x, "nvfp4"), AXES).dequantize()

    values = varied(8, 32)
    with pytest.raises(ferrule.Error, match="a scale of their own"):
        call(own_scales, values)
    assert np.isnan(call(own_scales, values, check_vma=False)).all()
    with pytest.raises(ferrule.Error, match="no gradient"):
        call(jax.grad(lambda x: all_reduce(x, "mxfp8", AXES).sum()), values, P(AXES))
    for group in (None, "c"):
        with pytest.raises(ferrule.Error, match="name an axis"):
            all_reduce(jax.numpy.ones(32), "mxfp8", group)
    values[5, 5] = np.nan
    assert np.isnan(call(lambda x: all_reduce(x, "mxfp4", AXES), values)).all()


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
@on_ranks("jax", 2)
def test_kernels_and_quantization_across_processes(kind):
    values, w = exact(8, 32), exact(32)
    x = spread(values, AxisType[kind])
    (y, q), collectives = run(lambda x, w: (affine(x, w), ferrule.quantize(x, "nvfp4")), x, w)
    assert collectives == {"all-reduce"}
    single = ferrule.quantize(values, "nvfp4")
    for found, expected in ((y, values[:, ::-1] * w), (q.dequantize(), single.dequantize())):
        assert len(found.addressable_shards) == 2
        for shard in found.addressable_shards:
            assert_array_equal(shard.data, expected[shard.index])
    with jax.set_mesh(x.sharding.mesh):
        dw = jax.jit(jax.grad(lambda w, x: affine(x, w).sum()))(w, x)
    assert_array_equal(dw, values[:, ::-1].sum(0))


@on_ranks("jax", 2)
def test_the_manuals_comparison_finds_processes_that_disagree():
    def compare(recipe):
        multihost_utils.assert_equal(np.uint32(zlib.crc32(repr(recipe).encode())))

    compare(RECIPES["mxfp8"])
    with pytest.raises(AssertionError):
        compare(RECIPES[("mxfp8", "nvfp4")[jax.process_index()]])


@on_ranks("jax", 1, 2)
def test_a_collective_never_calls_back_into_python():
    function, x = mapped(lambda x: all_reduce(x, "mxfp8", AXES), varied(8, 32))
    assert "callback" not in function.lower(x).as_text(debug_info=False)


@on_ranks("jax", 1)
def test_along_the_named_axis_of_a_vmap():
    tensors = gaussians(2, 4, 32)
    found = jax.vmap(lambda x: all_reduce(x, "nvfp4", "i"), axis_name="i")(np.stack(tensors))
    assert_within_bound(found[1], tensors, "nvfp4", requantized=True)


@on_ranks("jax", 2, dying=[1])
def test_a_process_that_dies_gives_the_other_an_error():
    # One device each. A second one may wait for the first, which has failed, until the heartbeat
    # ends its process.
    mesh, values = jax.sharding.Mesh(jax.devices()[::2], "a"), varied(2, 32)
    x = jax.make_array_from_callback(
        values.shape, jax.NamedSharding(mesh, P("a")), values.__getitem__
    )
    specs = {"mesh": mesh, "in_specs": P("a"), "out_specs": P()}
    function = jax.jit(jax.shard_map(lambda x: all_reduce(x, "mxfp8", "a"), **specs))
    jax.block_until_ready(function(x))
    if jax.process_index() == 1:
        time.sleep(0.3)  # So that the other is past what came before.
        os._exit(1)
    with pytest.raises(Exception, match="Gloo"):
        jax.block_until_ready(function(x))
