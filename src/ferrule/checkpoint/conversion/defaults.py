"""The converter's recipe for each name. Some differ from `recipes.PRESETS`."""

from __future__ import annotations

import dataclasses
from typing import Any, Final

from ferrule.core.dtypes import DType
from ferrule.quant.formats import FLOAT32, FP8, FP8_BLOCK, FP8_CHANNEL, MXFP4, MXFP8, NVFP4, Format
from ferrule.quant.recipes import Recipe, default_recipe

#: The formats that a name can ask for, and the rules that choose their scales. The first is the
#: default: it has the least KL divergence, or is the cheapest of those that tie. The presets
#: instead have Transformer Engine's rule, "amax" or "up". docs/checkpoints.md has the same table.
RULES: Final[dict[Format, tuple[str, ...]]] = {
    FP8: (),
    FP8_CHANNEL: ("search", "amax"),
    FP8_BLOCK: (),
    MXFP8: ("up", "floor", "threshold", "search"),
    MXFP4: ("threshold", "up", "floor", "search"),
    NVFP4: ("search", "amax"),
}
NAMED_FORMATS: Final = {format.name: format for format in RULES}


def default_rule(format: Format) -> str | None:
    return next(iter(RULES.get(format, ())), None)


def converter_recipe(format: Format, rule: str | None, model_dtype: DType) -> Recipe:
    """Float scales are values of the model's type, since transformers casts them to it."""
    options: dict[str, Any] = {"scale_dtype": model_dtype} if format.scale is FLOAT32 else {}
    if rule := rule if rule in RULES.get(format, ()) else default_rule(format):
        options["rule"] = rule
    return _with_options(format, options)


def lossless_recipe(format: Format) -> Recipe:
    """Keeps FP8 values whose scales were powers of two, with such scales that saturate nothing."""
    return _with_options(format, {"pow2": True} if format.scale is FLOAT32 else {})


def _with_options(format: Format, options: dict[str, Any]) -> Recipe:
    recipe: Any = default_recipe(format)
    return dataclasses.replace(recipe, **options)  # type: ignore[no-any-return]
