"""The CUDA driver, the CUDA runtime and NCCL, loaded at run time, with their results as errors."""

from ferrule.cuda.libraries import Library, driver, nccl, runtime

__all__ = ["Library", "driver", "nccl", "runtime"]
