"""Experts that share a tensor, seen as the weights `experts.N.gate_proj.weight` and so on.

Loaders read quantized experts one by one, while some families' plain models need them stacked.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ferrule.checkpoint.files.safetensors import TensorInfo
from ferrule.checkpoint.model.families import Architecture
from ferrule.checkpoint.model.weight import Slice, Weight
from ferrule.core.errors import CheckpointError


class Layout(NamedTuple):
    """How a family stacks its experts. The names follow that of the layer's block."""

    gate_up: str = "experts.gate_up_proj"
    down: str = "experts.down_proj"
    #: Whether the stacks are `[experts, in, out]`. None where both orders are in use.
    transposed: bool | None = False
    #: Whether transformers stacks single experts as it loads them.
    is_merged_on_loading: bool = False

    @property
    def parts(self) -> dict[str, tuple[str, ...]]:
        """The layers whose rows make up each stack, in their order."""
        return {self.gate_up: ("gate_proj", "up_proj"), self.down: ("down_proj",)}


LLAMA4 = Layout(transposed=True)
_GRANITE = Layout("input_linear.weight", "output_linear.weight")
_LAYOUTS = {
    "llama4": LLAMA4,
    "qwen3_5_moe": Layout(is_merged_on_loading=True),
    "qwen3_vl_moe": Layout(transposed=None),
    "gemma4": Layout(),
    "granitemoe": _GRANITE,
    "granitemoeshared": _GRANITE,
    "granitemoehybrid": _GRANITE,
}
_PART = re.compile(r"(?P<block>.*\.)experts\.(?P<expert>\d+)\.(?P<leaf>\w+)\.weight")


def has_either_order(architecture: Architecture) -> bool:
    """Whether it is Qwen3-VL, which is published as `[experts, in, out]`, and saved the other way.

    vLLM reads only the first order. transformers turns a stack unless it fits as it is stored.
    Its text model alone turns none.
    """
    return architecture.family == "qwen3_vl_moe"


def layout_of(architecture: Architecture) -> Layout | None:
    return _LAYOUTS.get((architecture.family or "").removesuffix("_text"))


def unstacked(
    weights: Iterable[Weight], architecture: Architecture, among: Container[str] | None
) -> Iterator[Weight]:
    """`weights`, with slices in place of each known stack, if their names are `among` those."""
    layout, weights = layout_of(architecture), [*weights]
    orders = orders_of(weights, architecture)
    for weight in weights:
        transposed = orders.get(weight.name)
        slices = _slices(weight, layout, transposed) if layout and transposed is not None else []
        is_wanted = slices and (among is None or slices[0].name in among)
        yield from slices if is_wanted else [weight]


def orders_of(weights: Iterable[Weight], architecture: Architecture) -> dict[str, bool | None]:
    """Whether each known stack is `[experts, in, out]`, by name. None where nothing shows it."""
    layout = layout_of(architecture)
    if layout is None:
        return {}
    layers: dict[str, list[tuple[Weight, int]]] = defaultdict(list)
    for weight in weights:
        if len(weight.shape) == 3 and (found := _kind(weight, layout)):
            layers[found[0]].append((weight, len(found[1])))
    orders: dict[str, bool | None] = {}
    for layer in layers.values():
        transposed = layout.transposed
        if transposed is None:
            fitting = [t for t in (False, True) if _fits(layer, t, architecture.hidden_size)]
            transposed = fitting[0] if len(fitting) == 1 else None
        orders |= {weight.name: transposed for weight, _ in layer}
    return orders


def _fits(layer: list[tuple[Weight, int]], transposed: bool, hidden_size: int | None) -> bool:
    """Whether the stacks, each with its number of parts, agree on the layer's sizes in this order.

    A square stack fits both orders, but its sibling is then not square.
    """
    sizes = set()
    for weight, parts in layer:
        rows, columns = weight.dense_shape[:0:-1] if transposed else weight.dense_shape[1:]
        sizes.add((rows, columns) if parts == 1 else (columns, rows / parts))
    return len(sizes) == 1 and hidden_size in (None, sizes.pop()[0])


def _kind(weight: Weight, layout: Layout) -> tuple[str, tuple[str, ...]] | None:
    """The name of a stack's block, and the layers that it holds."""
    # Granite's experts also load under the names that the other families have.
    for name, leaves in (Layout().parts | layout.parts).items():
        if weight.name.endswith(f".{name}"):
            return weight.name.removesuffix(name), leaves
    return None


def _slices(weight: Weight, layout: Layout, transposed: bool) -> list[Weight]:
    found = _kind(weight, layout)
    if found is None or not (weight.has_values and weight.count):
        return []
    block, leaves = found
    stack = weight if weight.format else Weight.dense(weight.data, transposed=transposed)
    rows, rest = divmod(stack.rows, len(leaves))
    splits_blocks = len(leaves) > 1 and stack.format and rows % (stack.format.block[0] or 1)
    if rest or splits_blocks or stack.transposed != transposed:
        return []
    return [
        replace(
            stack,
            name=f"{block}experts.{expert}.{leaf}.weight",
            shape=(rows, stack.columns),
            transposed=False,
            within=Slice(stack, expert, position * rows),
        )
        for expert in range(stack.matrices)
        for position, leaf in enumerate(leaves)
    ]


def restacked(
    targets: Iterable[Weight], layout: Layout, transposed: bool, homes: Mapping[str, Path]
) -> dict[str, Weight]:
    """The single experts among the unquantized `targets`, by name, as slices of new stacks.

    A stack's path is the one that `homes` has for its first expert: its parts may be in several.
    """
    groups: dict[str, dict[tuple[int, int], Weight]] = defaultdict(dict)
    heights = {}
    for weight in targets:
        if (match := _PART.fullmatch(weight.name)) and len(weight.shape) == 2:
            for name, leaves in layout.parts.items():
                if match["leaf"] in leaves:
                    place = int(match["expert"]), leaves.index(match["leaf"])
                    groups[match["block"] + name][place] = weight
                    heights[match["block"] + name] = len(leaves)
    return {
        weight.name: weight
        for name, parts in groups.items()
        for weight in _stacked(name, parts, heights[name], transposed, homes)
    }


def _stacked(
    name: str,
    parts: dict[tuple[int, int], Weight],
    height: int,
    transposed: bool,
    homes: Mapping[str, Path],
) -> Iterator[Weight]:
    """`parts` has each weight by its expert and by its position among that expert's `height`."""
    first = next(iter(parts.values()))
    experts = max(parts)[0] + 1
    kinds = {(weight.shape, weight.data.dtype) for weight in parts.values()}
    if len(parts) != experts * height or len(kinds) > 1:
        raise CheckpointError(
            f"cannot stack {first.name} and its siblings into {name}, as the model needs: "
            "some are missing, or they differ in shape, or in a dtype that --dtype can match"
        )
    matrix = (height * first.rows, first.columns)
    shape = (experts, *(matrix[::-1] if transposed else matrix))
    tensor = TensorInfo(name, first.data.dtype, shape, homes[first.name])
    stack = Weight.dense(tensor, transposed=transposed)
    for (expert, position), weight in parts.items():
        within = Slice(stack, expert, position * first.rows)
        yield Weight(weight.name, weight.shape, stack.data, within=within)
