"""Trains in bfloat16 and in MXFP8 with JAX, and prints both losses."""

import functools

import jax
import jax.numpy as jnp
import task

import ferrule


def loss_of(weights, x, target, step, recipe):
    x = x.astype(jnp.bfloat16)
    for index, w in enumerate(weights):
        x = jax.nn.relu(x) if index else x
        # Each layer and each step rounds its gradient with a seed of its own.
        seed = len(weights) * step + index
        x = x @ w.astype(x.dtype).T if recipe is None else ferrule.linear(x, w, recipe, seed=seed)
    return jnp.mean(jnp.square(x.astype(jnp.float32) - target))


@functools.partial(jax.jit, static_argnames="recipe")
def update(weights, x, target, step, recipe):
    loss, gradients = jax.value_and_grad(loss_of)(weights, x, target, step, recipe)
    return jax.tree.map(lambda w, g: w - task.LEARNING_RATE * g, weights, gradients), loss


def train(recipe):
    weights, losses = task.random_weights(task.WIDTHS, 0), []
    for step, batch in enumerate(task.batches()):
        weights, loss = update(weights, *batch, step, recipe)
        losses.append(float(loss))
    return losses


if __name__ == "__main__":
    task.report(train)
