"""Quantization of DTensors and sharded JAX arrays: the ordinary functions run on each shard."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, cast

from ferrule.core.adapters import adapter_for
from ferrule.core.errors import Code, Error
from ferrule.core.splitting import Factor, Rule, ShardingAdapter, Tie
from ferrule.kernels.registry import lookup
from ferrule.quant import quantizing, shapes
from ferrule.quant.form import Form, form_of
from ferrule.quant.plans import QuantizePlan
from ferrule.quant.quantized import Quantized, from_leaves, leaves_of
from ferrule.quant.sharding_rules import Blocks


class _Options(NamedTuple):
    label: str
    #: A plan, or the key of a form.
    subject: Any = None
    #: The type or the scale layout that is wanted.
    target: Any = None


def _run(rule: Rule, function: Any, options: _Options, operands: Sequence[Any]) -> Sequence[Any]:
    adapter = cast(ShardingAdapter, adapter_for(operands[0]))
    return adapter.run_split(rule, function, options, list(operands))


def _refuse_out(caller: str, out: Any) -> None:
    if out is not None:
        raise Error(f"{caller}: out= is not supported for sharded arrays", code=Code.UNIMPLEMENTED)


def amax(x: Any) -> Any:
    ties = tuple([Tie(axis, axis, size) for axis, size in enumerate(x.shape)])
    rule = Rule(tuple([Factor(size) for size in x.shape]), (ties,), ((),), maxima=(0,))
    return _run(rule, _amax_of_shard, _Options("amax"), [x])[0]


def _amax_of_shard(options: _Options, x: Any) -> list[Any]:
    return [quantizing.amax(x)]


def quantize(plan: QuantizePlan, inputs: Sequence[Any], stochastic: bool, out: Any) -> Any:
    """What the plan's kernel returns, but in the rank of the input."""
    _refuse_out("quantize", out)
    blocks = Blocks(plan.forms, tuple(inputs[0].shape))
    results = [ties for form in plan.forms for ties in blocks.leaves(form)[: 1 + plan.has_blocks]]
    # Delayed's scale is the same on all shards, so it can be treated as its amax is.
    maxima = (len(results), len(results) + 1) if plan.kind == "delayed" else ()
    if stochastic:  # The random bits depend on an element's index in the whole.
        rule = Rule((), ((),) * len(inputs), ((),) * (len(results) + len(maxima)))
    else:
        operands = (blocks.values(), *[()] * (len(inputs) - 1))
        rule = Rule(blocks.factors, operands, (*results, *[()] * len(maxima)), maxima)
    return tuple(_run(rule, _quantize_shard, _Options("quantize", plan), inputs))


def _quantize_shard(options: _Options, x: Any, *others: Any) -> list[Any]:
    plan, adapter, shape = options.subject, adapter_for(x), tuple(x.shape)
    if plan.flattens:
        x = adapter.reshape(x, shapes.matrix(shape, plan.forms[0].axis))
    returned = lookup(plan.kernel)(x, *others)
    outputs = list(returned) if isinstance(returned, tuple) else [returned]
    count = 1 + plan.has_blocks
    for index, form in enumerate(plan.forms if plan.flattens else ()):
        part = slice(index * count, (index + 1) * count)
        q = quantizing._unflattened(adapter, form, shape, Quantized(form.key, *outputs[part]))
        outputs[part] = [q.data, q.scale][:count]
    return outputs


def _leaves(q: Quantized) -> list[Any]:
    return list(leaves_of(q)[0].values())


def dequantize(q: Quantized, dtype: Any, out: Any) -> Any:
    _refuse_out("dequantize", out)
    form = form_of(q._key)
    blocks = Blocks([form], q.shape)
    rule = Rule(blocks.factors, tuple(blocks.leaves(form)), (blocks.values(),))
    return _run(rule, _dequantize_shard, _Options("dequantize", q._key, dtype), _leaves(q))[0]


def _dequantize_shard(options: _Options, *leaves: Any) -> list[Any]:
    return [from_leaves(options.subject, leaves).dequantize(options.target)]


def relayout(q: Quantized, new: Form) -> Quantized:
    old = form_of(q._key)
    blocks = Blocks([old, new], q.shape)
    rule = Rule(blocks.factors, tuple(blocks.leaves(old)), (blocks.scale(new),))
    options = _Options("with_scale_layout", old.key, new.scale_layout)
    return Quantized(
        new.key, q.data, _run(rule, _relayout_shard, options, _leaves(q))[0], q._tensor
    )


def _relayout_shard(options: _Options, *leaves: Any) -> list[Any]:
    return [from_leaves(options.subject, leaves).with_scale_layout(options.target).scale]
