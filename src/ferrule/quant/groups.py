"""Rows that are sorted into groups, in a framework's own operators. Without sizes there is one."""

from __future__ import annotations

from ferrule.core.dtypes import DType
from ferrule.kernels.adapter import Tensor, adapter_for
from ferrule.quant.formats import FLOAT32


def membership(rows: Tensor, sizes: Tensor) -> Tensor:
    """bool[groups, rows]: whether a row is in a group."""
    namespace = adapter_for(rows).namespace
    ones = namespace.ones_like(rows[:, :1].sum(1), dtype=sizes.dtype)
    numbers = namespace.cumsum(ones, 0, dtype=sizes.dtype)[None, :]
    ends = namespace.cumsum(sizes, 0, dtype=sizes.dtype)[:, None]
    return (numbers > ends - sizes[:, None]) & (numbers <= ends)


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
