"""Trains a small language model with Flax.

python examples/train_lm/in_flax.py [RECIPE]
"""

import functools

import jax
import jax.numpy as jnp
import optax
import task
from flax import nnx
from task import HEADS, LAYERS, LENGTH, VOCABULARY, WIDTH

import ferrule


class Block(nnx.Module):
    def __init__(self, dot_general, rngs):
        norm = functools.partial(nnx.LayerNorm, WIDTH, rngs=rngs)
        dense = functools.partial(
            nnx.Linear, dtype=jnp.bfloat16, dot_general=dot_general, rngs=rngs
        )
        self.attention_norm, self.mlp_norm = norm(), norm()
        self.qkv, self.out = dense(WIDTH, 3 * WIDTH), dense(WIDTH, WIDTH)
        self.up, self.down = dense(WIDTH, 4 * WIDTH), dense(4 * WIDTH, WIDTH)

    def __call__(self, x):
        qkv = self.qkv(self.attention_norm(x)).reshape(*x.shape[:2], 3, HEADS, -1)
        mixed = jax.nn.dot_product_attention(*jnp.unstack(qkv, axis=2), is_causal=True)
        x = x + self.out(mixed.reshape(x.shape))
        return x + self.down(nnx.gelu(self.up(self.mlp_norm(x))))


class Model(nnx.Module):
    def __init__(self, dot_general, rngs):
        self.tokens = nnx.Embed(VOCABULARY, WIDTH, rngs=rngs)
        self.positions = nnx.Embed(LENGTH, WIDTH, rngs=rngs)
        self.blocks = nnx.Sequential(*(Block(dot_general, rngs) for _ in range(LAYERS)))
        self.norm = nnx.LayerNorm(WIDTH, rngs=rngs)
        self.head = nnx.Linear(WIDTH, VOCABULARY, dtype=jnp.bfloat16, rngs=rngs)

    def __call__(self, tokens):
        x = self.tokens(tokens) + self.positions(jnp.arange(LENGTH))
        return self.head(self.norm(self.blocks(x)))


def loss_of(model, rows):
    logits = model(rows[:, :-1]).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, rows[:, 1:]).mean()


@nnx.jit
def update(model, optimizer, rows):
    loss, gradients = nnx.value_and_grad(loss_of)(model, rows)
    optimizer.update(model, gradients)
    return loss


def train(recipe, steps=task.STEPS, seed=0):
    dot_general = jax.lax.dot_general
    if recipe is not None:
        dot_general = ferrule.nn.dot_general(recipe, seed=seed)  # The one line that differs.
    model = Model(dot_general, nnx.Rngs(seed))
    rates = task.LEARNING_RATE * jnp.asarray(task.rates(steps))
    adam = optax.adamw(lambda step: rates[step], weight_decay=0.01)
    optimizer = nnx.Optimizer(model, adam, wrt=nnx.Param)
    losses = [float(update(model, optimizer, rows)) for rows in task.batches(steps, seed)]
    return losses, float(nnx.jit(loss_of)(model, task.HELD_OUT))


if __name__ == "__main__":
    task.main(train)
