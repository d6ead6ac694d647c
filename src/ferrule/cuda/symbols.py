"""What Ferrule knows about each library: its files, its oldest version and its symbols."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from ctypes import c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any

_POINTER = c_void_p


@dataclasses.dataclass(frozen=True)
class Spec:
    title: str
    #: The name between "lib" and ".so", which is also cuda-pathfinder's.
    stem: str
    major_versions: tuple[int, ...]
    #: The C type of its results.
    system: str
    version_symbol: str
    oldest: int
    #: Parameter types of the functions that return a result. Loading checks that all exist.
    functions: Mapping[str, tuple[Any, ...]]
    #: Functions that return a string.
    texts: Mapping[str, tuple[Any, ...]] = dataclasses.field(default_factory=dict)
    #: Functions that the library's header renames. The plain symbol has an older ABI.
    renamed: Mapping[str, str] = dataclasses.field(default_factory=dict)


DRIVER = Spec(
    title="the CUDA driver",
    stem="cuda",
    major_versions=(1,),
    system="CUresult",
    version_symbol="cuDriverGetVersion",
    oldest=12000,
    functions={
        "cuInit": (c_uint,),
        "cuDriverGetVersion": (_POINTER,),
        "cuGetErrorName": (c_int, _POINTER),
        "cuGetErrorString": (c_int, _POINTER),
        "cuDeviceGetCount": (_POINTER,),
        "cuDeviceGet": (_POINTER, c_int),
        "cuDeviceGetName": (_POINTER, c_int, c_int),
        "cuDeviceGetAttribute": (_POINTER, c_int, c_int),
        "cuDevicePrimaryCtxRetain": (_POINTER, c_int),
        "cuCtxGetCurrent": (_POINTER,),
        "cuCtxGetDevice": (_POINTER,),
        "cuCtxPushCurrent": (_POINTER,),
        "cuCtxPopCurrent": (_POINTER,),
        "cuThreadExchangeStreamCaptureMode": (_POINTER,),
        "cuModuleLoadData": (_POINTER, _POINTER),
        "cuModuleGetFunction": (_POINTER, _POINTER, _POINTER),
        "cuFuncSetAttribute": (_POINTER, c_int, c_int),
        "cuLaunchKernel": (_POINTER, *[c_uint] * 7, _POINTER, _POINTER, _POINTER),
        "cuMemAlloc": (_POINTER, c_size_t),
        "cuMemFree": (c_uint64,),
        "cuMemsetD8Async": (c_uint64, c_uint, c_size_t, _POINTER),
        "cuStreamSynchronize": (_POINTER,),
    },
    renamed={
        name: f"{name}_v2"
        for name in ("cuCtxPushCurrent", "cuCtxPopCurrent", "cuMemAlloc", "cuMemFree")
    },
)

RUNTIME = Spec(
    title="the CUDA runtime",
    stem="cudart",
    major_versions=(13, 12),
    system="cudaError_t",
    version_symbol="cudaRuntimeGetVersion",
    oldest=12000,
    functions={
        "cudaRuntimeGetVersion": (_POINTER,),
        "cudaDriverGetVersion": (_POINTER,),
        "cudaGetLastError": (),
        "cudaPeekAtLastError": (),
        "cudaGetDeviceCount": (_POINTER,),
        "cudaGetDevice": (_POINTER,),
        "cudaSetDevice": (c_int,),
        "cudaDeviceSynchronize": (),
        "cudaStreamSynchronize": (_POINTER,),
        "cudaMalloc": (_POINTER, c_size_t),
        "cudaFree": (_POINTER,),
    },
    texts={"cudaGetErrorName": (c_int,), "cudaGetErrorString": (c_int,)},
)

NCCL = Spec(
    title="NCCL",
    stem="nccl",
    major_versions=(2,),
    system="ncclResult_t",
    version_symbol="ncclGetVersion",
    oldest=21400,  # The first with ncclInProgress.
    functions={
        "ncclGetVersion": (_POINTER,),
        "ncclGroupStart": (),
        "ncclGroupEnd": (),
        "ncclCommCount": (_POINTER, _POINTER),
        "ncclCommUserRank": (_POINTER, _POINTER),
        "ncclCommCuDevice": (_POINTER, _POINTER),
        "ncclCommGetAsyncError": (_POINTER, _POINTER),
        "ncclCommAbort": (_POINTER,),
        "ncclCommDestroy": (_POINTER,),
    },
    texts={"ncclGetErrorString": (c_int,), "ncclGetLastError": (_POINTER,)},
)
