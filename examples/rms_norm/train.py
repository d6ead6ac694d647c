"""Trains a small model with the C++ rms_norm, and again with each framework's own operators.

python train.py [torch] [jax] [paddle]
"""

import importlib.util
import sys

import numpy as np
from rms_norm import rms_norm

STEPS = 60
RATE = 0.1
EPS = 1e-6


def problem():
    """The same data and first weights for every run."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal((4, 16, 8))
    target = np.sin(x @ rng.standard_normal((8, 2)) / 3)
    first, last = rng.standard_normal((8, 32)) / 3, rng.standard_normal((32, 2)) / 6
    return [a.astype(np.float32) for a in (x, target, first, np.ones(32), last)]


def loss_of(weights, x, target, norm, tanh):
    first, gain, last = weights
    error = tanh(norm(x @ first, gain, EPS)) @ last - target
    return (error * error).mean()


def train_torch(ours):
    import torch

    def own(x, w, eps):
        return torch.nn.functional.rms_norm(x, w.shape, w, eps)

    x, target, *weights = map(torch.tensor, problem())
    optimizer = torch.optim.SGD([w.requires_grad_() for w in weights], RATE)
    for _ in range(STEPS):
        loss = loss_of(weights, x, target, rms_norm if ours else own, torch.tanh)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield loss.item()


def train_jax(ours):
    import jax

    def own(x, w, eps):
        return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + eps) * w

    x, target, *weights = map(jax.numpy.asarray, problem())

    @jax.jit
    def step(weights):
        norm = rms_norm if ours else own
        loss, gradients = jax.value_and_grad(loss_of)(weights, x, target, norm, jax.numpy.tanh)
        return loss, jax.tree.map(lambda w, g: w - RATE * g, weights, gradients)

    for _ in range(STEPS):
        loss, weights = step(weights)
        yield loss.item()


def train_paddle(ours):
    import paddle

    def own(x, w, eps):
        return x * paddle.rsqrt(x.square().mean(-1, keepdim=True) + eps) * w

    x, target, *weights = map(paddle.to_tensor, problem())
    weights = [paddle.nn.Parameter(w) for w in weights]
    optimizer = paddle.optimizer.SGD(RATE, weights)
    for _ in range(STEPS):
        loss = loss_of(weights, x, target, rms_norm if ours else own, paddle.tanh)
        optimizer.clear_grad()
        loss.backward()
        optimizer.step()
        yield loss.item()


TRAINERS = {"torch": train_torch, "jax": train_jax, "paddle": train_paddle}


def main(frameworks):
    frameworks = frameworks or [name for name in TRAINERS if importlib.util.find_spec(name)]
    if not frameworks or not set(frameworks) <= set(TRAINERS):
        sys.exit(f"Install and name one of {', '.join(TRAINERS)}.")
    print("framework   first loss   last, Ferrule   last, own operators")
    for name in frameworks:
        ours, own = (list(TRAINERS[name](ours)) for ours in (True, False))
        print(f"{name:<9} {ours[0]:12.6f} {ours[-1]:15.6f} {own[-1]:21.6f}")


if __name__ == "__main__":
    main(sys.argv[1:])
