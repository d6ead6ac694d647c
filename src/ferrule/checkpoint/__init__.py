"""Quantized safetensors checkpoints, streamed: written, converted, checked and read."""

from ferrule.checkpoint import checking as _checking
from ferrule.checkpoint.checking.job import check
from ferrule.checkpoint.conversion.jobs import convert, dequantize, quantize
from ferrule.checkpoint.findings import CheckedTensor, Finding
from ferrule.checkpoint.reader import Checkpoint, open
from ferrule.checkpoint.reports import CheckReport, Report, TensorReport
from ferrule.core import saving as _saving

__all__ = [
    "CheckReport",
    "CheckedTensor",
    "Checkpoint",
    "Finding",
    "Report",
    "TensorReport",
    "check",
    "convert",
    "dequantize",
    "open",
    "quantize",
]

_saving.answer_for(__name__, "jobs")
vars(_checking)["check"] = check  # Where version 1's pickles look for it.
