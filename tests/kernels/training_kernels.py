"""Kernels with `aux`, `saves`, a jvp, lists and optional values, for every framework."""

import numpy as np

from tests.kernels.sample_kernels import declare


def rstd_of(h):
    return ((h * h).mean(-1) + 1e-6) ** -0.5


def add_norm_reference(x, residual, w):
    h = x + residual
    return h * rstd_of(h)[..., None] * w, h, rstd_of(h)


def _add_norm(x, residual, w, y, h, rstd):
    y[...], h[...], rstd[...] = add_norm_reference(x, residual, w)


def add_norm_vjp(inputs, outputs, cotangents):
    (_, _, w), (_, h, rstd), (dy, dh, none) = inputs, outputs, cotangents
    assert none is None
    rstd = (rstd_of(h) if rstd is None else rstd)[..., None]
    normed, weighted = h * rstd, dy * w
    dx = dh + rstd * (weighted - normed * (weighted * normed).mean(-1)[..., None])
    return dx, dx, (dy * normed).reshape((-1, w.shape[0])).sum(0)


def add_norm_jvp(inputs, outputs, tangents):
    w, h, (dx, dresidual, dw) = inputs[2], outputs[1], tangents
    rstd, dh = rstd_of(h)[..., None], dx + dresidual
    normed = h * rstd
    return rstd * (dh - normed * (dh * normed).mean(-1)[..., None]) * w + normed * dw, dh, None


def make_add_norm(saves=("w", "h", "rstd"), jvp=False):
    kernel = declare(
        "(x: T[..., n], residual: T[..., n], w: T[n]) -> (y: T[..., n], h: T[..., n],"
        " aux rstd: T[...]) where T in {float32, bfloat16}, n > 0",
        _add_norm,
    )
    kernel.vjp(add_norm_vjp, saves=saves)
    if jvp:
        kernel.jvp(add_norm_jvp, saves=("w", "h"))
    return kernel


def scale_each_reference(xs, factor, shifts, picks, with_sums):
    ys = [x * (2 if factor is None else factor) + sum(picks) for x in xs]
    ys = ys if shifts is None else [y + shift for y, shift in zip(ys, shifts, strict=True)]
    return ys, np.array([y.sum() for y in ys]) if with_sums else None


def _scale_each(*arguments):
    *inputs, ys, sums = arguments
    found, totals = scale_each_reference(*inputs)
    for y, values in zip(ys, found, strict=True):
        y[...] = values
    if sums is not None:
        sums[...] = totals


scale_each = declare(
    "(xs: list[float32[*s]], factor: float? = None, shifts: list[float32[]]?, picks: int[] = (),"
    " with_sums: bool = False) -> (ys: list[float32[*s]], sums: float32[len(xs)] if with_sums)",
    _scale_each,
)


@scale_each.vjp(saves=())
def _(inputs, outputs, cotangents):
    (xs, factor, *_), (dys, dsums) = inputs, cotangents
    assert xs is None and outputs == (None, None)
    dys = dys if dsums is None else [dy + dsums[i] for i, dy in enumerate(dys)]
    return [dy * (2 if factor is None else factor) for dy in dys], [dy.sum() for dy in dys]


def _step(ps, gs, top, rate, pad, largest):
    for p, g in zip(ps, gs, strict=True):
        p -= np.float32(1 if rate is None else rate) * g
    if top is not None:
        top[...] = largest[...] = max(p.max(initial=pad[1]) for p in ps) if ps else 0


step_ = declare(
    "(mut ps: list[float32[*s]], gs: list[float32[*s]], mut top: float32[k]?, rate: float? = 0.5,"
    " pad: int[2] = (0, -9)) -> (largest: float32[k]?)",
    _step,
)
