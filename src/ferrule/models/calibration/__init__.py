"""Quantizes a model by running it: each layer is rounded for the inputs that it really gets."""

from ferrule.models.calibration.calibrator import Calibrator

__all__ = ["Calibrator"]
