"""Quantization of DTensors and sharded JAX arrays: the ordinary kernels run on each shard."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Final, NamedTuple, cast

from ferrule.core.adapters import adapter_for
from ferrule.core.dtypes import dtype as find_dtype
from ferrule.core.errors import Code, Error
from ferrule.core.splitting import Factor, Rule, ShardingAdapter, Tie
from ferrule.kernels.registry import lookup
from ferrule.quant import quantizing, shapes
from ferrule.quant.form import Form, form_of
from ferrule.quant.plans import QuantizePlan, amax_kernel
from ferrule.quant.quantized import Quantized, from_leaves, leaves_of
from ferrule.quant.sharding_rules import Blocks
from ferrule.quant.static import static


class _Job(NamedTuple):
    """Plain values, which a compiler can keep."""

    label: str
    #: The key of each form that is read or written.
    keys: tuple[str, ...] = ()
    #: `quantize`'s kernel, or the type that `dequantize` gives.
    detail: str = ""
    flattens: bool = False

    @property
    def gradient_advice(self) -> str:
        return lookup(amax_kernel())._operation.gradient_advice


def amax(x: Any) -> Any:
    return _run(_Job("amax"), [x])[0]


def quantize(plan: QuantizePlan, inputs: Sequence[Any], out: Any) -> tuple[Any, ...]:
    """What the plan's kernel returns, but in the rank of the input."""
    keys = tuple([form.key for form in plan.forms])
    return tuple(_run(_Job("quantize", keys, plan.kernel, plan.flattens), inputs, out))


def dequantize(q: Quantized, dtype: Any, out: Any) -> Any:
    return _run(
        _Job("dequantize", (q._key,), _output_type(q._key, dtype)),
        list(leaves_of(q)[0].values()),
        out,
    )[0]


@static
def _output_type(key: str, dtype: Any) -> str:
    return (form_of(key).dtype if dtype is None else find_dtype(dtype)).name


def relayout(q: Quantized, new: Form) -> Quantized:
    job = _Job("with_scale_layout", (q._key, new.key))
    return Quantized(new.key, q.data, _run(job, list(leaves_of(q)[0].values()))[0], q._tensor)


def _run(job: _Job, operands: Sequence[Any], out: Any = None) -> Sequence[Any]:
    if out is not None:
        message = f"{job.label}: out= is not supported for sharded arrays"
        raise Error(message, code=Code.UNIMPLEMENTED)
    if adapter_for(operands[0]).name == "torch":
        import torch

        if torch.compiler.is_dynamo_compiling():
            from ferrule.frameworks.torch.dynamo import untraced

            return untraced(__name__, "_split", tuple(job), list(operands))  # type: ignore[no-any-return]
    return _split(job, operands)


def _split(fields: Sequence[Any], operands: Sequence[Any]) -> Sequence[Any]:
    job = _Job(fields[0], tuple(fields[1]), *fields[2:])
    make_rule, on_shard = _STEPS[job.label]
    rule = make_rule(job, [form_of(key) for key in job.keys], operands)
    adapter = cast(ShardingAdapter, adapter_for(operands[0]))
    return adapter.run_split(rule, on_shard, job, list(operands))


def _amax_rule(job: _Job, forms: list[Form], operands: Sequence[Any]) -> Rule:
    ties = tuple(Tie(axis, axis, size) for axis, size in enumerate(operands[0].shape))
    return Rule(tuple(Factor(tie.size) for tie in ties), (ties,), ((),), maxima=(0,))


def _amax_of_shard(job: _Job, x: Any) -> list[Any]:
    return [lookup(amax_kernel())(x)]


def _quantize_rule(job: _Job, forms: list[Form], operands: Sequence[Any]) -> Rule:
    blocks, scheme = Blocks(forms, tuple(operands[0].shape)), forms[0].scheme
    results = [ties for form in forms for ties in blocks.leaves(form)[: 1 + scheme.has_blocks]]
    # Delayed's scale is the same on all shards, so it can be treated as its amax is.
    maxima = (len(results), len(results) + 1) if scheme.kind == "delayed" else ()
    if any(array.name == "seed" for array in lookup(job.detail).signature.arrays):
        # The random bits depend on an element's index in the whole.
        return Rule((), ((),) * len(operands), ((),) * (len(results) + len(maxima)))
    ties = (blocks.values(), *[()] * (len(operands) - 1))
    return Rule(blocks.factors, ties, (*results, *[()] * len(maxima)), maxima)


def _quantize_shard(job: _Job, x: Any, *others: Any) -> list[Any]:
    adapter, shape, forms = adapter_for(x), tuple(x.shape), [form_of(key) for key in job.keys]
    if job.flattens:
        x = adapter.reshape(x, shapes.matrix(shape, forms[0].axis))
    returned = lookup(job.detail)(x, *others)
    outputs = list(returned) if isinstance(returned, tuple) else [returned]
    count = 1 + forms[0].scheme.has_blocks
    for index, form in enumerate(forms if job.flattens else ()):
        part = slice(index * count, (index + 1) * count)
        q = quantizing._unflattened(adapter, form, shape, Quantized(form.key, *outputs[part]))
        outputs[part] = [q.data, q.scale][:count]
    return outputs


def _reading_rule(job: _Job, forms: list[Form], leaves: Sequence[Any]) -> Rule:
    blocks = Blocks(forms, from_leaves(job.keys[0], leaves).shape)
    result = blocks.values() if job.label == "dequantize" else blocks.scale(forms[1])
    return Rule(blocks.factors, tuple(blocks.leaves(forms[0])), (result,))


def _dequantize_shard(job: _Job, *leaves: Any) -> list[Any]:
    return [from_leaves(job.keys[0], leaves).dequantize(job.detail)]


def _relayout_shard(job: _Job, *leaves: Any) -> list[Any]:
    scale_layout = form_of(job.keys[1]).scale_layout
    return [from_leaves(job.keys[0], leaves).with_scale_layout(scale_layout).scale]


_STEPS: Final[dict[str, tuple[Callable[..., Rule], Callable[..., list[Any]]]]] = {
    "amax": (_amax_rule, _amax_of_shard),
    "quantize": (_quantize_rule, _quantize_shard),
    "dequantize": (_reading_rule, _dequantize_shard),
    "with_scale_layout": (_reading_rule, _relayout_shard),
}
