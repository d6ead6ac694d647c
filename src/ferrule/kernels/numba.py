"""Numba functions as implementations. Most need nothing: they are Python callables."""

from __future__ import annotations

import types
from collections.abc import Callable
from typing import Any

import numpy as np


def adapt(function: Any) -> Any:
    """What to call in place of `function`; anything but a Numba function comes back as it is.

    One that was given its signatures compiles no other, and Numba's `float32[:]` does not match
    the read-only views that inputs are. It is trusted with writable ones, as C++ code is.
    """
    from_numba = type(function).__module__.startswith("numba.")
    if from_numba and not getattr(function, "_can_compile", True):
        return _with_writable_views(function)
    return function


def _with_writable_views(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *values: function(*map(_writable, values))


def _writable(value: Any) -> Any:
    if not isinstance(value, np.ndarray) or value.flags.writeable:
        return value
    interface = value.__array_interface__
    interface["data"] = (interface["data"][0], False)
    return np.asarray(types.SimpleNamespace(__array_interface__=interface, owner=value))
