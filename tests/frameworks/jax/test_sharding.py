"""Kernels on a JAX mesh of 8 host devices."""

import re

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import ferrule
from tests.distributed.rank_groups import on_ranks
from tests.distributed.sharded_cases import add_, affine, exact, running_sum, seen
from tests.support import need

jax = need("jax")
P, AxisType = jax.P, jax.sharding.AxisType
KINDS = {
    "auto": (AxisType.Auto,) * 2,
    "explicit": (AxisType.Explicit,) * 2,
    "mixed": (AxisType.Explicit, AxisType.Auto),
}
both_kinds = pytest.mark.parametrize("kind", ["auto", "explicit"])
X, W = exact(8, 4, 6), exact(6)
Y = X[..., ::-1] * W


def mesh_of(kind):
    return jax.make_mesh((4, 2), ("a", "b"), KINDS[kind])


def put(array, kind, *spec):
    return jax.device_put(array, jax.NamedSharding(mesh_of(kind), P(*spec)))


def run(function, *arrays):
    """The result, and the kinds of collective in the compiled program."""
    jitted = jax.jit(function)
    compiled = jitted.lower(*arrays).compile()
    pattern = r" (all-gather|all-reduce|all-to-all|collective-permute)[-\w]*\("
    seen.clear()
    # JAX's compiled object refuses sharded FP4 arguments.
    return jax.block_until_ready(jitted(*arrays)), set(re.findall(pattern, compiled.as_text()))


@pytest.mark.parametrize("kind", KINDS)
@on_ranks("jax", 1)
def test_batch_axes_stay_sharded(kind):
    for spec, shard in [
        (("a", "b"), (2, 2, 6)),
        ((("a", "b"),), (1, 4, 6)),
        ((None, "b"), (8, 2, 6)),
    ]:
        x = put(X, kind, *spec)
        y, collectives = run(affine, x, W)
        assert_array_equal(y, Y)
        assert (collectives, seen) == (set(), [shard] * 8)
        assert y.sharding.is_equivalent_to(x.sharding, 3)
    assert affine(x, jax.numpy.asarray(W)).sharding.is_equivalent_to(x.sharding, 3)


@both_kinds
@on_ranks("jax", 1)
def test_other_axes_are_gathered(kind):
    y, collectives = run(affine, put(X, kind, "a", None, "b"), put(W, kind, "b"))
    assert_array_equal(y, Y)
    assert "all-gather" in collectives
    assert set(seen) == {(2, 4, 6)}
    y, _ = run(running_sum, put(X[:, 0], kind, "a", "b"))
    assert_array_equal(y, X[:, 0].cumsum(0).cumsum(1))


@pytest.mark.parametrize("kind", KINDS)
@on_ranks("jax", 1)
def test_the_gradient_of_a_replicated_argument_is_summed(kind):
    gradient = jax.grad(lambda x, w: (affine(x, w) ** 2).sum() / 2, (0, 1))
    with jax.set_mesh(mesh_of(kind)):
        (dx, dw), collectives = run(gradient, put(X, kind, "a", "b"), put(W, kind))
    assert_array_equal(dx, (Y * W)[..., ::-1])
    assert_array_equal(dw, (Y * X[..., ::-1]).sum((0, 1)))
    assert kind != "explicit" or collectives == {"all-reduce"}


@both_kinds
@on_ranks("jax", 1)
def test_vmap_keeps_the_mapped_axis_sharded(kind):
    x, weights = put(X, kind, "a", "b"), exact(8, 6)
    y, collectives = run(jax.vmap(affine, (0, None)), x, W)
    assert_array_equal(y, Y)
    assert (collectives, set(seen)) == (set(), {(2, 2, 6)})
    y, collectives = run(jax.vmap(affine), x, put(weights, kind, "a"))
    assert_array_equal(y, X[..., ::-1] * weights[:, None])
    assert (collectives, set(seen)) == (set(), {(2, 6)})
    y, collectives = run(jax.vmap(running_sum), put(X, kind, "a"))
    assert_array_equal(y, X.cumsum(1).cumsum(2))
    assert not collectives


@both_kinds
@on_ranks("jax", 1)
def test_gradients_for_each_example(kind):
    each = jax.vmap(jax.grad(lambda w, x: affine(x, w).sum()), (None, 0))
    with jax.set_mesh(mesh_of(kind)):
        dw, _ = run(each, put(W, kind), put(X, kind, "a", "b"))
    assert_array_equal(dw, X[..., ::-1].sum(1))


@pytest.mark.parametrize("check", [True, False])
@on_ranks("jax", 1)
def test_inside_shard_map(check):
    specs = {"in_specs": (P("a", "b"), P()), "out_specs": P("a", "b"), "check_vma": check}
    mapped = jax.shard_map(jax.vmap(affine, (0, None)), mesh=mesh_of("auto"), **specs)
    both = jax.value_and_grad(lambda x, w: mapped(x, w).sum(), 1)
    (total, dw), collectives = run(both, put(X, "auto", "a", "b"), W)
    assert (total, collectives) == (Y.sum(), {"all-reduce"})
    assert_array_equal(dw, X[..., ::-1].sum((0, 1)))


@on_ranks("jax", 1)
def test_shard_map_knows_that_a_result_varies():
    mapped = jax.shard_map(affine, mesh=mesh_of("auto"), in_specs=(P("a"), P()), out_specs=P())
    with pytest.raises(ValueError, match="replicat"):
        jax.eval_shape(mapped, X, W)


@both_kinds
@on_ranks("jax", 1)
def test_inside_shard_map_over_some_axes(kind):
    specs = {"in_specs": (P("a"), P()), "out_specs": P("a"), "axis_names": {"a"}}
    with jax.set_mesh(mesh_of(kind)):
        y, _ = run(jax.shard_map(affine, **specs), put(X, kind, "a", "b"), W)
    assert_array_equal(y, Y)
    assert set(seen) == {(2, 2 if kind == "explicit" else 4, 6)}


@both_kinds
@on_ranks("jax", 1)
def test_a_mut_argument_keeps_its_sharding_through_scan(kind):
    def twice(total, x):
        return jax.lax.scan(lambda carry, _: add_(carry, x), total, length=2)

    (total, largest), _ = run(twice, put(X, kind, "a", None, "b"), put(Y, kind, None, "b"))
    assert_array_equal(total, X + 2 * Y)
    assert_array_equal(largest, [(X + Y).max(-1), (X + 2 * Y).max(-1)])


@on_ranks("jax", 1)
def test_shardings_that_only_the_compiler_sees():
    devices = np.array(jax.devices())[[3, 1, 4, 0, 5, 2, 7, 6]]
    rows = jax.NamedSharding(jax.sharding.Mesh(devices, ("a",)), P("a"))

    def constrained(x, w):
        # The reshape divides the one mesh axis between two axes of the array.
        return affine(jax.lax.with_sharding_constraint(x, rows).reshape(2, 16, 6), w).reshape(32, 6)

    y, collectives = run(constrained, X, W)
    assert_array_equal(y, Y.reshape(32, 6))
    assert (collectives, set(seen)) == (set(), {(1, 4, 6)})


@on_ranks("jax", 1)
def test_one_device_of_many_gets_the_plain_call():
    assert jax.jit(affine).lower(X, W).as_text().count("custom_call") == 1
    allowed = [jax.export.DisabledSafetyCheck.custom_call("ferrule_call")]
    for x in (X, put(X, "explicit", "a")):
        exported = jax.export.export(jax.jit(affine), disabled_checks=allowed)(x, W)
        assert_array_equal(exported.call(x, W), Y)


@both_kinds
@on_ranks("jax", 1)
def test_errors_show_the_whole_shape(kind):
    with pytest.raises(ferrule.ShapeError, match="n = 6, fixed by x"):
        jax.jit(affine)(put(X, kind, "a", None, "b"), W[:3])
    with jax.set_mesh(mesh_of(kind)), pytest.raises(ferrule.Error, match="no vjp"):
        jax.grad(lambda x: running_sum(x).sum())(put(X[:, 0], kind, "a"))


@on_ranks("jax", 1)
def test_arrays_that_are_fixed_to_two_devices_are_refused():
    x, w = map(jax.device_put, (X, W), jax.devices())
    with pytest.raises(ferrule.DeviceError, match="different devices"):
        affine(x, w)
