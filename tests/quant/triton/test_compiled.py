"""The quantization kernels as Triton compiles them: their resources and their PTX's results."""

import functools
import re
import subprocess

import ml_dtypes
import numpy as np
import pytest

import ferrule
from ferrule.quant.formats import E2M1, E2M3, E3M2, E4M3, E5M2
from ferrule.quant.ops.amax import Amax
from ferrule.quant.ops.delayed_update import DelayedUpdate
from ferrule.quant.ops.hadamard_amax import HadamardAmax
from ferrule.recipes import MX, Current, Delayed
from tests.cuda.device_arrays import put
from tests.cuda.stand_in import CAPABILITIES, SM_80, SM_90, SM_100, package_path
from tests.quant import reference as quant_reference
from tests.quant.triton import cases
from tests.quant.triton.cases import (
    blockwise,
    dequantizer,
    nvfp4,
    quantizer,
    relayout,
    tensor_scale,
)

TARGETS = (SM_80, SM_90, SM_100)
#: Several tiles each way, partial ones among them, and aligned so that loads are vectors.
SHAPE = (160, 224)
# For each target: the usual recipes, and the variant that needs the most registers.
_EVERYWHERE = [
    (quantizer(MX(E4M3), "both", "swizzled"), "bfloat16"),
    (quantizer(nvfp4(), "rowwise", "swizzled"), "bfloat16"),
    (quantizer(blockwise((1, 128), pow2=True), "both", "padded"), "float32"),
    (dequantizer(nvfp4(), True, "swizzled", "bfloat16", "amax"), None),
    (quantizer(nvfp4(), "both", "swizzled", hadamard=True), "bfloat16"),
]
# Every other kernel and branch, on the targets in turn.
_SOMEWHERE = [
    (quantizer(nvfp4(16, "search"), "both", "padded", stochastic=True), "float16"),
    (quantizer(blockwise((128, 128), E5M2, scale_dtype="float16"), "both", "compact"), "bfloat16"),
    (quantizer(nvfp4(), "both", "swizzled"), "bfloat16"),
    (quantizer(Delayed(E4M3), "both", "compact"), "float32"),
    (quantizer(blockwise((1, None)), "both", "compact"), "bfloat16"),
    (quantizer(MX(E2M3, rule="search"), "colwise", "compact"), "bfloat16"),
    (DelayedUpdate(E4M3, 1, "max", True), None),
    (dequantizer(MX(E4M3), False, "swizzled", "float16"), None),
    (Amax(), "bfloat16"),
    (tensor_scale(Current(E4M3)), None),
    (relayout(MX(E4M3), True, "compact", "swizzled"), None),
    (dequantizer(blockwise((128, 128), E5M2), True, "padded", "float32"), None),
    (quantizer(MX(E4M3), "both", "padded", hadamard=True), "float32"),
    (quantizer(nvfp4(1, "search"), "both", "swizzled", stochastic=True, hadamard=True), "bfloat16"),
    (HadamardAmax(), "bfloat16"),
]
if cases.FULL:
    CASES = [(variant, None, target) for variant in cases.covering_variants() for target in TARGETS]
else:
    CASES = [(*case, target) for case in _EVERYWHERE for target in TARGETS]
    CASES += [(*case, TARGETS[i % len(TARGETS)]) for i, case in enumerate(_SOMEWHERE)]


def label(value):
    if isinstance(value, int):
        return f"sm_{CAPABILITIES[value]}"
    return cases.name_of(value) if hasattr(value, "signature") else str(value)


def assert_no_spills(binaries, folder):
    assert binaries
    tool, cubin = package_path("triton", "backends/nvidia/bin/cuobjdump"), folder / "kernel.cubin"
    for binary in binaries:
        cubin.write_bytes(binary.cubin)
        usage = subprocess.check_output([tool, "-res-usage", cubin], text=True)
        assert re.search(r"STACK:0 .*LOCAL:0 ", usage), usage


@pytest.mark.parametrize(("variant", "dtype", "target"), CASES, ids=label)
def test_it_has_no_spills_and_its_ptx_matches_the_cpu(driver, tmp_path, variant, dtype, target):
    cases.assert_matches_cpu(variant, functools.partial(put, index=target), SHAPE, dtype)
    assert_no_spills({launch.binary for launch in driver.launches}, tmp_path)


def test_odd_sizes_and_addresses_stay_within_their_arrays(driver, tmp_path):
    def misaligned(array):
        longer = put(np.concatenate([array.ravel()[:1], array.ravel()]), SM_90)
        return longer[1:].reshape(array.shape)

    variant = quantizer(blockwise((1, 128)), "both", "padded")
    cases.assert_matches_cpu(variant, misaligned, (131, 149), "bfloat16")
    assert_no_spills({launch.binary for launch in driver.launches}, tmp_path)


@pytest.mark.parametrize(
    "variant", [HadamardAmax(), quantizer(MX(E2M1), "colwise", "compact", hadamard=True)], ids=label
)
def test_the_hadamard_transform_of_an_odd_width(driver, tmp_path, variant):
    cases.assert_matches_cpu(variant, functools.partial(put, index=SM_90), (96, 77), "float16")
    assert_no_spills({launch.binary for launch in driver.launches}, tmp_path)


@pytest.mark.parametrize(
    ("element", "target", "hardware"),
    [
        (E4M3, SM_80, False),
        (E4M3, SM_90, True),
        (E5M2, SM_90, True),
        (E2M1, SM_90, False),
        *((element, SM_100, True) for element in (E2M1, E2M3, E3M2)),
    ],
    ids=lambda value: str(value) if isinstance(value, bool) else label(value),
)
def test_every_bfloat16_is_cast_alike_with_and_without_hardware(driver, element, target, hardware):
    x = np.arange(2**16, dtype=np.uint16).view(ml_dtypes.bfloat16).reshape(256, 256)
    name = re.search(r"e\dm\d", element.name)[0]
    codes = ferrule.quantize(put(x, target), ferrule.recipes.Cast(element)).codes()
    np.testing.assert_array_equal(codes, quant_reference.cast(x.astype(np.float32), name))
    assert (f"cvt.rn.satfinite.{name}x2.f32" in driver.launches[0].binary.ptx) == hardware


@pytest.mark.parametrize("target", TARGETS, ids=label)
def test_the_usual_recipes_read_sixteen_bytes_at_once_and_only_once(driver, target):
    driver.runs_kernels = False
    x = put(np.zeros(SHAPE, ml_dtypes.bfloat16), target)
    ferrule.quantize(x, "mxfp8", "both", "swizzled")
    ferrule.quantize(x, "nvfp4", "rowwise", "swizzled", amax=1.0)
    for launch, elements in zip(driver.launches, (128 * 64, 32 * 128), strict=True):
        loads = re.findall(r"ld\.global\.(v4\.b32|v2\.b64)", launch.binary.ptx)
        assert len(loads) * 16 * launch.threads == elements * 2
        assert len(re.findall(r"st\.global\.v\d", launch.binary.ptx)) * 16 >= len(loads) * 8
