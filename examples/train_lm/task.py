"""What both scripts share. A small transformer learns Python's reference manual, byte by byte."""

import argparse
from pydoc_data.topics import topics

import numpy as np

VOCABULARY, WIDTH, HEADS, LAYERS = 256, 128, 4, 2
STEPS, BATCH, LENGTH, LEARNING_RATE = 800, 16, 64, 3e-3

_TEXT = np.frombuffer("\n".join(topics.values()).encode(), np.uint8).astype(np.int32)
_ROWS = _TEXT[: len(_TEXT) // (LENGTH + 1) * (LENGTH + 1)].reshape(-1, LENGTH + 1)
HELD_OUT, _TRAINING = np.split(np.random.default_rng(0).permutation(_ROWS), [256])


def batches(steps, seed):
    rng = np.random.default_rng(seed)
    return (rng.choice(_TRAINING, BATCH) for _ in range(steps))


def rates(steps):
    """The learning rate's share of its peak: a short rise, and then a line down to zero."""
    return np.interp(np.arange(steps + 1), [0, steps / 20, steps], [0.05, 1, 0])


def main(train):
    parser = argparse.ArgumentParser()
    parser.add_argument("recipe", nargs="?", help="such as nvfp4-training; without it, bfloat16")
    losses, held_out = train(parser.parse_args().recipe)
    for step in range(50, len(losses) + 1, 50):
        print(f"step {step}: loss {np.mean(losses[step - 50 : step]):.4f}")
    print(f"held-out loss {held_out:.4f}")
