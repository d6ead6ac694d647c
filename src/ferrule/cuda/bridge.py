"""libferrule_cuda.so, whose functions native/cuda/exports.cc describes."""

from __future__ import annotations

import ctypes
import functools
from ctypes import c_char_p, c_int, c_int64, c_void_p
from typing import Any

from ferrule.core import native

Finder = ctypes.CFUNCTYPE(c_void_p, c_char_p)
Compiler = ctypes.CFUNCTYPE(None, c_void_p, ctypes.POINTER(c_int64), c_int64)

# The result's type, then the parameters'.
_FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "classify_result": (c_int, c_char_p, c_int, c_void_p),
    "word_result": (c_char_p, c_char_p, c_int, c_char_p, c_char_p, c_char_p, c_char_p),
    "operations": (c_char_p,),
    "attach_driver": (c_int, Finder),
    "attach_runtime": (None, c_void_p, c_void_p, c_void_p),
    "create_launcher": (c_void_p, c_void_p, c_int64, Compiler, c_void_p),
    "release": (None, c_void_p),
    "prepare_plan": (None, c_void_p, c_void_p, c_int64),
    "add_step": (None, c_void_p, c_void_p, c_int64, c_char_p, c_int64, c_char_p, c_int, c_int),
    "finish_plan": (None, c_void_p, c_int, c_char_p),
}


@functools.cache
def library() -> ctypes.CDLL:
    loaded = native.load_library(native.package_library("libferrule_cuda.so"))
    for name, (result, *parameters) in _FUNCTIONS.items():
        function = getattr(loaded, f"ferrule_{name}")
        function.restype, function.argtypes = result, parameters
    return loaded
