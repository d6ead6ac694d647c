"""Carries out a plan, shard by shard."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import itertools
import json
import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ferrule.checkpoint.conversion import provenance
from ferrule.checkpoint.conversion.plan import Plan
from ferrule.checkpoint.conversion.steps import Step, amax_tasks, writing_tasks
from ferrule.checkpoint.files.card import CARD
from ferrule.checkpoint.files.history import KEY
from ferrule.checkpoint.files.io import copy, reporting
from ferrule.checkpoint.files.json_io import Json, encode_object
from ferrule.checkpoint.files.safetensors import Shard, lay_out
from ferrule.checkpoint.files.shards import INDEX, shard_name
from ferrule.checkpoint.files.staging import Staging
from ferrule.checkpoint.parallel.coordinator import Coordinator
from ferrule.checkpoint.parallel.workers import Progress, Task, Workers
from ferrule.core.errors import CheckpointError, Code
from ferrule.core.version import VERSION
from ferrule.quant.ops.measure import ErrorStats

# Metadata that describes how the source's tensors were stored.
_STALE_METADATA = ("_quantization_metadata", "quantization_config")


@dataclass(frozen=True)
class _Output:
    name: str
    steps: list[Step]
    metadata: dict[str, str]

    @property
    def elements(self) -> int:
        return sum(step.source.count for step in self.steps)

    @property
    def size(self) -> int:
        return sum(step.target.size for step in self.steps)

    def laid_out(self, path: Path) -> tuple[bytes, Shard]:
        tensors = [tensor for step in self.steps for tensor in step.target.tensors]
        return lay_out(path, tensors, self.metadata)


class Writer:
    def __init__(
        self, plan: Plan, staging: Staging, coordinator: Coordinator, progress: Progress | None
    ) -> None:
        self._plan, self._staging, self._coordinator = plan, staging, coordinator
        # Ranks may know the source by different names, and their headers must be the same.
        self._history = coordinator.gather(provenance.history(plan))[0]
        self._outputs = _outputs(plan, json.dumps(self._history))
        self._workers = Workers(
            coordinator, sum(output.elements for output in self._outputs), progress
        )
        self._amax_tasks: dict[str, list[Task[float]]] = defaultdict(list)
        for step in plan.steps:
            for task in amax_tasks(step):
                self._amax_tasks[task.name].append(task)
        self._amaxes: dict[str, float] = {}
        self.stats_by_name: dict[str, ErrorStats] = defaultdict(ErrorStats)
        self.resumed = 0
        self.warnings: list[str] = []

    @property
    def job(self) -> str:
        """The same for runs that may go on from each other's work."""
        source = self._plan.model.source
        stamps = [source.stamps[shard.path] for shard in source.shards]
        return _digest(self._facts, self._plan.documents, stamps, self._history)

    @functools.cached_property
    def _facts(self) -> Json:
        return {
            **self._plan.settings,
            "version of Ferrule": VERSION,
            "name of the destination": self._staging.destination.name,
            "source's tensors": self._plan.model.source.digest(),
        }

    def run(self) -> None:
        coordinator, names = self._coordinator, file_names(self._plan)
        coordinator.agree(self._facts)
        leads = coordinator.rank == 0
        with self._staging.held(self.job, names) if leads else contextlib.nullcontext():
            self._write_all()
        self._finish()

    def write(self) -> None:
        """`run`, for a caller that holds the staging folder."""
        self._write_all()
        self._finish()

    def _write_all(self) -> None:
        plan, coordinator, staging = self._plan, self._coordinator, self._staging
        leads = coordinator.rank == 0
        token, records = coordinator.gather(self._prepare() if leads else None)[0]
        if not (staging.root / token).exists():
            raise CheckpointError(
                f"{staging.label} must be one folder for all ranks, on a shared file system",
                code=Code.FAILED_PRECONDITION,
            )
        for outputs in _rounds(self._unfinished(records), len(coordinator.machines)):
            self._write(outputs, token)
        if leads:
            self._write_other_files()
        plan.model.source.require_unchanged(plan.companions)
        coordinator.gather("every file is finished")
        self.warnings = staging.publish(file_names(plan)) if leads else []

    def _finish(self) -> None:
        self.warnings = self._coordinator.gather(self.warnings)[0]
        self._workers.advance(sum(output.elements for output in self._outputs))

    def _prepare(self) -> tuple[str, list[object]]:
        """A name for this run, and what is known of each shard that an earlier one finished."""
        records = [self._staging.finished(output.name) for output in self._outputs]
        pairs = zip(self._outputs, records, strict=True)
        self._staging.require_space(sum(output.size for output, record in pairs if record is None))
        token = os.urandom(8).hex()
        with reporting("write", self._staging.root):
            (self._staging.root / token).touch()
        return token, records

    def _unfinished(self, records: list[dict[str, list[Any]] | None]) -> Iterator[_Output]:
        for output, record in zip(self._outputs, records, strict=True):
            if record is None:
                yield output
                continue
            self.stats_by_name.update({name: ErrorStats(*sums) for name, sums in record.items()})
            self.resumed += 1
            self._workers.advance(output.elements)

    def _write(self, outputs: tuple[_Output | None, ...], token: str) -> None:
        """Each machine writes one shard: network file systems can lose writes to a shared file."""
        coordinator = self._coordinator
        self._find_amaxes([step for output in outputs if output for step in output.steps])
        output = outputs[coordinator.machines.index(coordinator.neighbours)]
        leads = coordinator.rank == coordinator.neighbours[0]
        tasks: list[Task[ErrorStats]] = []
        if output:
            header, draft = output.laid_out(self._staging.root / f"{output.name}.{token}")
            if leads:
                with reporting("write", draft.path), draft.path.open("xb") as file:
                    file.write(header)
                    file.truncate(draft.size)
            for step in output.steps:
                placed = replace(step, target=step.target.placed(draft.tensors))
                tasks += writing_tasks(placed, self._amaxes)
        coordinator.gather("the files exist")
        for name, sums in self._workers.share(tasks, coordinator.neighbours):
            self.stats_by_name[name] = self.stats_by_name[name].plus(ErrorStats(*sums))
        if output and leads:
            record = {
                step.source.name: self.stats_by_name[step.source.name] for step in output.steps
            }
            self._staging.finish(draft.path, output.name, record)

    def _find_amaxes(self, steps: list[Step]) -> None:
        """Finds the amaxes just before they are needed, so the second reading hits the cache."""
        names = dict.fromkeys(task.name for step in steps for task in amax_tasks(step))
        tasks = [task for name in names for task in self._amax_tasks.pop(name, [])]
        for name, found in self._workers.share(tasks, range(self._coordinator.size), counts=False):
            self._amaxes[name] = max(found, self._amaxes.get(name, 0.0))

    def _write_other_files(self) -> None:
        plan, folder = self._plan, self._staging.folder
        for name in plan.companions.wanted:
            with reporting("write", folder / name):
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
            copy(plan.model.source.folder / name, folder / name)
        if CARD in plan.companions.wanted:
            with reporting("write", folder / CARD):
                original = (folder / CARD).read_bytes()
                (folder / CARD).write_bytes(provenance.model_card(original, self._history))
        for file_name, document in {**_index(self._outputs), **plan.documents}.items():
            with reporting("write", folder / file_name):
                (folder / file_name).write_bytes(encode_object(document))


def file_names(plan: Plan) -> list[Path]:
    """Every file of the result."""
    count = len({step.home for step in plan.steps})
    shards = [shard_name(number, count) for number in range(1, count + 1)]
    index = [INDEX] if count > 1 else []
    return [*map(Path, [*shards, *index, *plan.documents]), *plan.companions.wanted]


def _index(outputs: list[_Output]) -> dict[str, Json]:
    """The index by its file name, if there are several shards."""
    if len(outputs) < 2:
        return {}
    files = {t.name: o.name for o in outputs for s in o.steps for t in s.target.tensors}
    size = sum(output.size for output in outputs)
    return {INDEX: {"metadata": {"total_size": size}, "weight_map": dict(sorted(files.items()))}}


def _outputs(plan: Plan, history: str) -> list[_Output]:
    """A shard for each of the source's, with all tensors of a weight where its values were."""
    steps: dict[Path, list[Step]] = defaultdict(list)
    for step in sorted(plan.steps, key=lambda step: step.source.data.offset):
        steps[step.home].append(step)
    shards = [shard for shard in plan.model.source.shards if shard.path in steps]
    outputs = []
    for number, shard in enumerate(shards, 1):
        metadata = {key: text for key, text in shard.metadata.items() if key not in _STALE_METADATA}
        metadata[KEY] = history
        name = shard_name(number, len(shards))
        outputs.append(_Output(name, steps[shard.path], {"format": "pt", **metadata}))
    return outputs


def _rounds(outputs: Iterator[_Output], machines: int) -> Iterator[tuple[_Output | None, ...]]:
    """Shards for the machines to write at one time, which are therefore of like size."""
    ordered = sorted(outputs, key=lambda output: -output.elements if machines > 1 else 0)
    return itertools.zip_longest(*[iter(ordered)] * machines)


def _digest(*facts: object) -> str:
    return hashlib.sha256(ascii(facts).encode()).hexdigest()
