"""GPTQ's inner loop against the paper's own form of it, in float64."""

import ml_dtypes
import numpy as np

from ferrule.quant.formats import E2M1, E4M3
from ferrule.quant.ops.round_with_feedback import RoundWithFeedback

TYPES = {E2M1: ml_dtypes.float4_e2m1fn, E4M3: ml_dtypes.float8_e4m3fn}


def reference(w, hessian, scales, element):
    """The values and the loss of each column of `w`, under one scale for each."""
    upper = np.linalg.cholesky(np.linalg.inv(hessian)).T
    rest, values = w.astype(np.float64), np.empty(w.shape)
    for j in range(len(w)):
        values[j] = (rest[j] / scales).clip(-element.max, element.max).astype(TYPES[element])
        rest[j:] -= np.outer(upper[j, j:], (rest[j] - values[j] * scales) / upper[j, j])
    errors = w - values * scales
    return values, np.einsum("im,ij,jm->m", errors, hessian, errors)


def check():
    random = np.random.default_rng(0)
    for element, size, rows, tried in [(E2M1, 16, 37, 7), (E2M1, 32, 5, 3), (E4M3, 11, 64, 1)]:
        x = random.standard_normal((64, size)) + random.standard_normal((64, 1))
        hessian, w = x.T @ x, random.standard_normal((size, rows), np.float32)
        scales = (np.linspace(0.8, 1.6, tried)[:, None] * abs(w).max(0) / element.max).astype("f4")
        factor = np.linalg.cholesky(hessian[::-1, ::-1]).T[::-1, ::-1].astype("f4")

        values, losses, choices = RoundWithFeedback(element).kernel()(w, factor, scales)

        found = [reference(w, hessian, row, element) for row in scales]
        every_value, every_loss = map(np.array, zip(*found, strict=True))
        np.testing.assert_array_equal(choices, every_loss.argmin(0))
        np.testing.assert_array_equal(values, every_value[choices, :, np.arange(rows)].T)
        np.testing.assert_allclose(losses, every_loss.min(0), rtol=1e-4)
