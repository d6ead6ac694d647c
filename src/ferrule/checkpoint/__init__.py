"""Quantized safetensors checkpoints, streamed: written, converted, checked and read."""

from ferrule.checkpoint.checking import check
from ferrule.checkpoint.jobs import convert, dequantize, quantize
from ferrule.checkpoint.reader import Checkpoint, open
from ferrule.checkpoint.reports import CheckedTensor, CheckReport, Finding, Report, TensorReport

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
