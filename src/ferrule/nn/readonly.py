"""A tensor that takes no memory until it is read, and that cannot be written."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch

from ferrule.core.errors import Code, Error


class ReadOnly(torch.Tensor):
    """Stands in for a packed weight, for code that asks for its type, its shape or its values.

    A plain copy would take a write, such as a merged adapter, and lose it without a word.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, like: torch.Tensor, device: torch.device, *_: Any) -> Any:
        return torch.Tensor._make_wrapper_subclass(
            cls, like.shape, like.stride(), dtype=like.dtype, device=device
        )

    def __init__(
        self, like: torch.Tensor, device: torch.device, read: Callable[[], torch.Tensor]
    ) -> None:
        """`like` is on the meta device, and describes what `read` returns."""
        self.like, self.read = like, read

    def __repr__(self) -> str:
        return f"<packed weight of shape {tuple(self.shape)}, read as {self.dtype}>"

    @property
    def data(self) -> Any:
        return self

    @data.setter
    def data(self, _: object) -> None:
        refuse_write()

    def requires_grad_(self, requires_grad: bool = True) -> Any:
        return refuse_write() if requires_grad else self

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "requires_grad":
            self.requires_grad_(value)
        else:
            super().__setattr__(name, value)

    # These reach for a tensor's memory without an operator. DLPack would export a null pointer.

    def __dlpack__(self, **options: Any) -> Any:
        return self.read().__dlpack__(**options)

    def numpy(self, *, force: bool = False) -> Any:
        values = self.read().numpy(force=force)
        values.flags.writeable = False
        return values

    def tolist(self) -> Any:
        return self.read().tolist()

    def __deepcopy__(self, memo: object) -> torch.Tensor:
        return self.read()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.read().__reduce_ex__(protocol)

    @classmethod
    def __torch_dispatch__(
        cls, op: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        formal = op._schema.arguments
        given = dict(zip((argument.name for argument in formal), args, strict=False)) | kwargs
        for argument in formal:
            if argument.alias_info and argument.alias_info.is_write:
                _map(lambda _: refuse_write(), given.get(argument.name))
        if op.is_view and isinstance(args[0], ReadOnly):
            # Under inference_mode, `to` and its like arrive whole, and may not be views at all.
            result = op.decompose(*args, **kwargs)
            return _view(op, args, kwargs) if result is NotImplemented else result
        return op(*_map(_read, args), **{key: _map(_read, x) for key, x in kwargs.items()})


def refuse_write() -> NoReturn:
    raise Error(
        "a packed weight cannot be changed or trained; to merge an adapter into it, call "
        "dequantize() on the model first",
        code=Code.FAILED_PRECONDITION,
    )


def _view(op: Any, args: Sequence[Any], kwargs: Any) -> Any:
    base, *others = args
    like = op(base.like, *others, **kwargs)

    def read() -> Any:
        return op(base.read(), *others, **kwargs)

    if isinstance(like, torch.Tensor):
        return ReadOnly(like, base.device, read)
    return [ReadOnly(one, base.device, lambda n=n: read()[n]) for n, one in enumerate(like)]  # type: ignore[misc]


def _read(tensor: ReadOnly) -> torch.Tensor:
    return tensor.read()


def _map(function: Callable[[ReadOnly], Any], value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return [_map(function, item) for item in value]
    return function(value) if isinstance(value, ReadOnly) else value
