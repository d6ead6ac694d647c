"""What `inspect` and `help` see of a kernel."""

from __future__ import annotations

import inspect
import keyword
from typing import Any

from ferrule.signature.syntax import Array, Scalar, Signature


class _Text(str):
    """An annotation that prints without quotes."""

    __slots__ = ()

    def __repr__(self) -> str:
        return str(self)


class PythonSignature:
    """`Kernel.__signature__`. On the class it is None, so that the constructor's own shows."""

    def __get__(self, kernel: Any, owner: type | None = None) -> inspect.Signature | None:
        return None if kernel is None else _python_signature(kernel.signature)


def _python_signature(signature: Signature) -> inspect.Signature:
    kinds, inputs = inspect.Parameter, signature.inputs
    # Python cannot pass an argument by a name such as `lambda`.
    last = max((i for i, p in enumerate(inputs) if keyword.iskeyword(p.name)), default=-1)
    parameters = [
        inspect.Parameter(
            p.name,
            kinds.POSITIONAL_ONLY if i <= last else kinds.POSITIONAL_OR_KEYWORD,
            default=_default(p),
            annotation=_Text(p.annotation),
        )
        for i, p in enumerate(inputs)
    ]
    if signature.returned:
        parameters.append(inspect.Parameter("out", kinds.KEYWORD_ONLY, default=None))
    results = ", ".join(result.annotation for result in signature.results) or "None"
    returned = _Text(f"({results})" if len(signature.results) > 1 else results)
    # Unlike Python, a signature may have a required argument after one with a default.
    return inspect.Signature(parameters, return_annotation=returned, __validate_parameters__=False)


def _default(parameter: Array | Scalar) -> Any:
    default = parameter.default if isinstance(parameter, Scalar) else None
    return inspect.Parameter.empty if default is None and not parameter.optional else default
