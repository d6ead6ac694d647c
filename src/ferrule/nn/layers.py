"""Finds a model's layers, and asks the converter what a checkpoint would hold for each."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import nn

from ferrule.checkpoint.conversion import held
from ferrule.checkpoint.files.json_io import Json
from ferrule.checkpoint.model.families import Architecture, Role, fused_group
from ferrule.core.dtypes import dtype as find_dtype
from ferrule.nn import experts, forms, wrappers
from ferrule.nn.qat import Place
from ferrule.quant.recipes import Recipe


class Layer(NamedTuple):
    """A module that has weights of two or more axes."""

    #: As in the plain model, with no word of wrappers and adapters.
    name: str
    module: nn.Module
    place: Place | None
    #: The outermost transformers model that it is in, and its name there.
    owner: nn.Module | None
    local_name: str


def layers_of(model: nn.Module) -> list[Layer]:
    """A module that has several names comes once, under the first."""
    found: dict[nn.Module, Layer] = {}
    for layer in _walk(model, (), None, None, 0):
        found.setdefault(layer.module, layer)
    return [*found.values()]


def _walk(
    module: nn.Module, path: tuple[str, ...], place: Place | None, owner: Any, depth: int
) -> Iterator[Layer]:
    module = wrappers.base_of(module)
    if owner is None and hasattr(vars(module).get("config"), "model_type"):
        owner, depth = module, len(path)
    weights = [p for p in module.parameters(recurse=False) if not _is_vector(p)]
    if weights or isinstance(module, nn.Linear) or experts.form_of(module):
        yield Layer(".".join(path), module, place, owner, ".".join(path[depth:]))
    groups = {name: fused_group(name) for name in children(module)}
    for name, child in children(module).items():
        fused = [other for other in groups if other != name and groups[other] == groups[name]]
        yield from _walk(child, (*path, name), Place(module, name, tuple(fused)), owner, depth)


def children(module: nn.Module) -> dict[str, nn.Module]:
    """Unlike `named_children`, it has a module under each of its names."""
    return {name: child for name, child in module._modules.items() if child is not None}


def _is_vector(parameter: nn.Parameter) -> bool:
    return not nn.parameter.is_lazy(parameter) and parameter.ndim < 2


def stored_shapes(layer: Layer) -> dict[str, dict[str, tuple[int, ...]]]:
    """For each of its parameters, the shapes of the weights that a checkpoint has for it."""
    module, prefix = layer.module, f"{layer.local_name}." if layer.local_name else ""
    found = {}
    for name, parameter in module.named_parameters(recurse=False):
        shapes = {prefix + name: () if nn.parameter.is_lazy(parameter) else tuple(parameter.shape)}
        is_stack = experts.form_of(module) and name in experts.STACKS
        if is_stack and not experts.is_interleaved(module):
            count, rows, columns = forms.oriented(module, name).shape
            leaves = experts.projections(module, name)
            shapes = {
                f"{prefix}{expert}.{leaf}.weight": (rows // len(leaves), columns)
                for expert in range(count)
                for leaf in leaves
            }
        found[name] = shapes
    return found


class Checkpoint:
    """How the layers of one transformers model would be stored."""

    def __init__(self, owner: Any, layers: Sequence[Layer]) -> None:
        self._names = {layer.module: stored_shapes(layer) for layer in layers}
        every = [shapes for each in self._names.values() for shapes in each.values()]
        self._shapes = {name: shape for shapes in every for name, shape in shapes.items()}
        dtype = next((p.dtype for p in owner.parameters() if p.is_floating_point()), "float32")
        self._config: Json = owner.config.to_dict() | {"dtype": find_dtype(dtype).name}
        self._architecture = Architecture(self._config, self._shapes)

    def role(self, layer: Layer) -> Role:
        shapes = self._names[layer.module][forms.weight_names(layer.module)[0]]
        return self._architecture.role(next(iter(shapes)))

    def recipes(
        self, recipe: Recipe | str, left: Iterable[Layer], loaders: Iterable[str]
    ) -> tuple[dict[nn.Module, dict[str, Recipe | str]], list[str]]:
        """Each parameter's recipe or else the reason, given those `left` alone. Then warnings."""
        patterns = [
            re.escape(name) + (r"\..*" if experts.form_of(module) else r"\.weight")
            for _, module, _, _, name in left
            if "weight" in module._parameters or experts.form_of(module)
        ]
        ignore = [f"re:({'|'.join(patterns)})$"] if patterns else []
        chosen, warnings = held.choose_recipes(self._shapes, self._config, recipe, ignore, loaders)
        found = {
            module: {name: _common([chosen[n] for n in shapes]) for name, shapes in each.items()}
            for module, each in self._names.items()
        }
        return found, warnings


def _common(choices: Sequence[Recipe | str]) -> Recipe | str:
    """The parts of a stack are quantized alike, or not at all."""
    return next((choice for choice in choices if isinstance(choice, str)), choices[0])
