"""Which kernels a call needs. Each plan is made once, and holds nothing but constants."""

from __future__ import annotations

from typing import Any, NamedTuple

from ferrule.core.errors import ShapeError
from ferrule.quant.declare import kernel_for
from ferrule.quant.form import ANY_RANK, Form, form_of, layout_name, make_form
from ferrule.quant.recipes import scheme_of, tensor_scale_kernel
from ferrule.quant.scheme import WIDE, Scheme
from ferrule.quant.static import choose_dtype, static
from ferrule.quant.variants import Amax, Dequantize, Quantize, Relayout


class QuantizePlan(NamedTuple):
    kind: str
    #: One for each direction.
    forms: tuple[Form, ...]
    #: The multiples of all forms.
    multiples: tuple[tuple[int, int], ...]
    kernel: str
    #: Current only.
    tensor_scale_kernel: str
    #: Whether the kernel takes the input as a matrix, which it is not yet.
    flattens: bool
    has_blocks: bool


@static
def amax_kernel() -> str:
    return kernel_for(Amax()).name


@static
def plan_quantize(
    recipe: str,
    layout: Any,
    scale_layout: Any,
    flatten_axis: Any,
    rank: int,
    dtype: Any,
    stochastic: bool,
) -> QuantizePlan:
    scheme, layout = scheme_of(recipe), layout_name("quantize", layout)
    dtype = choose_dtype("quantize: dtype of x", dtype, WIDE)
    tensor = "amax" if scheme.kind in ("current", "delayed", "nvfp4") else ""
    forms = tuple(
        make_form("quantize", recipe, side, scale_layout, flatten_axis, rank, dtype, tensor)
        for side in (("rowwise", "colwise") if layout == "both" else (layout,))
    )
    is_current = scheme.kind == "current"
    shared = _storage(scheme) if is_current else scheme
    variant = Quantize(shared, layout, _kernel_layout(forms[0]), stochastic)
    return QuantizePlan(
        scheme.kind,
        forms,
        tuple(pair for form in forms for pair in form.multiples),
        kernel_for(variant).name,
        tensor_scale_kernel(recipe) if is_current else "",
        rank != 2 and not (variant.batched and forms[0].rank == ANY_RANK),
        scheme.has_blocks,
    )


@static
def plan_dequantize(key: str, dtype: Any, rank: int) -> tuple[str, bool, int]:
    """The kernel, whether its inputs must be flattened, and how many it takes."""
    form = form_of(key)
    check_rank(key, rank)
    output = choose_dtype("dequantize: dtype", form.dtype if dtype is None else dtype, WIDE)
    roles = {"amax": "amax", "global_scale": "factor", "global_divisor": "divisor"}
    role = roles[form.tensor] if form.scheme.kind == "nvfp4" else ""
    variant = Dequantize(
        _storage(form.scheme), form.side.colwise, _kernel_layout(form), output, role
    )
    count = 1 + (form.scheme.kind != "cast") + bool(role)
    return kernel_for(variant).name, form.rank not in (ANY_RANK, 2), count


@static
def plan_relayout(key: str, scale_layout: Any, rank: int) -> tuple[Form, str]:
    """The new form, and the kernel; "" if the scales stay as they are."""
    old = form_of(key)
    check_rank(key, rank)
    options = (old.layout, scale_layout, old.axis, rank, old.dtype.name, old.tensor)
    new = make_form("with_scale_layout", old.recipe, *options)
    if new.side == old.side:
        return new, ""
    variant = Relayout(_storage(old.scheme), old.side.colwise, old.scale_layout, new.scale_layout)
    return new, kernel_for(variant).name


@static
def check_rank(key: str, rank: int) -> None:
    form = form_of(key)
    if form.rank not in (ANY_RANK, rank):
        raise ShapeError(
            f"this {form.layout} {form.label} tensor was quantized with {form.rank} axes, but its "
            f"data has {rank}; if vmap or scan stacked it, use it under vmap or scan"
        )


def _storage(scheme: Scheme) -> Scheme:
    """Without what only picks the scales, so that such recipes share a kernel."""
    rule = {"mx": "up", "nvfp4": "amax"}.get(scheme.kind, "")
    return Scheme(scheme.kind, scheme.element, scheme.block, rule)


def _kernel_layout(form: Form) -> str:
    return "compact" if form.side.padding == (1, 1) else form.scale_layout
