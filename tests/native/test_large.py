"""More than 2^31 elements. Untouched zeros take no memory, so only the outputs do."""

import os
import re
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from tests.native import cases
from tests.quant.vectors import assert_same_bits

ROWS, COLUMNS = 2**16 + 128, 2**15


@pytest.mark.parametrize(
    ("kind", "element", "layout"), [("mx", "e4m3", "rowwise"), ("current", "e4m3", "colwise")]
)
def test_the_far_corner_is_reached(kind, element, layout):
    available = re.search(r"MemAvailable: *(\d+)", Path("/proc/meminfo").read_text())
    if int(available[1]) < 8 << 20:
        pytest.skip("8 GiB of memory are not free")
    if "san.so" in os.environ.get("LD_PRELOAD", ""):
        pytest.skip("a sanitizer would need several times the memory")
    corner = cases.matrix((32, 64), ml_dtypes.bfloat16, special=False)
    x = np.zeros((ROWS, COLUMNS), np.uint16).view(corner.dtype)
    x[-32:, -64:] = corner
    expected = cases.Case(kind, element, {}, corner).expected(layout == "colwise")

    (q,) = cases.Case(kind, element, {}, x).quantize(layout)

    codes = q.data.view(np.uint8).T if layout == "colwise" else q.data.view(np.uint8)
    assert_same_bits(codes[-32:, -64:].copy(), expected.codes)
    assert np.count_nonzero(q.data.view(np.uint8)) == np.count_nonzero(expected.codes)
    if kind == "mx":
        assert_same_bits(q.block_scales()[-32:, -2:].copy(), expected.scales)
    else:
        y = q.dequantize()
        assert_same_bits(y[-32:, -64:].copy(), expected.values.astype(corner.dtype))
