"""The loaders that a result is written for, and what follows when one of them cannot load it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from ferrule.checkpoint import loaders
from ferrule.checkpoint.dialects.base import Dialect
from ferrule.checkpoint.dialects.model import Model
from ferrule.checkpoint.loaders import LOADERS, TRANSFORMERS, VLLM
from ferrule.checkpoint.loaders.base import Description, Limitation, Loader
from ferrule.core.errors import CheckpointError, Code


class Audience(NamedTuple):
    #: These choose the formats, and none of them may misread the result.
    primary: tuple[Loader, ...]
    #: These are served where that costs the primary ones nothing.
    secondary: tuple[Loader, ...] = ()
    #: Whether the user named the primary ones, so that each must load the result.
    is_named: bool = False

    @classmethod
    def asked(cls, names: Iterable[str], servers_only: bool) -> Audience:
        named = loaders.named(names)
        if servers_only and TRANSFORMERS in named:
            raise CheckpointError("--servers-only contradicts --for transformers")
        if named:
            return cls(named, is_named=True)
        return cls((VLLM,)) if servers_only else cls((TRANSFORMERS,), (VLLM,))

    @property
    def everyone(self) -> tuple[Loader, ...]:
        return self.primary + self.secondary

    @property
    def label(self) -> str:
        names = " and ".join(loader.name for loader in self.everyone)
        return names if self.is_named else f"{names} if possible"

    def of(self, model: Model, dialect: Dialect) -> Audience:
        """No loader builds a model that no config names, and none reads every dialect."""
        if model.architecture.family is None:
            if self.is_named:
                raise CheckpointError(
                    f"{self.primary[0].title} needs a config.json with a model_type, "
                    f"and {model.source.label} has none",
                    code=Code.FAILED_PRECONDITION,
                )
            return Audience(())
        if self.secondary and dialect.name not in self.primary[0].dialects:
            return Audience(self.secondary, self.primary)
        return self

    def advice(self, loader: Loader) -> str:
        """How to get what `loader` keeps the result from being."""
        if self.is_named:
            return f"without --for {loader.name}, that does not count"
        other = TRANSFORMERS if loader is VLLM else VLLM
        return f"--for {other.name} disregards {loader.title}"

    def judge(
        self, result: Description, reasons: Mapping[str, str], warnings: list[str]
    ) -> tuple[str, ...]:
        """The names of all loaders that load `result`. `reasons` explain its weights' formats."""
        loads_in = []
        for loader in LOADERS.values() if self.primary else ():
            if loader not in self.everyone:
                if not any(loader.limitations(result)):
                    loads_in.append(loader.name)
            elif found := [*loader.limitations(result)]:
                warnings.append(self._left_out(loader, found, reasons))
            else:
                loads_in.append(loader.name)
                warnings += loader.cautions(result)
        return tuple(loads_in)

    def _left_out(self, loader: Loader, found: list[Limitation], reasons: Mapping[str, str]) -> str:
        """The warning, unless `loader` matters too much for one."""
        worst = max(found, key=lambda limitation: limitation.is_silent)
        if reason := reasons.get(worst.tensor):
            worst = worst._replace(tensor=f"{worst.tensor} ({reason})")
        if not worst.remedy and self.is_named:
            remedy = f"`ferrule quantize --for {loader.name}` with one recipe picks what it loads"
            worst = worst._replace(remedy=remedy)
        verb = "misread" if worst.is_silent else "not load"
        message = f"{loader.title} would {verb} the result. {worst}"
        if self.is_named:
            raise CheckpointError(message, code=Code.FAILED_PRECONDITION)
        # In a dialect that transformers does not read, the advice would lead nowhere.
        if worst.is_silent and loader in self.primary and TRANSFORMERS not in self.secondary:
            raise CheckpointError(f"{message}; {self.advice(loader)}")
        return f"{message}. --for {loader.name} writes what it loads, or refuses"
