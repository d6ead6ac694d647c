"""Runs the original and the quantized model as the two halves of one batch.

So one call of transformers' own `forward` calibrates the whole model. Each linear layer reads its
weight when its turn comes, gets it quantized for the inputs that have just arrived, and forgets it.
"""

from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ferrule.core.errors import CheckpointError, Code
from ferrule.models import cache, packing
from ferrule.models.calibration.fitting import Fitter
from ferrule.models.placeholders import Assembly, Piece, Placeholder
from ferrule.nn import experts, forms


def run(
    model: Any,
    windows: Tensor,
    fitter: Fitter,
    on_cache: Callable[[int, float, float], None] | None,
) -> None:
    """`model` has placeholders. `on_cache` gets a layer's number and its two maxima."""
    streams = _Streams(fitter, tuple(windows.shape))
    rewritten = packing.rewritten_layers(model)
    layers = {m: _take_placeholders(m, fitter, m in rewritten) for m in model.modules()}
    model.to(windows.device)
    for module, assemblies in layers.items():
        if assemblies:
            _pair(module, assemblies, streams)
        elif type(module).__name__.endswith("Norm"):
            module.register_forward_pre_hook(lambda _, args: streams.at_norm(*args[:1]))
    options = cache.measuring(model, on_cache) if on_cache else {"use_cache": False}
    _run_layers(model, windows.repeat(2, 1), **options)


def _run_layers(model: Any, tokens: Tensor, **options: Any) -> None:
    """One call of the model, which ends before the logits."""
    with contextlib.ExitStack() as hooks, contextlib.suppress(_FinishedError):
        if (head := model.get_output_embeddings()) is not None:
            hooks.enter_context(head.register_forward_pre_hook(_stop))
        model(input_ids=tokens, **options)


class _FinishedError(Exception):
    """The logits would take more memory than all else, and are not needed."""


def _stop(*_: object) -> None:
    raise _FinishedError


class _Streams:
    """What the layers share, and what they have learned of the residual stream.

    A layer whose output is added to that stream can undo the error in it too. Models say nothing
    of this, so it is observed: the stream is what enters a norm. A layer counts as such when the
    one of the same name in the block before was.
    """

    def __init__(self, fitter: Fitter, batch: tuple[int, ...]) -> None:
        self.fitter = fitter
        self._paired_shapes = ((2 * batch[0], batch[1]), (2 * batch[0] * batch[1],))
        #: What entered the last norm, and that with the outputs that have been added since.
        self._start: Tensor | None = None
        self._residual: Tensor | None = None
        self._adds: dict[str, bool] = {}
        #: One sequence of the output of each layer since then that is as wide as the stream.
        self._samples: dict[str, Tensor] = {}

    def is_paired(self, x: Tensor) -> bool:
        return x.shape[:-1] in self._paired_shapes

    def at_norm(self, x: object = None) -> None:
        if not isinstance(x, Tensor) or x.shape[:-1] != self._paired_shapes[0]:
            return
        if x is self._start:  # Attention and the MLP run side by side, as in GPT-NeoX.
            return
        if self._start is not None:
            self._adds |= dict.fromkeys(self._samples, False) | self._summands(self._start[0], x[0])
        self._start = self._residual = x
        self._samples = {}

    def _summands(self, before: Tensor, after: Tensor) -> dict[str, bool]:
        """The one or two layers whose outputs make up the difference."""
        groups = (itertools.combinations(self._samples, count) for count in (1, 2))
        for roles in itertools.chain(*groups) if before.shape == after.shape else ():
            expected = before + sum(self._samples[role] for role in roles)
            if (expected - after).norm() <= 1e-5 * after.norm():
                return dict.fromkeys(roles, True)
        return {}

    def linear(self, pieces: Sequence[Piece], x: Tensor, bias: Tensor | None) -> Tensor:
        shape = (*x.shape[:-1], -1)
        if not self.is_paired(x):
            y = self.fitter.unpaired(pieces, x.reshape(-1, x.shape[-1]))
            return (y if bias is None else y.add_(bias)).reshape(shape)
        role, residual = re.sub(r"\b\d+\b", "", pieces[0].original.name), self._residual
        if residual is not None and residual.shape[-1] != sum(piece.rows for piece in pieces):
            residual = None
        adds = residual is not None and self._adds.get(role, False)
        y = self.fitter.paired(pieces, x, residual if adds else None)
        y = y if bias is None else y.add_(bias)
        if residual is not None:
            self._samples[role] = y[0, : residual.shape[1]].clone()
            self._residual = residual + y.reshape(residual.shape) if adds else residual
        return y.reshape(shape)


def _take_placeholders(
    module: nn.Module, fitter: Fitter, is_rewritten: bool
) -> dict[str, Assembly]:
    """Those of a layer that can be paired. Any other module gets its plain weights."""
    taken = {}
    for owner in (module._parameters, module._buffers):
        for name, tensor in owner.items():
            if not isinstance(tensor, Placeholder):
                continue
            kind, assembly = forms.form_of(module), tensor.assembly
            if kind is nn.Linear:
                fits = name == "weight" and not assembly.transposed
            else:
                is_stack = kind in _PAIRED and name in experts.STACKS
                fits = is_stack and assembly.transposed == experts.is_transposed(module)
            if fits and not is_rewritten:
                taken[name], owner[name] = assembly, None
            else:
                fitter.expanded.update(original.name for original in assembly.originals)
                owner[name] = nn.Parameter(assembly.values(tensor.dtype), requires_grad=False)
    return taken


def _pair(module: Any, assemblies: dict[str, Assembly], streams: _Streams) -> None:
    plain, kind = type(module), _PAIRED[forms.form_of(module)]
    bases = (plain, kind) if forms.extends_forward(module) else (kind, plain)
    module.__class__ = type(plain.__name__, bases, {})
    module._assemblies, module._streams = assemblies, streams
    # For code that reads a weight without calling its layer.
    for name, assembly in assemblies.items():
        module._parameters[name] = Placeholder(assembly, torch.float32)


class _Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        y: Tensor = self._streams.linear(self._assemblies["weight"].matrices[0], input, self.bias)
        return y


class _RoutedExperts(experts.RoutedExperts):
    """An expert is fitted to the tokens that the quantized model sends it. So the original's states
    of those tokens go along, as a third part of the batch between the other two."""

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        if not self._streams.is_paired(hidden_states):
            raise CheckpointError(
                f"cannot calibrate {type(self).__name__}: it gets its tokens in an unknown order",
                code=Code.UNIMPLEMENTED,
            )
        original, quantized = hidden_states.chunk(2)
        routes = [torch.cat([both, both.chunk(2)[1]]) for both in (top_k_index, top_k_weights)]
        self._counts = top_k_index.chunk(2)[1].flatten().bincount(minlength=self.num_experts)
        first, _, last = (
            super().forward(torch.cat([original, original, quantized]), *routes).chunk(3)
        )
        return torch.cat([first, last])

    def _project(self, name: str, x: Tensor, experts: Tensor, sizes: Tensor) -> Tensor:
        if name not in self._assemblies:
            return super()._project(name, x, experts, sizes)
        fitter, results = self._streams.fitter, []
        groups = (self._assemblies[name].matrices, x.split(sizes.tolist()), self._counts.tolist())
        for pieces, rows, count in zip(*groups, strict=True):
            alone, pairs = rows.split([len(rows) - 2 * count, 2 * count])
            results += [fitter.plain(pieces, alone), fitter.paired(pieces, pairs).flatten(0, 1)]
        return torch.cat(results)


class _Llama4Experts(experts.Llama4Experts):
    """Rows of zeros stand for the tokens that an expert does not get."""

    def _project(self, name: str, x: Tensor, experts: Tensor, sizes: Tensor) -> Tensor:
        if name not in self._assemblies:
            return super()._project(name, x, experts, sizes)
        fitter, results = self._streams.fitter, []
        groups = (self._assemblies[name].matrices, x.split(sizes.tolist()))
        for pieces, rows in zip(*groups, strict=True):
            original, quantized = rows.chunk(2)
            is_sent, was_sent = quantized.any(1), original.any(1)
            pairs = torch.cat(
                [original.where(was_sent[:, None], quantized)[is_sent], quantized[is_sent]]
            )
            y = x.new_zeros(2, len(original), sum(piece.rows for piece in pieces))
            y[1, is_sent] = fitter.paired(pieces, pairs)[1]
            y[0, was_sent] = fitter.plain(pieces, original[was_sent])
            results.append(y.flatten(0, 1))
        return torch.cat(results)


_PAIRED: dict[object, type[nn.Module]] = {
    nn.Linear: _Linear,
    experts.RoutedExperts: _RoutedExperts,
    experts.Llama4Experts: _Llama4Experts,
}
