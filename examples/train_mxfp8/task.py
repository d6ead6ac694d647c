"""What both scripts share: a perceptron learns to copy a random, narrower one."""

import numpy as np

STEPS, BATCH, LEARNING_RATE = 200, 128, 0.25
WIDTHS = (64, 128, 32)


def random_weights(widths, seed):
    rng = np.random.default_rng(seed)
    shapes = zip(widths[1:], widths, strict=False)
    return [rng.standard_normal(shape, np.float32) / shape[1] ** 0.5 for shape in shapes]


def batches():
    first, second = random_weights((WIDTHS[0], 32, WIDTHS[-1]), seed=1)
    rng = np.random.default_rng(2)
    for _ in range(STEPS):
        x = rng.standard_normal((BATCH, WIDTHS[0]), np.float32)
        yield x, np.maximum(x @ first.T, 0) @ second.T


def report(train):
    plain, quantized = (np.reshape(train(recipe), (-1, 20)).mean(1) for recipe in (None, "mxfp8"))
    print("steps  bfloat16   mxfp8")
    for index, pair in enumerate(zip(plain, quantized, strict=True), 1):
        print(f"{20 * index:5}  {pair[0]:8.4f}  {pair[1]:6.4f}")
