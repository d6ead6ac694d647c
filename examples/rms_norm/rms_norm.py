"""One C++ function and one gradient, for every framework."""

from pathlib import Path

import ferrule

rms_norm = ferrule.kernel(
    "example::rms_norm(x: float32[..., n], w: float32[n], eps: float = 1e-6)"
    " -> (y: float32[..., n])"
)
rms_norm.implement(ferrule.cpp(Path(__file__).with_suffix(".cc"), "rms_norm"))


@rms_norm.vjp
def rms_norm_vjp(inputs, outputs, cotangents):
    """Written with the operators that the frameworks' arrays share."""
    (x, w, eps), (dy,) = inputs, cotangents
    scale = ((x * x).mean(-1)[..., None] + eps) ** -0.5
    normed, weighted = x * scale, dy * w
    dx = scale * (weighted - normed * (weighted * normed).mean(-1)[..., None])
    dw = (dy * normed).reshape((-1, w.shape[0])).sum(0)
    return dx, dw
