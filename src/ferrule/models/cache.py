"""Measures keys and values for an FP8 KV cache, and simulates one that a checkpoint declares."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from transformers import DynamicCache

from ferrule.checkpoint.dialects import kv_cache
from ferrule.checkpoint.dialects.model import Model
from ferrule.checkpoint.reader import read_dense
from ferrule.models.loading import warn
from ferrule.quant.formats import E4M3
from ferrule.quant.ops.quantize import fake_quantize
from ferrule.quant.recipes import Current

_LAYER = re.compile(r"\.(\d+)\.")


class _Maxima(DynamicCache):
    def __init__(self, config: Any, report: Callable[[int, float, float], None]) -> None:
        super().__init__(config=config)
        self._report = report

    def update(
        self,
        key_states: torch.Tensor,
        value_states: torch.Tensor,
        layer_idx: int,
        *_: Any,
        **__: Any,
    ) -> Any:
        self._report(layer_idx, *(float(x.abs().max()) for x in (key_states, value_states)))
        return key_states, value_states


def measuring(model: Any, report: Callable[[int, float, float], None]) -> dict[str, Any]:
    """Arguments for one call, which reports each layer's two maxima and keeps nothing."""
    return _arguments(model, _Maxima(model.config, report))


class _Rounding(DynamicCache):
    def __init__(self, config: Any, scales: Mapping[tuple[int, str], float]) -> None:
        super().__init__(config=config)
        self._scales = scales

    def update(
        self,
        key_states: torch.Tensor,
        value_states: torch.Tensor,
        layer_idx: int,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        keys = self._rounded(key_states, layer_idx, "k")
        values = self._rounded(value_states, layer_idx, "v")
        return super().update(keys, values, layer_idx, *args, **kwargs)

    def _rounded(self, x: torch.Tensor, layer: int, kind: str) -> torch.Tensor:
        scale = self._scales.get((layer, kind), 1.0)  # Servers take 1 where none is stored.
        return fake_quantize(x, Current(E4M3), amax=E4M3.max * scale)


def simulate(model: Any, stored: Model) -> bool:
    """Makes every call of `model` start a rounding cache, if `stored` has one. Returns whether."""
    if not kv_cache.declared_scheme(stored):
        return False
    # With latent attention, servers cache other tensors than transformers does.
    is_latent = getattr(model.config.get_text_config(), "kv_lora_rank", None)
    if is_latent or not kv_cache.is_plain_fp8(stored):
        warn("the KV cache is not simulated, as it is not FP8 with one scale for keys and values")
        return False
    scales = {
        (int(layer[1]), one): float(read_dense(weight.data).reshape(()))
        for weight, attention, kind in kv_cache.scales(stored)
        if (layer := _LAYER.search(f".{attention}.")) and not stored.is_draft_layer(attention)
        for one in kind
    }
    model.register_forward_pre_hook(functools.partial(_with_cache, scales), with_kwargs=True)
    return True


def _with_cache(
    scales: Mapping[tuple[int, str], float], model: Any, args: Any, kwargs: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    return args, kwargs | _arguments(model, _Rounding(model.config, scales))


def _arguments(model: Any, cache: DynamicCache) -> dict[str, Any]:
    is_renamed = "cache" in inspect.signature(model.forward).parameters
    return {"cache" if is_renamed else "past_key_values": cache, "use_cache": True}
