"""What framework-neutral code needs in order to run under the tracers of PyTorch and Paddle."""

from __future__ import annotations

import importlib
import os
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar

_F = TypeVar("_F", bound=Callable[..., Any])


class _NoRewriting:
    """Answers as Paddle's own options for a function do."""

    def need_transform(self, mode: Any) -> bool:
        return bool(mode.name != "AST")

    def need_capture_control_flow(self) -> bool:
        return False


def never_rewritten(function: _F) -> _F:
    """`paddle.jit.not_to_static` without importing Paddle.

    This is for what may run before `keep_paddles_tracers_out` has.
    """
    setattr(function, "___jit_transform_options___", _NoRewriting())  # noqa: B010
    return function


def keep_paddles_tracers_out() -> None:
    """to_static rewrites or simulates every function that it meets, and breaks some of ours."""
    paddle = importlib.import_module("paddle")
    folder = __file__.rsplit(os.sep, 2)[0] + os.sep
    # Recipes are read with json, and are dataclasses, whose methods have no file.
    json_folder = f"{importlib.import_module('json').__path__[0]}{os.sep}"
    paddle.base.core.eval_frame_skip_file_prefix((folder, json_folder, "<string>"))
    # Given the real module, Paddle would import all that it offers lazily.
    package = ModuleType("ferrule")
    package.__file__ = f"{folder}__init__.py"
    paddle.jit.ignore_module([package])


def traced_as_constant(function: _F) -> _F:
    """Makes Dynamo run `function` for real while it traces, and keep the result.

    This is `torch.compiler.assume_constant_result` without importing torch. The arguments must
    be constants, and the result must depend on them alone. Dynamo cannot call into such a result,
    so return plain data, or a name in a `traceable_namespace`.
    """
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return never_rewritten(function)


def traceable_namespace() -> ModuleType:
    """Holds objects as attributes, which a trace sees even if they were added since it began.

    Dynamo works on its own copy of a dict, but reads a module as it is.
    """
    return ModuleType("namespace")
