"""The kernels behind Paddle's operators."""

from __future__ import annotations

import functools
from collections.abc import Mapping

from ferrule.frameworks.paddle.compat import kernel_name, operator_names

__all__ = ["aliases", "kernel_name"]


@functools.cache
def aliases() -> Mapping[str, str]:
    # Paddle does not list its map, which also has gradients that are no operators of their own.
    suffixes = ("", "_grad", "_double_grad")
    operators = [name + suffix for name in operator_names() for suffix in suffixes]
    return {name: kernel_name(name) for name in operators if kernel_name(name) != name}
