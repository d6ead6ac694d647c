"""The CUDA driver, the CUDA runtime and NCCL, loaded at run time, with their results as errors.

Each is the copy that is already in the process, or else cuda-pathfinder's (the extra `cuda`), or
else the system loader's. If there is none, or it lacks a symbol, or it is older than CUDA 12.0 or
NCCL 2.14, the error has the code UNAVAILABLE.
"""

from ferrule.cuda.libraries import Library, driver, nccl, runtime

__all__ = ["Library", "driver", "nccl", "runtime"]
