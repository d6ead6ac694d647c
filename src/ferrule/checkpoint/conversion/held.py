"""Writes a checkpoint from weights that are in memory, and quantized already."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ferrule.checkpoint import dialects
from ferrule.checkpoint.conversion import jobs
from ferrule.checkpoint.conversion.audience import Audience
from ferrule.checkpoint.conversion.plan import Plan, draft_quantize, plan_convert
from ferrule.checkpoint.dialects.base import Dialect
from ferrule.checkpoint.dialects.model import Model
from ferrule.checkpoint.files.json_io import Json
from ferrule.checkpoint.files.safetensors import Shard, TensorInfo
from ferrule.checkpoint.files.source import Location, Source
from ferrule.checkpoint.files.stamps import Stamp
from ferrule.checkpoint.model import in_memory
from ferrule.checkpoint.model.families import Architecture
from ferrule.checkpoint.model.weight import Weight
from ferrule.checkpoint.parallel.coordinator import TIMEOUT
from ferrule.checkpoint.parallel.workers import Progress
from ferrule.checkpoint.reports import Report
from ferrule.core.errors import CheckpointError
from ferrule.kernels.adapter import Tensor
from ferrule.quant.formats import FLOAT32
from ferrule.quant.quantized import Quantized
from ferrule.quant.recipes import Recipe

_SHARD_BYTES = 5 * 10**9


class Held(NamedTuple):
    """An array, or a rowwise `Quantized` with compact scales, of any framework."""

    value: Quantized | Tensor
    #: Whether the unquantized form has the last two axes swapped.
    transposed: bool = False
    #: The calibrated scale of the inputs. It divides where the value's global scale does.
    input_scale: Tensor = None


def write(
    weights: Mapping[str, Held],
    folder: Path,
    config: Json,
    quantization: Json,
    metadata: Mapping[str, str],
    destination: Location,
    *,
    dialect: str | None = None,
    dynamic_activations: bool = False,
    loaders: Iterable[str] = (),
    servers_only: bool = False,
    dry_run: bool = False,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> Report:
    """`convert`, for weights that have no files. The options are that job's.

    `folder` is a scratch folder with the files to copy. `quantization` is the config that the
    weights came with, if any, for what it says of activations and the KV cache. Unless a dialect
    or a loader is named, nothing in it is changed for any loader's sake.
    """
    named = None if dialect is None else dialects.named(dialect)
    audience = Audience.asked(loaders, servers_only)
    model = _HeldModel(weights, folder, config, quantization, metadata)

    def plan(model: Model) -> Plan:
        written = named or _own_dialect(model)
        if named or loaders or servers_only:
            return plan_convert(model, written, dynamic_activations, audience)
        plan = plan_convert(model, written, dynamic_activations, Audience(()))
        try:
            judged = plan_convert(model, written, dynamic_activations, audience)
        except CheckpointError as refusal:  # The weights are the user's, so they are still saved.
            plan.warnings.append(str(refusal))
            return plan
        return judged if judged.documents == plan.documents or not quantization else plan

    return jobs.run(plan, model, destination, dry_run, overwrite, progress, False, TIMEOUT)


def choose_recipes(
    shapes: Mapping[str, tuple[int, ...]],
    config: Json,
    recipe: Recipe | str,
    ignore: Sequence[str],
    loaders: Iterable[str],
) -> tuple[dict[str, Recipe | str], list[str]]:
    """What `quantize` would give weights of these shapes: a recipe, or else the reason for none.

    The warnings that it would give come second.
    """
    format = jobs.choose(recipe, None, dialects.DEFAULT_DIALECT)
    dtype = Architecture(config, {}).dtype or FLOAT32
    tensors = {name: TensorInfo(name, dtype, shape) for name, shape in shapes.items()}
    model = Model(_source(Path(), [Shard(Path(), 0, tensors, {})], config, {}, {}))
    given = recipe if isinstance(recipe, Recipe) else None
    audience = Audience.asked(loaders, False)
    draft = draft_quantize(model, format, None, given, {}, None, ignore, False, audience)
    return {step.source.name: step.recipe or step.reason for step in draft.steps}, draft.warnings


def _own_dialect(model: Model) -> Dialect:
    """The dialect that the weights came in, if it writes them as they are."""
    own, formats = model.dialect, {w.format for w in model.weights.values() if w.format}
    fits = own and own.writes and all(own.nearest(format) == format for format in formats)
    if own and fits and (own.mixes_formats or len(formats) == 1):
        return own
    # Only gpt-oss's own dialect holds its experts.
    has_stacks = any(weight.format and weight.transposed for weight in model.weights.values())
    is_gpt_oss = has_stacks and model.architecture.family == "gpt_oss"
    return dialects.named("mxfp4" if is_gpt_oss else dialects.DEFAULT_DIALECT)


class _HeldModel(Model):
    is_stored = False

    def __init__(
        self,
        weights: Mapping[str, Held],
        folder: Path,
        config: Json,
        quantization: Json,
        metadata: Mapping[str, str],
    ) -> None:
        shards = _sharded([in_memory.weight(name, *held) for name, held in weights.items()], folder)
        self._held = [weight for shard in shards.values() for weight in shard]
        listed = []
        for path, members in shards.items():
            path.touch()  # A job watches its source's files.
            tensors = {tensor.name: tensor for weight in members for tensor in weight.tensors}
            listed.append(Shard(path, sum(weight.size for weight in members), tensors, metadata))
        stamps = {path: Stamp.of(path) for path in shards}
        super().__init__(_source(folder, listed, config, quantization, stamps))

    def _quantized(self) -> Iterator[Weight]:
        for weight in self._held:
            if weight.format:
                for tensor in weight.tensors:
                    del self._rest[tensor.name]
                yield weight


def _source(
    folder: Path, shards: list[Shard], config: Json, quantization: Json, stamps: dict[Path, Stamp]
) -> Source:
    return Source(
        label="the model",
        path=folder,
        folder=folder,
        shards=shards,
        tensors={name: tensor for shard in shards for name, tensor in shard.tensors.items()},
        config=config,
        params={},
        quantization=quantization,
        index=None,
        notes=[],
        stamps=stamps,
        not_downloaded=[],
    )


def _sharded(weights: Sequence[Weight], folder: Path) -> dict[Path, list[Weight]]:
    shards: dict[Path, list[Weight]] = {}
    before = 0
    for weight in weights:
        path = folder / f"{before // _SHARD_BYTES}.safetensors"
        places = {t.name: replace(t, path=path, offset=before) for t in weight.tensors}
        shards.setdefault(path, []).append(weight.placed(places))
        before += weight.size
    return shards
