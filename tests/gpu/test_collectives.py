"""The collectives with one rank, on NCCL and in JAX."""

import os
import warnings

import numpy as np
import pytest

import ferrule
from ferrule.distributed import all_gather, all_reduce, amax, reduce_scatter
from tests.quant.vectors import assert_same_bits, host

VALUES = np.random.default_rng(0).standard_normal((64, 128)).astype(np.float32)
RECIPES = ("fp8", "mxfp8", "nvfp4")


@pytest.fixture(scope="module")
def nccl(torch, device):
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    dist, backend = torch.distributed, "nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def collectives(x, recipe, group=None):
    shared = {"amax": amax(x, group)} if recipe != "mxfp8" else {}
    gathered = all_gather(ferrule.quantize(x, recipe, **shared), group)
    return gathered.dequantize(), reduce_scatter(x, recipe, group), all_reduce(x, recipe, group)


def assert_each_rounding_matches(found, recipe):
    once = ferrule.fake_quantize(VALUES, recipe)
    for result, wanted in zip(
        found, (once, once, ferrule.fake_quantize(once, recipe)), strict=True
    ):
        # Adding zero removes the sign of zero, which a sum need not keep.
        assert_same_bits(host(result) + 0, wanted + 0)


@pytest.mark.parametrize("recipe", RECIPES)
def test_on_nccl(nccl, torch, device, recipe):
    assert_each_rounding_matches(collectives(torch.tensor(VALUES, device=device), recipe), recipe)


@pytest.mark.parametrize("recipe", RECIPES)
def test_in_jax(jax, recipe):
    mesh = jax.sharding.Mesh(jax.devices()[:1], "data")
    specs = {"in_specs": jax.P("data"), "out_specs": jax.P("data")}
    run = jax.shard_map(lambda x: collectives(x, recipe, "data"), mesh=mesh, **specs)
    assert_each_rounding_matches(jax.jit(run)(VALUES), recipe)


def test_infinity_is_not_hidden_on_nccl(nccl, torch, device):
    x = torch.tensor(VALUES, device=device)
    x[3, 5] = np.inf
    assert all_reduce(x, "nvfp4").isnan().all()
    assert reduce_scatter(x, "nvfp4").isnan().all()


def test_the_host_waits_once_in_a_call_on_nccl(real_gpu, nccl, torch):
    x = torch.tensor(VALUES, device="cuda")
    all_reduce(x, "mxfp8")
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            all_reduce(x, "mxfp8")
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert sum("synchronizing" in str(warning.message) for warning in caught) == 1
