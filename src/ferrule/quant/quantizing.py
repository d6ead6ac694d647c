"""From an array to a `Quantized`."""

from __future__ import annotations

from typing import Any

from ferrule.core.adapters import Adapter, adapter_for
from ferrule.core.errors import Error, ShapeError
from ferrule.core.splitting import is_sharded
from ferrule.core.tracing import never_rewritten
from ferrule.kernels.registry import lookup
from ferrule.quant import arrays, shapes
from ferrule.quant.delayed import DelayedState
from ferrule.quant.form import Form, check_blocks, form_of
from ferrule.quant.plans import QuantizePlan, amax_kernel, plan_quantize
from ferrule.quant.quantized import Quantized, flattened
from ferrule.quant.recipes import Delayed, Recipe, key_of
from ferrule.quant.shapes import Shape
from ferrule.quant.static import constant, refuse


@never_rewritten
def amax(x: Any) -> Any:
    """The largest magnitude in `x` as float32[1]. It skips NaN, and is 0 if nothing is left."""
    if is_sharded(x):
        from ferrule.quant import sharding

        return sharding.amax(x)
    return lookup(amax_kernel())(x)


@never_rewritten
def quantize(
    x: Any,
    recipe: Recipe | str,
    layout: str | int = "rowwise",
    scale_layout: str = "compact",
    flatten_axis: int = -1,
    state: DelayedState | None = None,
    amax: Any = None,
    out: Any = None,
    seed: Any = None,
) -> Any:
    """Quantizes a float32, bfloat16 or float16 array of any framework to a `Quantized`.

    The axes before `flatten_axis` make the rows of a matrix, and the others its columns. `layout`
    is the direction of the blocks; "both" returns a rowwise and a colwise result from one pass.
    `scale_layout` is "compact", "padded" or "swizzled". `state` is for `Delayed`. `amax` replaces
    the tensor's own maximum in `Current` and `NVFP4`. `out` is an earlier result to overwrite and
    return. With `seed`, an integer or an array of one, rounding is stochastic.
    """
    adapter = adapter_for(x, "quantize: x")
    shape = x.shape
    plan = plan_quantize(
        key_of(recipe),
        constant(layout),
        scale_layout,
        constant(flatten_axis),
        len(shape),
        x.dtype,
        seed is not None,
    )
    for axis, multiple in plan.multiples:
        if shape[axis] % multiple != 0:
            for form in plan.forms:
                check_blocks("quantize: x", form, adapter.describe(x).shape)
    sharded = is_sharded(x)
    flattens = plan.flattens and not sharded
    if flattens:
        shape = tuple(adapter.describe(x).shape)
        x = adapter.reshape(x, shapes.matrix(shape, plan.forms[0].axis))
    if plan.kind == "cast":
        x = _without_lost_gradient(adapter.name, plan, x)
    inputs, scale = [x], None
    if state is not None or amax is not None or plan.kind in ("current", "delayed", "nvfp4"):
        factor, scale, amax = _whole_tensor(plan, recipe, x, state, amax)
        inputs.append(factor)
    if seed is not None:
        inputs.append(arrays.one_seed(x, seed, "quantize: seed"))
    if sharded:
        from ferrule.quant import sharding

        outputs = sharding.quantize(plan, inputs, out)
    elif out is None:
        outputs = lookup(plan.kernel)(*inputs)
    else:
        outputs = lookup(plan.kernel)(*inputs, out=_buffers(adapter, plan, shape, out, inputs))
    if not isinstance(outputs, tuple):
        outputs = (outputs,)
    if plan.kind == "delayed":
        scale, amax = outputs[-2:]
    results: list[Quantized] = []
    for form in plan.forms:
        if plan.has_blocks:
            q = Quantized(form.key, outputs[2 * len(results)], outputs[2 * len(results) + 1], amax)
        else:
            q = Quantized(form.key, outputs[len(results)], scale, amax)
        results.append(_unflattened(adapter, form, shape, q) if flattens else q)
    if out is not None:
        for old, new in zip(_each(out), results):  # noqa: B905
            old.data, old.scale, old._tensor = new.data, new.scale, new._tensor
        return out
    return results[0] if len(results) == 1 else (results[0], results[1])


@never_rewritten
def fake_quantize(
    x: Any,
    recipe: Recipe | str,
    layout: str | int = "rowwise",
    flatten_axis: int = -1,
    state: DelayedState | None = None,
    amax: Any = None,
    seed: Any = None,
) -> Any:
    """`quantize(x, ...).dequantize()`, through which gradients pass unchanged."""
    if layout in ("both", 2):
        refuse(Error, "fake_quantize: layout is expected to be 'rowwise' or 'colwise', not 'both'")
    adapter = adapter_for(x, "fake_quantize: x")
    if amax is not None:
        amax = adapter.stop_gradient(arrays.one_float(x, amax, "fake_quantize: amax"))

    def round_trip(values: Any) -> Any:
        options = (layout, "compact", flatten_axis, state, amax, None, seed)
        return quantize(values, recipe, *options).dequantize()

    return adapter.straight_through(x, round_trip)


def _whole_tensor(
    plan: QuantizePlan, recipe: Recipe | str, x: Any, state: Any, given: Any
) -> tuple[Any, Any, Any]:
    """The kernel's second input, then the tensor's scale and maximum where they are known."""
    label = plan.forms[0].label
    if given is not None and plan.kind not in ("current", "nvfp4"):
        refuse(Error, f"quantize: amax= is for Current and NVFP4, but the recipe is {label}")
    if isinstance(recipe, Delayed):
        recipe._check_state(state, "quantize")
        if len(state.history.shape) != 1:
            refuse(ShapeError, "quantize: state is a batch of states; pass one, as state[i]")
        return arrays.beside(x, state.multiplier, "quantize: state"), None, None
    if state is not None:
        refuse(Error, f"quantize: state= is for Delayed, but the recipe is {label}")
    if given is None:
        largest = amax(x)
    else:  # The result needs it to dequantize, while the caller's may be a running maximum.
        largest = arrays.snapshot(arrays.one_float(x, given, "quantize: amax"))
    if plan.kind == "nvfp4":
        return largest, None, largest
    multiplier, scale = lookup(plan.tensor_scale_kernel)(largest)
    return multiplier, scale, largest


def _without_lost_gradient(framework: str, plan: QuantizePlan, x: Any) -> Any:
    """With no scale, FP6 and reshaped FP4 may be integers alone, where autodiff stops silently."""
    bits = plan.forms[0].element.bits
    message = (
        f"quantize: x requires a gradient, which {plan.forms[0].label} cannot give; "
        "use ferrule.fake_quantize for a straight-through gradient, or stop the gradient"
    )
    if framework == "torch" and (bits == 6 or (bits == 4 and plan.flattens)):
        import torch

        if x.requires_grad and torch.is_grad_enabled():
            refuse(Error, message)
    elif framework == "jax" and bits == 6:
        import jax

        same = jax.custom_jvp(lambda values: values)
        same.defjvp(lambda *_: refuse(Error, message))
        return same(x)
    return x


def _unflattened(adapter: Adapter, form: Form, shape: Shape, q: Quantized) -> Quantized:
    stored = shapes.data_shape(form.side, shape, form.axis)
    q.data = arrays.reshape(adapter, q.data, stored, form.element)
    if form.scheme.has_blocks:
        stored = shapes.stored_scale_shape(form.scheme, form.side, shape, form.axis)
        q.scale = arrays.reshape(adapter, q.scale, stored)
    return q


def _each(out: Any) -> tuple[Any, ...]:
    return tuple(out) if isinstance(out, (tuple, list)) else (out,)


def _buffers(
    adapter: Adapter, plan: QuantizePlan, shape: Shape, out: Any, inputs: list[Any]
) -> tuple[Any, ...]:
    """The arrays of `out` for the kernel. One-element ones may be shared, so they are made anew."""
    given = _each(out)
    if len(given) != len(plan.forms) or not all(isinstance(q, Quantized) for q in given):
        wanted = "a Quantized" if len(plan.forms) == 1 else "a rowwise and a colwise Quantized"
        refuse(Error, f"quantize: out is expected to be {wanted}, but got {type(out).__name__}")
    buffers = []
    for form, q in zip(plan.forms, given):  # noqa: B905
        if q._key != form.key:
            refuse(
                Error,
                f"quantize: out is expected to be {_spelled(form)}, "
                f"but is {_spelled(form_of(q._key))}",
            )
        data, scale = q.data, q.scale
        if plan.flattens:
            if q.shape != shape:
                refuse(
                    ShapeError, f"quantize: shape of out is expected to be {shape}, not {q.shape}"
                )
            arrays.check_contiguous(adapter, data, "quantize: out.data")
            if plan.has_blocks:
                arrays.check_contiguous(adapter, scale, "quantize: out.scale")
            data, scale = flattened(adapter, form, shape, data, scale)
        buffers += [data, scale] if plan.has_blocks else [data]
    if plan.kind == "delayed":
        buffers += [amax(inputs[1]), amax(inputs[1])]
    return tuple(buffers)


def _spelled(form: Form) -> str:
    return (
        f"{form.layout} {form.label} from {form.dtype} with {form.scale_layout} scales, "
        f"flatten_axis={form.axis}{f', rank {form.rank}' if form.rank else ''}"
        f"{f' and its {form.tensor}' if form.tensor else ''}"
    )
