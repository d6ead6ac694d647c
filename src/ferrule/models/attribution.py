"""What each quantized weight costs at the model's output, from one backward pass.

A layer's error is its output less the original layer's on the same input. The KL divergence is
nearly quadratic in all those errors, so half of each one's product with the gradient is its part,
and the parts add up to about the whole. An error that undoes others has a negative part. A gradient
cannot see a router choose another expert, so that cost is missed.
"""

from __future__ import annotations

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from ferrule.checkpoint.parallel.workers import Progress
from ferrule.models import divergence
from ferrule.models.packing import stored_names
from ferrule.nn import experts
from ferrule.nn.packed import PackedModule


class _Probe(NamedTuple):
    """A tensor whose gradient gives the parts of some weights."""

    names: Sequence[str]
    tensor: torch.Tensor
    #: Takes the gradient, and gives one product for each name.
    products: Callable[[torch.Tensor], torch.Tensor] = torch.ravel


def costs(
    model: Any, original: Any, tokens: torch.Tensor, progress: Progress | None = None
) -> dict[str, float]:
    """Each weight's part of the KL divergence for each token, by its name in the checkpoint.

    `model` comes from `from_pretrained`. Weights that text never reaches, such as a vision
    tower's, are left out. Neither model is changed.
    """
    found: dict[str, float] = defaultdict(float)
    probes: list[_Probe] = []
    count = tokens[:, 1:].numel()
    with contextlib.ExitStack() as undo, torch.inference_mode(False), torch.enable_grad():
        expanded = _attach(model, original, probes, undo)
        for batch in divergence.batches(model, tokens.clone(), progress):
            probes[:] = expanded
            with torch.no_grad():
                expected = divergence.predictions(original, batch)
            actual = divergence.predictions(model, batch)
            if not probes:
                break
            loss = divergence.kl(actual, expected.to(actual.device)).sum()
            gradients = torch.autograd.grad(loss, [p.tensor for p in probes], allow_unused=True)
            for (names, _, products), gradient in zip(probes, gradients, strict=True):
                if gradient is not None:
                    for name, product in zip(names, products(gradient).tolist(), strict=True):
                        found[name] += product / (2 * count)
    return dict(found)


def _attach(
    model: nn.Module, original: nn.Module, probes: list[_Probe], undo: contextlib.ExitStack
) -> list[_Probe]:
    """Has the packed layers add to `probes` as they run. Returns those of the expanded weights."""
    expanded: dict[torch.Tensor, _Probe] = {}
    for parameter in model.parameters():  # Or else autograd would keep every layer's input.
        undo.callback(parameter.requires_grad_, parameter.requires_grad)
        parameter.requires_grad_(False)
    for path, module in model.named_modules():
        if not (names := stored_names(module)):
            continue
        twin = original.get_submodule(path)
        for leaf in names.keys() & module._parameters.keys():
            weight = module._parameters[leaf].requires_grad_()
            flat = [name for matrix in names[leaf] for name in matrix]
            products = functools.partial(_even_parts, weight, getattr(twin, leaf), len(flat))
            expanded[weight] = _Probe(flat, weight, products)
        if not isinstance(module, PackedModule):
            continue
        if experts.form_of(module):
            module._project = functools.partial(_project, module, twin, probes)
            undo.callback(delattr, module, "_project")
        else:
            hook = functools.partial(_after_layer, twin, probes)
            undo.enter_context(module.register_forward_hook(hook, with_kwargs=True))
    return [*expanded.values()]


def _even_parts(
    weight: torch.Tensor, original: torch.Tensor, count: int, gradient: torch.Tensor
) -> torch.Tensor:
    error = weight.detach() - original.detach().to(weight.device)
    return ((gradient * error).sum() / count).expand(count)


def _after_layer(
    twin: nn.Module, probes: list[_Probe], module: nn.Module, args: Any, kwargs: Any, y: Any
) -> Any:
    """Adds zero times the error, as the gradient of that zero is the product that is wanted."""
    if not isinstance(y, torch.Tensor):  # A router that also chooses.
        return y
    with torch.no_grad():
        error = y - twin(*args, **kwargs).to(y.device)
    zero = y.new_zeros((), requires_grad=True)
    probes.append(_Probe(stored_names(module)["weight"][0], zero))
    return torch.addcmul(y, zero, error)


def _project(
    module: Any,
    twin: nn.Module,
    probes: list[_Probe],
    leaf: str,
    x: torch.Tensor,
    chosen: torch.Tensor,
    sizes: torch.Tensor,
) -> torch.Tensor:
    """The same for a stack, with a zero for each part of each expert."""
    y = type(module)._project(module, leaf, x, chosen, sizes)
    if leaf not in module.packed_names:
        return y
    with torch.no_grad():
        stack = (
            getattr(twin, leaf).clone() if isinstance(twin, PackedModule) else getattr(twin, leaf)
        )
        matrices = (stack if experts.is_transposed(twin) else stack.mT).to(x.device)
        pairs = zip(x.split(sizes.tolist()), matrices, strict=True)
        error = y - torch.cat([rows @ matrix for rows, matrix in pairs])
    widths = [part.q.shape[-2] for part in module.packed(leaf).parts]
    zeros = y.new_zeros(len(sizes), len(widths), requires_grad=True)
    probes.append(_Probe([name for one in stored_names(module)[leaf] for name in one], zeros))
    by_part = zip(zeros[chosen].split(1, -1), error.split(widths, -1), strict=True)
    return y + torch.cat([zero * part for zero, part in by_part], -1)
