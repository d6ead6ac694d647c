"""Varlen grouped-query attention, with its log-sum-exp as an `aux` output."""

import itertools
from pathlib import Path

import numpy as np

import ferrule

SOURCE = Path(__file__).with_suffix(".cc")
Q, KV = "float32[n, hq, d]", "float32[n, hk, d]"
INPUTS = f"q: {Q}, k: {KV}, v: {KV}, cuts: int32[b + 1], scale: float? = None, window: int? = None"
WHERE = "where hq % hk == 0, d in {64, 128}, window >= 0"

attention = ferrule.kernel(
    f"example::attention({INPUTS}) -> (o: {Q}, aux lse: float32[hq, n]) {WHERE}",
    doc="Each token attends to itself and the `window` before it, within its own sequence.",
)
attention.implement(ferrule.cpp(SOURCE, "forward"))

backward = ferrule.kernel(
    f"example::attention_backward({INPUTS}, o: {Q}, lse: float32[hq, n], do: {Q})"
    f" -> (dq: {Q}, dk: {KV}, dv: {KV}) {WHERE}"
)
backward.implement(ferrule.cpp(SOURCE, "backward"))
attention.vjp(lambda inputs, outputs, grads: (*backward(*inputs, *outputs, grads[0]), None))


def reference(q, k, v, cuts, scale, window):
    k, v = (np.repeat(x, q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = q.swapaxes(0, 1) @ k.transpose(1, 2, 0) * (scale or q.shape[2] ** -0.5)
    distance, is_seen = np.subtract.outer(*[np.arange(len(q))] * 2), np.zeros([len(q)] * 2, bool)
    for start, end in itertools.pairwise(cuts):
        is_seen[start:end, start:end] = True
    is_seen &= (distance >= 0) & (distance <= (len(q) if window is None else window))
    weights = np.exp(scores) * is_seen
    total = weights.sum(2)
    return (weights / total[..., None] @ v.swapaxes(0, 1)).swapaxes(0, 1), np.log(total)


def random_cuts(rng, shape, sizes):
    if not sizes["b"]:
        raise ValueError("tokens need a sequence")
    return [0, *sorted(rng.integers(0, sizes["n"] + 1, sizes["b"] - 1)), sizes["n"]]


if __name__ == "__main__":
    values = {"cuts": random_cuts, "hq": [4, 6], "hk": [2, 1], "scale": [0.1, 0.2]}
    print(ferrule.testing.check(attention, reference, values=values))
