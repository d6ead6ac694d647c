"""What a job asks of calibration, and the store through which it gets the results."""

from __future__ import annotations

import hashlib
import io
import json
import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from ferrule.checkpoint.conversion.defaults import NAMED_FORMATS
from ferrule.checkpoint.conversion.steps import Step
from ferrule.checkpoint.files.io import Array, reporting, sync
from ferrule.checkpoint.files.safetensors import Shard, lay_out, read_shard
from ferrule.checkpoint.files.stamps import Stamp
from ferrule.checkpoint.model import in_memory
from ferrule.checkpoint.model.tiles import read_number
from ferrule.checkpoint.model.weight import Weight
from ferrule.checkpoint.parallel.workers import Progress
from ferrule.core.errors import CheckpointError, Code
from ferrule.quant import arrays
from ferrule.quant.formats import FLOAT32
from ferrule.quant.quantized import Quantized
from ferrule.quant.recipes import NVFP4

TOKENS = 16384


class Calibration(NamedTuple):
    #: None lets the model write its own text.
    text: Path | None = None
    tokens: int = TOKENS
    #: Whether the maxima of the keys and values are wanted.
    kv_cache: bool = False
    #: Whether loaders will quantize the inputs of quantized layers too.
    dynamic_activations: bool = False
    trust_remote_code: bool = False


class Calibrator(Protocol):
    """Runs the model. Making one from a `Model` and a `Calibration` makes every cheap check."""

    #: What those checks found.
    warnings: list[str]

    @property
    def text_digest(self) -> str | None:
        """None for text that the model writes."""

    def costs(self, steps: Sequence[Step], store: Store, progress: Progress) -> dict[str, float]:
        """By weight, the KL divergence that quantizing it as planned causes at the output."""

    def run(self, steps: Sequence[Step], store: Store, progress: Progress) -> dict[str, str]:
        """Fills the store, and gives the reason for each weight that is left to the usual rule."""


def stage(progress: Progress | None, title: str) -> Progress:
    """`progress` for a new count from 0. One that has a `begin` method is told the title."""
    if begin := getattr(progress, "begin", None):
        begin(title)
    return progress or (lambda done, total: None)


class Store:
    """A folder that outlasts an interruption. Each entry is a file, which is whole or absent."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def put_weight(self, name: str, q: Quantized) -> None:
        """`q` is rowwise with compact scales. In NVFP4 it has its amax."""
        weight = in_memory.weight("codes", q)
        assert weight.scale is not None
        tensors = [weight.data, weight.scale]
        if q.amax is not None:
            tensors.append(in_memory.tensor("amax", arrays.on_host(q.amax), FLOAT32))
        elif weight.global_scale:
            raise CheckpointError(f"the calibrated {name} has no amax", code=Code.INTERNAL)
        header, shard = lay_out(Path(), tensors, {"format": weight.storage})
        contents = {tensor.name: tensor.content for tensor in tensors}
        self._write("weight", name, [header, *(contents[key] for key in shard.tensors)])

    def has_weight(self, name: str) -> bool:
        return self._path("weight", name).exists()

    def stored(self, name: str, target: Weight) -> Weight | None:
        """The weight in its file, to be read tile by tile. Its global scale goes as `target`'s."""
        shard = self._shard(name)
        if shard is None:
            return None
        data, format = shard.tensors["codes"], NAMED_FORMATS[shard.metadata["format"]]
        shape = (*data.shape[:-1], data.shape[-1] * 8 // format.element.bits)
        if (format, shape) != (target.format, target.shape):
            raise CheckpointError(
                f"the calibrated {name} is {format.name} of shape {list(shape)}, and was planned "
                f"as {target.storage} of shape {list(target.shape)}",
                code=Code.INTERNAL,
            )
        overall = None
        if format.has_tensor_scale:
            divisor, factor = NVFP4().tensor_scale(read_number(shard.tensors["amax"]))
            overall = in_memory.tensor("overall", divisor if target.divides else factor, FLOAT32)
        scale = shard.tensors["codes_scale"]
        return Weight(name, shape, data, format, scale, overall, divides=target.divides)

    def put_array(self, key: str, values: Array) -> None:
        content = io.BytesIO()
        np.save(content, values, allow_pickle=False)
        self._write("array", key, [content.getbuffer()])

    def array(self, key: str) -> Array | None:
        path = self._path("array", key)
        with reporting("read", path):
            return np.load(path) if path.exists() else None

    def put_input_amax(self, name: str, amax: float) -> None:
        self.put_note(f"input of {name}", float(amax))

    def input_amax(self, name: str) -> float | None:
        """None unless it is one that a scale can be derived from."""
        return _usable(self.note(f"input of {name}"))

    def put_cache_amax(self, layer_index: int, k_amax: float, v_amax: float) -> None:
        self.put_note(f"cache of {layer_index:d}", [float(k_amax), float(v_amax)])

    def cache_amax(self, layer_index: int) -> tuple[float | None, float | None]:
        keys, values = self.note(f"cache of {layer_index:d}") or (None, None)
        return _usable(keys), _usable(values)

    def put_note(self, key: str, value: Any) -> None:
        """Anything that JSON holds."""
        self._write("note", key, [json.dumps(value).encode()])

    def note(self, key: str) -> Any:
        path = self._path("note", key)
        with reporting("read", path):
            return json.loads(path.read_bytes()) if path.exists() else None

    def _shard(self, name: str) -> Shard | None:
        path = self._path("weight", name)
        with reporting("read", path):
            return read_shard(path, Stamp.of(path)) if path.exists() else None

    def _path(self, kind: str, key: str) -> Path:
        # A tensor's name may be long, and may hold slashes.
        return self._folder / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.{kind}"

    def _write(self, kind: str, key: str, parts: Iterable[Any]) -> None:
        path = self._path(kind, key)
        draft = path.with_name(f"{path.name}.draft")
        with reporting("write", path):
            self._folder.mkdir(exist_ok=True)
            with draft.open("wb") as file:
                file.writelines(parts)
            sync(draft)
            draft.replace(path)


def _usable(amax: float | None) -> float | None:
    return amax if amax is not None and 0 < amax < math.inf else None
