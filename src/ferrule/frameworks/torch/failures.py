"""torch.distributed reports the loss of a peer in words; these are Ferrule's errors for them."""

from __future__ import annotations

import re

from ferrule.core.errors import Code, Error


def peer_failure(label: str, error: BaseException) -> Error | None:
    """The error for a collective that NCCL or gloo gave up, or None for any other exception."""
    text = str(error).partition("\nException raised from ")[0].strip()
    if isinstance(error, Error):
        return None
    if "NCCL" in text or "Watchdog" in text:
        from ferrule.cuda.errors import from_torch

        if (found := from_torch(error)) is not None:
            found.args = (f"{label}: {found}",)
            return found
    cause = re.sub(r"^\[[^\]]*\] *", "", text)
    advice = "the process group cannot be used again"
    if re.search(r"timed? ?out", text, re.IGNORECASE):
        message = f"{label}: a rank did not answer in time, and {advice}: {cause}"
        return Error(message, code=Code.DEADLINE_EXCEEDED)
    if re.search(r"gloo|connection (closed|reset)", text, re.IGNORECASE):
        return Error(f"{label}: a rank was lost, and {advice}: {cause}", code=Code.UNAVAILABLE)
    return None
