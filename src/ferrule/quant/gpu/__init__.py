"""The quantization kernels for CUDA devices, written in Triton."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ferrule.core.devices import Device
from ferrule.core.dtypes import DType
from ferrule.core.extras import require
from ferrule.core.signature import Signature
from ferrule.quant.variants import Variant


def implementation(
    variant: Variant, signature: Signature, types: Mapping[str, DType], device: Device
) -> Any:
    require("triton", extra="triton")
    from ferrule.quant.gpu import plans

    return plans.plan(variant, types).specialize(signature, types, device)
