"""Converted models under DDP and FSDP2, beside the same model on one rank."""

import pytest

import ferrule
from tests.distributed.rank_groups import on_ranks
from tests.support import need

torch = need("torch")
fsdp = need("torch.distributed.fsdp")
state_dicts = need("torch.distributed.checkpoint.state_dict")
dist, nn = torch.distributed, torch.nn
CASES = [("mxfp8", "train"), ("fp8-delayed-training", "train"), ("nvfp4", "qat")]


class Mlp(nn.Module):
    """Servers fuse layers of these names, so under NVFP4 they share a scale."""

    def __init__(self):
        super().__init__()
        self.gate_proj, self.up_proj = nn.Linear(64, 96), nn.Linear(64, 96)
        self.down_proj = nn.Linear(96, 64)
        self.up_proj.weight.data[-1] *= 5  # Only the last rank's shard has the maximum.

    def forward(self, x):
        return self.down_proj(self.gate_proj(x).relu() * self.up_proj(x))


def converted(recipe, mode):
    torch.manual_seed(0)
    model = nn.Sequential(Mlp(), Mlp())
    ferrule.nn.convert(model, recipe, mode)
    return model


def sharded(model, **options):
    mesh = dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (model[0].gate_proj, model[0].up_proj, *model, model):
        fsdp.fully_shard(module, mesh=mesh, **options)
    return model


def assert_trains_alike(parallel, plain):
    for step in range(2):
        torch.manual_seed(step + 10 * dist.get_rank())
        x = torch.randn(22, 64) * 3**step
        outputs = [model(x.to(next(plain.parameters()).dtype)) for model in (parallel, plain)]
        assert torch.equal(*outputs)
        for model, y in zip((parallel, plain), outputs, strict=True):
            model.zero_grad()
            y.square().mean().backward()
        for ours, own in zip(parallel.parameters(), plain.parameters(), strict=True):
            mean = own.grad / dist.get_world_size()
            dist.all_reduce(mean)
            found = ours.grad.full_tensor() if hasattr(ours.grad, "full_tensor") else ours.grad
            torch.testing.assert_close(found.to(mean.dtype), mean)


@pytest.mark.parametrize(("recipe", "mode"), CASES)
@on_ranks("torch", 2)
def test_ddp(recipe, mode):
    parallel = nn.parallel.DistributedDataParallel(converted(recipe, mode))
    assert_trains_alike(parallel, converted(recipe, mode))


@pytest.mark.parametrize(("recipe", "mode"), CASES)
@on_ranks("torch", 2)
def test_fsdp(recipe, mode):
    parallel, plain = sharded(converted(recipe, mode)), converted(recipe, mode)
    assert_trains_alike(parallel, plain)
    options = state_dicts.StateDictOptions(full_state_dict=True)
    torch.testing.assert_close(
        state_dicts.get_model_state_dict(parallel, options=options), dict(plain.state_dict())
    )


@pytest.mark.parametrize(("recipe", "mode"), [CASES[0], CASES[-1]])
@on_ranks("torch", 2)
def test_fsdp_with_mixed_precision_rounds_the_narrow_weights(recipe, mode):
    policy = fsdp.MixedPrecisionPolicy(torch.bfloat16)
    parallel = sharded(converted(recipe, mode), mp_policy=policy)
    assert_trains_alike(parallel, converted(recipe, mode).bfloat16())


@on_ranks("torch", 2)
def test_a_sharded_model_is_not_converted():
    with pytest.raises(ferrule.Error, match="convert before fully_shard"):
        ferrule.nn.convert(fsdp.fully_shard(nn.Linear(64, 64)), "mxfp8")
