"""Rows that are sorted into groups, in a framework's own operators. Without sizes there is one."""

from __future__ import annotations

from ferrule.core.dtypes import DType
from ferrule.core.errors import DTypeError, ShapeError
from ferrule.kernels.adapter import Tensor, adapter_for
from ferrule.quant import arrays
from ferrule.quant.formats import FLOAT32
from ferrule.signature.binding import Shape


def check_operands(label: str, x: Tensor, shape: Shape, sizes: Tensor, bias: Tensor) -> None:
    """For a weight of `shape`. A kernel would find the same faults, but name its own arguments."""
    if sizes is not None and len(x.shape) != 2:
        raise ShapeError(f"{label}: x is expected to be [rows, in], but got {tuple(x.shape)}")
    wanted = {"x": (x, (*x.shape[:-1], shape[-1]))}
    if sizes is not None:
        wanted["sizes"] = (sizes, shape[:1])
        found = adapter_for(sizes).describe(sizes).dtype
        if found.name not in ("int32", "int64"):
            raise DTypeError(f"{label}: sizes is expected to be int32 or int64, but got {found}")
    if bias is not None:
        wanted["bias"] = (bias, shape[:-1])
        arrays.float_type(f"{label}: dtype of bias", bias.dtype)
    for name, (array, fitting) in wanted.items():
        if tuple(array.shape) != fitting:
            raise ShapeError(
                f"{label}: shape of {name} is expected to be {fitting} for a weight of shape "
                f"{shape}, but got {tuple(array.shape)}"
            )


def checked_sizes(sizes: Tensor, rows: int) -> list[int]:
    found: list[int] = adapter_for(sizes).to_numpy(sizes).tolist()
    if min(found) < 0 or sum(found) != rows:
        raise ShapeError(
            f"grouped_linear: sizes are expected to add up to {rows}, the rows of x, with none "
            f"below 0, but got {found}"
        )
    return found


def are_valid(sizes: Tensor, rows: int) -> Tensor:
    """For sizes that only the device knows. It cannot raise, so wrong sizes are to give NaN."""
    return (sizes.sum() == rows) & (sizes.min() >= 0)


def row_numbers(rows: Tensor, sizes: Tensor) -> Tensor:
    """0, 1, 2 and so on, in the type of `sizes`, where `rows` is."""
    namespace = adapter_for(rows).namespace
    ones = namespace.ones_like(rows[:, :1].sum(1), dtype=sizes.dtype)
    return namespace.cumsum(ones, 0, dtype=sizes.dtype) - ones


def membership(rows: Tensor, sizes: Tensor) -> Tensor:
    """bool[groups, rows]: whether a row is in a group."""
    numbers = row_numbers(rows, sizes)[None, :]
    ends = adapter_for(rows).namespace.cumsum(sizes, 0, dtype=sizes.dtype)[:, None]
    return (numbers >= ends - sizes[:, None]) & (numbers < ends)


def sum_rows(rows: Tensor, sizes: Tensor) -> Tensor:
    """The float32 sum of each group's rows."""
    adapter = adapter_for(rows)
    rows = adapter.astype(rows, FLOAT32)
    if sizes is None:
        return rows.sum(tuple(range(len(rows.shape) - 1))) if len(rows.shape) > 1 else rows
    return adapter.astype(membership(rows, sizes), FLOAT32) @ rows


def add_bias(rows: Tensor, bias: Tensor, sizes: Tensor, output: DType) -> Tensor:
    """Each row plus its group's bias, if there is one, rounded once to `output`."""
    adapter = adapter_for(rows)
    if bias is not None:
        if sizes is not None:
            bias = bias[adapter.astype(membership(rows, sizes), FLOAT32).argmax(0)]
        rows = adapter.astype(rows, FLOAT32) + adapter.astype(bias, FLOAT32)
    return adapter.astype(rows, output)
