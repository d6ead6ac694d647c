"""The record of the jobs that made a checkpoint, which each shard's header holds."""

from __future__ import annotations

import json

from ferrule.checkpoint.files.json_io import Json
from ferrule.checkpoint.files.source import Source

#: In a header's metadata, a JSON list with an object for each job, the oldest first.
KEY = "ferrule"


def jobs_of(source: Source) -> list[Json]:
    """Another tool may have put anything under the key, and that is no reason to fail."""
    try:
        jobs = json.loads(source.shards[0].metadata.get(KEY, "[]"))
    except (ValueError, LookupError, RecursionError):
        return []
    return jobs if isinstance(jobs, list) and all(isinstance(job, dict) for job in jobs) else []


def calibrations(source: Source) -> int:
    return sum(bool(job.get("calibrated")) for job in jobs_of(source))
