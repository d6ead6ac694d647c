"""Kernels by name, and the operator names that lead to them."""

from __future__ import annotations

import copyreg
import os
import re
import sys
from collections.abc import Iterable
from typing import Any, Final

from ferrule.core import frameworks
from ferrule.core.errors import Code, Error, SignatureError
from ferrule.core.forking import fork_safe_lock
from ferrule.core.saving import saved_in
from ferrule.core.tracing import traceable_namespace, traced_as_constant
from ferrule.kernels.kernel import Kernel

_LOCK: Final = fork_safe_lock()
#: An attribute for each kernel, as torch.compile may trace `lookup`.
_KERNELS: Final = traceable_namespace()
_ALIASES: Final[dict[str, str]] = {}
#: Where each kernel and alias was first declared.
_ORIGINS: Final[dict[str, str]] = {}
_PACKAGE: Final = __file__.rsplit(os.sep, 2)[0] + os.sep


def kernel(signature: str, *, aliases: Iterable[str] = (), doc: str | None = None) -> Kernel:
    """Declares a kernel by its signature, such as "demo::scale(x: T[..., n]) -> (y: T[..., n])".

    docs/signatures.md has the grammar and its limits. A malformed signature raises a SignatureError
    that points at the column. `aliases` are more names by which `lookup` finds the kernel. Its
    docstring is `doc`, or else that of its first Python implementation, or else the declaration.

    The same declaration gives the same kernel, and another one under a taken name is refused.
    Kernels are pickled by name, so the process that loads one must declare it.
    """
    from ferrule.signature.parser import parse  # It would slow `import ferrule`.

    parsed = parse(signature)
    aliases = (aliases,) if isinstance(aliases, str) else tuple(aliases)
    with _LOCK:
        known = _find(parsed.name)
        if known is not None and known.signature != parsed:
            raise _taken(parsed.name, f"declared as {known.signature}")
        if parsed.name in _ALIASES:
            raise _taken(parsed.name, f"an alias of {_ALIASES[parsed.name]}")
        for alias in aliases:
            if not isinstance(alias, str) or not re.fullmatch(r"(\w+::)?\w+", alias):
                raise SignatureError(f"an alias is a name such as demo::add_v2, but got {alias!r}")
            if alias == parsed.name:
                raise SignatureError(f"{alias} cannot be an alias of itself")
            if _find(alias):
                raise _taken(alias, "a kernel")
            if _ALIASES.get(alias, parsed.name) != parsed.name:
                raise _taken(alias, f"an alias of {_ALIASES[alias]}")

        declared = known or Kernel(parsed)
        setattr(_KERNELS, parsed.name, declared)
        if doc is not None:
            declared._set("__doc__", doc)
        declared._aliases = tuple(dict.fromkeys((*declared._aliases, *aliases)))
        _ALIASES.update(dict.fromkeys(aliases, parsed.name))
        for name in (parsed.name, *aliases):
            _ORIGINS.setdefault(name, _caller())
        return declared


@saved_in("ferrule")
def lookup(name: str) -> Kernel:
    """The kernel with this name or alias."""
    found: Kernel = getattr(_KERNELS, _declared_name(name))
    return found


def lookup_operator(operator_name: str) -> Kernel:
    """The kernel behind a name in a traced or stored program, which may force a backend."""
    name, _, backend = operator_name.rpartition("__")
    return _find(operator_name) or lookup(name).using(backend)


def _find(name: str) -> Kernel | None:
    found = vars(_KERNELS).get(name)
    return found if isinstance(found, Kernel) else None


@traced_as_constant
def _declared_name(name: str) -> str:
    name = _ALIASES.get(name, name)
    if _find(name) is None:
        import difflib

        close = difflib.get_close_matches(str(name), [*_ORIGINS], n=3)
        hint = f"; did you mean {' or '.join(close)}?" if close else ""
        raise Error(f"no kernel named {name} is declared{hint}", code=Code.NOT_FOUND)
    return name


def _reduce(declared: Kernel) -> tuple[Any, tuple[Any, ...]]:
    """By name, as functions are: copying or saving a model must not copy its kernels."""
    if declared._forced:
        return Kernel.using, (declared._by_backend[None], declared._forced.name)
    return lookup, (declared.name,)


copyreg.pickle(Kernel, _reduce)


def kernel_name(operator: str, system: str = "ferrule") -> str:
    """The kernel behind an operator. An alias applies once; an unknown name stays as it is.

    With `system="paddle"` the installed Paddle's own map answers: "matmul_v2" gives "matmul".
    """
    if system == "ferrule":
        return _ALIASES.get(operator, operator)
    return str(_aliases_module(system).kernel_name(operator))


def op_names(kernel: str, system: str = "ferrule") -> tuple[str, ...]:
    """The operators that are aliases of a kernel; its own name, if there are none.

    `system` is "ferrule" or "paddle", as for `kernel_name`.
    """
    aliases = dict(_ALIASES) if system == "ferrule" else _aliases_module(system).aliases()
    return tuple(sorted(op for op, target in aliases.items() if target == kernel)) or (kernel,)


def _aliases_module(system: str) -> Any:
    if system not in frameworks.having("aliases"):
        known = " and ".join(["ferrule", *frameworks.having("aliases")])
        raise Error(f"unknown system {system!r}; aliases are known for {known}")
    return frameworks.load(system, "aliases")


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
