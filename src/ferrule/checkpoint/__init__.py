"""Quantized safetensors checkpoints, streamed: written, converted, checked and read."""

from ferrule.checkpoint.checking.values import check
from ferrule.checkpoint.conversion.jobs import convert, dequantize, quantize
from ferrule.checkpoint.findings import CheckedTensor, Finding
from ferrule.checkpoint.reader import Checkpoint, open
from ferrule.checkpoint.reports import CheckReport, Report, TensorReport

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
