"""Trains in bfloat16 and in MXFP8 with PyTorch, and prints both losses."""

import task
import torch

import ferrule


def layer(x, w, recipe, seed):
    if recipe is None:
        return x @ w.to(x.dtype).T
    return ferrule.linear(x, w, recipe, seed=seed)


def train(recipe):
    first, second = (
        torch.tensor(w, requires_grad=True) for w in task.random_weights(task.WIDTHS, 0)
    )
    losses = []
    for step, (x, target) in enumerate(task.batches()):
        # Each layer and each step rounds its gradient with a seed of its own.
        hidden = layer(torch.from_numpy(x).bfloat16(), first, recipe, 2 * step).relu()
        output = layer(hidden, second, recipe, 2 * step + 1)
        loss = (output.float() - torch.from_numpy(target)).square().mean()
        loss.backward()
        with torch.no_grad():
            for w in (first, second):
                w -= task.LEARNING_RATE * w.grad
                w.grad = None
        losses.append(loss.item())
    return losses


if __name__ == "__main__":
    task.report(train)
