"""Kernels by name, and the operator names that lead to them."""

from __future__ import annotations

import functools
import os
import re
import sys
from collections.abc import Iterable, Mapping
from typing import Any, Final

from ferrule.core.errors import Code, Error, SignatureError
from ferrule.core.extras import require
from ferrule.core.forking import fork_safe_lock
from ferrule.core.signature import parse
from ferrule.core.tracing import traceable_namespace, traced_as_constant
from ferrule.kernels.kernel import Kernel

_LOCK: Final = fork_safe_lock()
_KERNELS: Final[dict[str, Kernel]] = {}
_TRACEABLE: Final = traceable_namespace()
_ALIASES: Final[dict[str, str]] = {}
#: Where each kernel and alias was first declared.
_ORIGINS: Final[dict[str, str]] = {}
_PACKAGE: Final = __file__.rsplit(os.sep, 2)[0] + os.sep


def kernel(signature: str, *, aliases: Iterable[str] = ()) -> Kernel:
    """Declares a kernel. The same declaration again gives the same kernel."""
    parsed = parse(signature)
    aliases = (aliases,) if isinstance(aliases, str) else tuple(aliases)
    with _LOCK:
        known = _KERNELS.get(parsed.name)
        if known is not None and known.signature != parsed:
            raise _taken(parsed.name, f"declared as {known.signature}")
        if parsed.name in _ALIASES:
            raise _taken(parsed.name, f"an alias of {_ALIASES[parsed.name]}")
        for alias in aliases:
            if not isinstance(alias, str) or not re.fullmatch(r"(\w+::)?\w+", alias):
                raise SignatureError(f"an alias is a name such as demo::add_v2, but got {alias!r}")
            if alias == parsed.name:
                raise SignatureError(f"{alias} cannot be an alias of itself")
            if alias in _KERNELS:
                raise _taken(alias, "a kernel")
            if _ALIASES.get(alias, parsed.name) != parsed.name:
                raise _taken(alias, f"an alias of {_ALIASES[alias]}")
        declared = known or Kernel(parsed)
        setattr(_TRACEABLE, parsed.name, declared)
        _KERNELS[parsed.name] = declared
        declared._aliases = tuple(dict.fromkeys((*declared._aliases, *aliases)))
        _ALIASES.update(dict.fromkeys(aliases, parsed.name))
        for name in (parsed.name, *aliases):
            _ORIGINS.setdefault(name, _caller())
        return declared


def lookup(name: str) -> Kernel:
    """The kernel with this name or alias."""
    return getattr(_TRACEABLE, _declared_name(name))  # type: ignore[no-any-return]


@traced_as_constant
def _declared_name(name: str) -> str:
    name = _ALIASES.get(name, name)
    if name not in _KERNELS:
        import difflib

        close = difflib.get_close_matches(str(name), [*_KERNELS, *_ALIASES], n=3)
        hint = f"; did you mean {' or '.join(close)}?" if close else ""
        raise Error(f"no kernel named {name} is declared{hint}", code=Code.NOT_FOUND)
    return name


def kernel_name(operator: str, system: str = "ferrule") -> str:
    """The kernel behind an operator. An alias applies once; an unknown name stays as it is."""
    if _is_paddle(system):
        return str(_paddle_core()._get_phi_kernel_name(operator))
    return _ALIASES.get(operator, operator)


def op_names(kernel: str, system: str = "ferrule") -> tuple[str, ...]:
    """The operators that are aliases of a kernel; its own name, if there are none."""
    aliases = _paddle_aliases() if _is_paddle(system) else dict(_ALIASES)
    return tuple(sorted(op for op, target in aliases.items() if target == kernel)) or (kernel,)


def _is_paddle(system: str) -> bool:
    if system not in ("ferrule", "paddle"):
        raise Error(f"unknown system {system!r}; aliases are known for ferrule and paddle")
    return system == "paddle"


def _paddle_core() -> Any:
    return require("paddle", extra="paddle").base.core


@functools.cache
def _paddle_aliases() -> Mapping[str, str]:
    # Paddle does not list its map, which also has gradients that are no operators of their own.
    suffixes = ("", "_grad", "_double_grad")
    operators = [op + suffix for op in _paddle_core().get_all_op_names() for suffix in suffixes]
    pairs = ((op, kernel_name(op, "paddle")) for op in operators)
    return {op: target for op, target in pairs if target != op}


def _taken(name: str, what: str) -> SignatureError:
    return SignatureError(
        f"{name} is already {what}, at {_ORIGINS[name]}; compiled programs may rely on that, so "
        "choose another name",
        code=Code.ALREADY_EXISTS,
    )


def _caller() -> str:
    """The innermost line outside this package."""
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"
