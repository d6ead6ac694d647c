"""What a calibrating job of the converter calls."""

from __future__ import annotations

import contextlib
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, Final

import torch
from transformers.utils import logging

from ferrule.checkpoint.conversion.calibration import Calibration, Store, stage
from ferrule.checkpoint.conversion.steps import Step
from ferrule.checkpoint.dialects import DEFAULT_DIALECT
from ferrule.checkpoint.dialects.model import Model
from ferrule.checkpoint.findings import one_line
from ferrule.checkpoint.model.families import Role
from ferrule.checkpoint.parallel.workers import Progress
from ferrule.core.errors import CheckpointError, Code, Error
from ferrule.models import attribution, classes, text
from ferrule.models.api import LIBRARY_ERRORS, from_pretrained
from ferrule.models.calibration import paired
from ferrule.models.calibration.fitting import LEAST_TOKENS, Fitter
from ferrule.models.files import Files
from ferrule.models.loading import Loader
from ferrule.models.tokenizer import load_tokenizer

#: Costs need a backward pass. More tokens, or weighing them by GPTQ's gain, choose no better.
_COST_TOKENS: Final = 4096
#: Many processors are slow in narrower types, so a model up to this size runs whole in float32.
_FLOAT32_PARAMETERS: Final = 2 * 10**9
_LAYERS: Final = (Role.LINEAR, Role.STACKED, Role.TOWER)


class Calibrator:
    def __init__(self, model: Model, calibration: Calibration) -> None:
        self._model, self._calibration = model, calibration
        self._device = "cuda" if torch.cuda.is_available() else "cpu"
        source, trusts = model.source, calibration.trust_remote_code
        _, config = classes.causal(source, trusts)
        self._length = text.window(config)
        self._tokenizer, self._windows, self.text_digest = None, None, None
        self.warnings: list[str] = []
        _require_enough(calibration.tokens, f"--tokens is {calibration.tokens}")
        if calibration.text is None:
            with contextlib.suppress(CheckpointError):  # A model can write tokens without one.
                self._tokenizer = load_tokenizer(str(source.folder), trusts)
            return
        tokenizer = load_tokenizer(str(source.folder), trusts)
        self._windows = text.read(calibration.text, tokenizer, calibration.tokens, self._length)
        text.require_known(self._windows, config, calibration.text)
        self.text_digest = text.digest(calibration.text)
        found = self._windows.numel()
        gives = f"{calibration.text} gives only {found:,} tokens"
        _require_enough(found, gives)
        if found < calibration.tokens:
            self.warnings.append(
                f"{gives} of {calibration.tokens:,}, and the weights may fit them too closely; "
                "give a longer text, or none"
            )

    def costs(self, steps: Sequence[Step], store: Store, progress: Progress) -> dict[str, float]:
        """They are those of the data-free rule, which needs no run of its own."""
        windows = self._tokens(store, progress, "Measuring costs")
        windows = windows[:: max(windows.numel() // _COST_TOKENS, 1)]
        recipes = Counter(step.recipe for step in steps if step.recipe)
        recipe = min(recipes, key=lambda one: (one.element.bits, -recipes[one]))
        with _running():
            # gpt-oss's own dialect would quantize only the experts, and give no other costs.
            packed = self._whole(
                recipe=recipe,
                dialect=DEFAULT_DIALECT,
                servers_only=True,
                quantize_activations=False,
            )
            return attribution.costs(packed, self._whole(), windows, progress)

    def run(self, steps: Sequence[Step], store: Store, progress: Progress) -> dict[str, str]:
        windows = self._tokens(store, progress, "Calibrating").to(self._device)
        fitter = Fitter(steps, store, progress, self._calibration.dynamic_activations)
        options = {"dtype": torch.float32, "trust_remote_code": self._calibration.trust_remote_code}
        with _running(), torch.inference_mode(False), torch.no_grad():
            model, _ = Loader(self._model.source, None, options).assemble(self._files(steps))
            on_cache = store.put_cache_amax if self._calibration.kv_cache else None
            paired.run(model, windows, fitter, on_cache)
            return fitter.finish()

    def _files(self, steps: Sequence[Step]) -> Files:
        """The weights as the steps cut them. No layer's matrix is read before its turn."""
        model = self._model.having(step.source for step in steps)
        role = model.architecture.role
        deferred = {
            step.source.name
            for step in steps
            if step.source.has_values
            and (step.recipe or step.source.within or role(step.source.name) in _LAYERS)
        }
        return Files(model, quantizes_inputs=False, deferred=deferred)

    def _tokens(self, store: Store, progress: Progress, next_stage: str) -> torch.Tensor:
        if self._windows is not None:
            return self._windows
        if store.array("tokens") is None:
            arguments = (self._calibration.tokens, self._length, text.CALIBRATION_SEED)
            with _running():
                writing = stage(progress, "Writing text")
                windows = text.write(self._whole(), self._tokenizer, *arguments, writing)
            store.put_array("tokens", windows.numpy())
            stage(progress, next_stage)
        return torch.from_numpy(store.array("tokens"))

    def _whole(self, **options: Any) -> Any:
        is_small = sum(w.count for w in self._model.weights.values()) <= _FLOAT32_PARAMETERS
        return from_pretrained(
            self._model.source.path,
            dtype=torch.float32 if is_small else "auto",
            device_map=self._device,
            trust_remote_code=self._calibration.trust_remote_code,
            **options,
        )


def _require_enough(tokens: int, fact: str) -> None:
    if tokens < LEAST_TOKENS:
        raise CheckpointError(f"{fact}, and no weight is calibrated on fewer than {LEAST_TOKENS}")


@contextlib.contextmanager
def _running() -> Iterator[None]:
    """Keeps the model quiet, as the job has its own progress and warnings, and words its errors."""
    had_bars = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            yield
    except Error:
        raise
    except LIBRARY_ERRORS as error:
        raise _failure(error) from error
    finally:
        if had_bars:
            logging.enable_progress_bar()


def _failure(error: Exception) -> CheckpointError:
    """Both codes let the next run go on from the finished weights."""
    message = one_line(error)
    # On the CPU, PyTorch raises a plain RuntimeError.
    if isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in message:
        return CheckpointError(
            f"calibration ran out of memory; fewer --tokens need less, and with --text and no "
            f"--bits the model is never whole in memory ({message})",
            code=Code.RESOURCE_EXHAUSTED,
        )
    return CheckpointError(f"the model failed during calibration: {message}", code=Code.ABORTED)
