"""Trains one model twice, data-parallel: with plain gradients, and with quantized ones.

torchrun --standalone --nproc-per-node 2 examples/data_parallel.py [RECIPE]
"""

import sys

import torch
import torch.distributed as dist
from torch import nn

import ferrule

STEPS = 120


def plain_mean(gradient, step):
    dist.all_reduce(gradient)
    return gradient / dist.get_world_size()


def quantized_mean(recipe):
    # A new seed at each step makes the rounding unbiased, which matters at four bits.
    return lambda gradient, step: ferrule.distributed.all_reduce(
        gradient, recipe, op="mean", seed=step
    )


def train(mean_over_ranks):
    """Learns a fixed random function. Returns the loss on held-out inputs as it goes."""
    torch.manual_seed(0)
    teacher = nn.Sequential(nn.Linear(32, 16), nn.Tanh(), nn.Linear(16, 8)).requires_grad_(False)
    model = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 8))
    held_out = torch.randn(512, 32)
    weights = nn.utils.parameters_to_vector(model.parameters()).detach()
    velocity = torch.zeros_like(weights)
    own_data = torch.Generator().manual_seed(1 + dist.get_rank())
    losses = []
    for step in range(STEPS + 1):
        nn.utils.vector_to_parameters(weights, model.parameters())
        if step % 20 == 0:
            losses.append(nn.functional.mse_loss(model(held_out), teacher(held_out)).item())
        batch = torch.randn(64, 32, generator=own_data)
        loss = nn.functional.mse_loss(model(batch), teacher(batch))
        # All gradients travel as one vector.
        gradient = nn.utils.parameters_to_vector(torch.autograd.grad(loss, model.parameters()))
        velocity = 0.9 * velocity + mean_over_ranks(gradient, step)
        weights = weights - 0.1 * velocity
    return losses, weights


def main():
    recipe = sys.argv[1] if len(sys.argv) > 1 else "mxfp8"
    dist.init_process_group("gloo")
    plain, _ = train(plain_mean)
    quantized, _ = train(quantized_mean(recipe))
    if dist.get_rank() == 0:
        print(f"step  {'float32':>9}  {recipe:>9}")
        for index, (first, second) in enumerate(zip(plain, quantized, strict=True)):
            print(f"{20 * index:4}  {first:9.5f}  {second:9.5f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
