"""What each weight will cost at the output once it is calibrated, estimated beforehand."""

from __future__ import annotations

import contextlib
import functools
import statistics
from typing import Any, Final

import torch
from torch import Tensor, nn

from ferrule.checkpoint.parallel.workers import Progress
from ferrule.models import attribution
from ferrule.models.calibration import paired
from ferrule.models.calibration.rounding import Rounding, hessian_of
from ferrule.models.packing import stored_names
from ferrule.quant.formats import Format

#: The backward pass is the costly part, and ranks the weights well enough with this many.
_TOKENS: Final = 8192


def costs(
    packed: Any, original: Any, windows: Tensor, format: Format, progress: Progress
) -> dict[str, float]:
    """The costs in `packed`, a data-free model, each times the share that GPTQ leaves of it."""
    shares = _shares_left(packed, original, windows, format)
    usual = statistics.fmean(shares.values() or [1])
    some = windows[:: max(windows.numel() // _TOKENS, 1)]
    found = attribution.costs(packed, original, some, progress)
    return {name: cost * shares.get(name, usual) for name, cost in found.items()}


def _shares_left(packed: Any, original: Any, windows: Tensor, format: Format) -> dict[str, float]:
    """For linear layers. The more alike their inputs are, the more rounding errors cancel."""
    shares: dict[str, float] = {}
    last: list[Any] = [None, 1.0]

    def measure(name: str, _: nn.Module, args: tuple[Tensor, ...]) -> None:
        if args[0] is not last[0]:  # Fused layers share theirs.
            rows = args[0].reshape(-1, args[0].shape[-1]).float()
            hessian = hessian_of(rows, rows)
            is_usable = bool(hessian.isfinite().all() and hessian.any())
            last[:] = args[0], Rounding(hessian, format).share_left if is_usable else 1.0
        shares[name] = last[1]

    with contextlib.ExitStack() as hooks, torch.no_grad():
        for path, module in packed.named_modules():
            if isinstance(module, nn.Linear) and (names := stored_names(module).get("weight")):
                hook = functools.partial(measure, names[0][0])
                hooks.enter_context(original.get_submodule(path).register_forward_pre_hook(hook))
        paired.run_layers(original, windows.to(original.device), use_cache=False)
    return shares
