"""One RMS norm for NumPy, PyTorch, JAX and Paddle."""

from importlib.resources import files

import ferrule

rms_norm = ferrule.load(str(files(__name__) / "librms_norm.so")).rms_norm
