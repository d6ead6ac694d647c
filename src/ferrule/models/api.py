"""The public functions. They import PyTorch and transformers only when they are called."""

from __future__ import annotations

from typing import Any

from ferrule.checkpoint.files.source import Location
from ferrule.checkpoint.reports import Report
from ferrule.core import extras
from ferrule.quant.recipes import Recipe

#: What transformers and PyTorch raise for a model that they cannot build or run.
LIBRARY_ERRORS = (ValueError, RuntimeError, ImportError, AssertionError, IndexError)


def from_pretrained(
    source: Location,
    auto_class: Any = None,
    recipe: Recipe | str | None = None,
    *,
    quantize_activations: bool = True,
    **options: Any,
) -> Any:
    """A transformers model whose quantized weights stay packed, from a folder or a hub id.

    The class is the one that the config names, unless `auto_class` gives another. With `recipe`,
    the model is first quantized as by `checkpoint.quantize`, whose options it then takes too.
    Activations are quantized where the checkpoint says so, unless `quantize_activations` is
    false. The other options are transformers', such as `dtype` and `trust_remote_code`.

    A weight that the model reads without calling its layer, as Mamba does, stays packed and is
    expanded for each use. Its inputs are not quantized.
    """
    require()
    from ferrule.models import loading

    return loading.load(source, auto_class, recipe, quantize_activations, options)


def save_pretrained(model: Any, destination: Location, **options: Any) -> Report:
    """Writes a packed or converted model as a checkpoint with the codes that it computes with.

    Adapters are merged, the tokenizer's files are copied, and the model stays as it is. The
    options are those of `checkpoint.convert`. By default, the dialect is the model's own.
    """
    require()
    from ferrule.models import saving

    return saving.save(model, destination, options)


def require() -> None:
    for package in ("torch", "transformers"):
        extras.require(package, extra="models")
