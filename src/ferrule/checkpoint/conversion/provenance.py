"""What a result records of the jobs that made it: in each shard's header, and in its model card."""

from __future__ import annotations

import re
from collections import Counter

from ferrule.checkpoint.conversion.plan import Plan
from ferrule.checkpoint.files import card
from ferrule.checkpoint.files.history import jobs_of
from ferrule.checkpoint.files.json_io import Json
from ferrule.checkpoint.files.source import Source
from ferrule.core.version import VERSION

# Where huggingface_hub keeps a revision, whether the user gave its id or its path.
_SNAPSHOT = re.compile(r".*/models--([\w.-]+?)--([\w.-]+)/snapshots/([0-9a-f]{40})", re.ASCII)
_VERBS = {"quantize": "quantized", "convert": "converted", "dequantize": "dequantized"}


def history(plan: Plan) -> list[Json]:
    """The source's own history, and this job. It holds no path of the machine and no date."""
    source = plan.model.source
    snapshot = _SNAPSHOT.fullmatch(str(source.path))
    job = {
        "version": VERSION,
        **{key.replace(" ", "_"): value for key, value in plan.settings.items() if value},
        "source": f"{snapshot[1]}/{snapshot[2]}" if snapshot else source.path.name,
        "revision": snapshot[3] if snapshot else None,
        "formats": Counter(step.target.storage for step in plan.steps if step.target.format),
    }
    return [*_earlier(source), job]


def _earlier(source: Source) -> list[Json]:
    """A history that no card can be written from is another tool's."""
    jobs = jobs_of(source)
    try:
        _section(jobs)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return []
    return jobs


def model_card(original: bytes, jobs: list[Json]) -> bytes:
    job = jobs[-1]
    if job["revision"]:
        original = card.with_base_model(
            original, job["source"], "quantized" if job["formats"] else None
        )
    elif not job["formats"]:
        original = card.as_unquantized(original)
    return card.with_section(original, _section(jobs))


def _section(jobs: list[Json]) -> str:
    return "\n".join(map(_sentence, jobs)).encode(errors="replace").decode()


def _sentence(job: Json) -> str:
    revision = f" (revision `{job['revision'][:7]}`)" if job["revision"] else ""
    text = f"- Ferrule {job['version']} {_VERBS[job['command']]} `{job['source']}`{revision}"
    recipe = job.get("options_of_the_recipe") or job.get("recipe")
    if recipe:
        rule = f" and the rule `{job['rule']}`" if job.get("rule") else ""
        text += f" with the recipe `{recipe}`{rule}"
    for pattern, name in job.get("recipes_for_patterns", ()):
        text += f", `{name}` for `{pattern}`"
    if not job["formats"]:
        return f"{text}."
    counts = ", ".join(f"{count} in {name}" for name, count in job["formats"].items())
    text = f"{text}, to the `{job['dialect']}` dialect. Quantized weights: {counts}."
    return f"{text} {_calibration(job)}" if job.get("calibrated") else text


def _calibration(job: Json) -> str:
    tokens = f"{job['calibration_tokens']:,} tokens"
    if digest := job.get("calibration_text"):
        text = f"It was calibrated on up to {tokens} of a text with the digest `{digest}`"
    else:
        text = f"It was calibrated on {tokens} that the model wrote itself"
    if job.get("bits"):
        text += f", within a budget of {job['bits']:g} bits for each weight"
    return text + (", and has scales for an FP8 KV cache." if job.get("kv_cache") else ".")
