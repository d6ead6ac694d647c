"""Trains one model twice, data-parallel: with plain gradients, and with quantized ones.

torchrun --standalone --nproc-per-node 2 examples/data_parallel.py [RECIPE]
"""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import ferrule

STEPS = 120


def train(recipe=None):
    """Learns a fixed random function. Returns the loss on held-out inputs as it goes."""
    torch.manual_seed(0)
    teacher = nn.Sequential(nn.Linear(32, 16), nn.Tanh(), nn.Linear(16, 8)).requires_grad_(False)
    model = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 8))
    held_out = torch.randn(512, 32)
    ddp = DistributedDataParallel(model)
    if recipe is not None:
        # A seed makes the rounding unbiased, which matters at four bits.
        ddp.register_comm_hook(None, ferrule.distributed.ddp_hook(recipe, seed=0))
    optimizer = torch.optim.SGD(ddp.parameters(), lr=0.1, momentum=0.9)
    own_data = torch.Generator().manual_seed(1 + dist.get_rank())
    losses = []
    for step in range(STEPS + 1):
        if step % 20 == 0:
            losses.append(nn.functional.mse_loss(model(held_out), teacher(held_out)).item())
        batch = torch.randn(64, 32, generator=own_data)
        optimizer.zero_grad()
        nn.functional.mse_loss(ddp(batch), teacher(batch)).backward()
        optimizer.step()
    return losses, nn.utils.parameters_to_vector(model.parameters()).detach()


def main():
    recipe = sys.argv[1] if len(sys.argv) > 1 else "mxfp8"
    dist.init_process_group("gloo")
    plain, _ = train()
    quantized, _ = train(recipe)
    if dist.get_rank() == 0:
        print(f"step  {'float32':>9}  {recipe:>9}")
        for index, (first, second) in enumerate(zip(plain, quantized, strict=True)):
            print(f"{20 * index:4}  {first:9.5f}  {second:9.5f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
