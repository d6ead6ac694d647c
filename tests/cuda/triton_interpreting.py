"""Runs one specialization of a Triton kernel in Triton's interpreter.

TRITON_INTERPRET would have to be set before Triton is imported, and would end compiling for the
whole process. So the same switch is made here, for the length of one launch.
"""

import contextlib
import functools
import warnings
from unittest import mock

import ml_dtypes
import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

_OPTIONS = interpreter.InterpreterOptions(sanitize_overflow=False)
_numpy_types = {}


def _numpy_type(kind, find=interpreter._get_np_dtype):
    name = str(kind.scalar)
    return _numpy_types.get(name) or _numpy_types.setdefault(name, find(kind))


@functools.cache
def _rewritten(function):
    return interpreter.InterpretedFunction(function).rewrite()


def _call(jitted, *args, **kwargs):
    return _rewritten(jitted.fn)(*args, **kwargs)


def _convert_float(data, source, target, _rounding):
    """The interpreter's own bfloat16 conversions truncate, and get subnormals wrong."""
    types = {tl.bfloat16: ml_dtypes.bfloat16, tl.float32: np.float32}
    return np.ascontiguousarray(data).view(types[source]).astype(types[target])


def _index(tensor):
    """Triton 3.6 calls int() on an array of one element, which NumPy 2.5 refuses."""
    return tensor.handle.data.item()


def _argument(kind, word):
    element = tl.str_to_ty(kind, None)
    stored = np.array([word], np.uint64).view(interpreter._get_np_dtype(element))[:1]
    return tl.tensor(interpreter.TensorHandle(stored, element), element)


@contextlib.contextmanager
def _interpreting(function):
    builder = interpreter.interpreter_builder
    scopes = [interpreter._patch_lang(fn) for fn in (function.fn, tl.standard.max.fn)]
    try:
        with (
            mock.patch.object(JITFunction, "__call__", _call),
            mock.patch.object(interpreter, "_convert_float", _convert_float),
            # NaN wins tl.minimum and tl.maximum here, and loses in PTX. Kernels must pass both.
            mock.patch.object(builder, "create_minnumf", builder.create_minimumf),
            mock.patch.object(builder, "create_maxnumf", builder.create_maximumf),
            mock.patch.object(tl.tensor, "__index__", _index),
            # These two only save time.
            mock.patch.object(interpreter, "_get_np_dtype", _numpy_type),
            mock.patch.object(builder, "options", _OPTIONS),
            np.errstate(all="ignore"),
            warnings.catch_warnings(),
        ):
            warnings.filterwarnings("ignore", "All-NaN")
            yield
    finally:
        for scope in reversed(scopes):
            scope.restore()


def interpret(wanted, grid, words):
    """`words` are the launch's parameters, as the driver received them."""
    words = iter(words)
    arguments = {
        name: wanted.constants[name] if kind == "constexpr" else _argument(kind, next(words))
        for name, kind in wanted.types.items()
    }
    arguments = {name: tl.core._unwrap_if_constexpr(value) for name, value in arguments.items()}
    with _interpreting(wanted.function):
        interpreter.interpreter_builder.set_grid_dim(*grid)
        for place in np.ndindex(*grid):
            interpreter.interpreter_builder.set_grid_idx(*place)
            wanted.function(**arguments)
