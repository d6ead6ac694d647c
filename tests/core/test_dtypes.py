"""The dtype table, against outside tables and the systems themselves."""

import csv
import importlib.util
import pickle
import re
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import ferrule
from ferrule import DType, dtype
from ferrule.core.dtypes import SYSTEMS
from tests.support import need

PACKAGES = {"tvm": "tvm_ffi", "torch": "torch", "jax": "jax", "paddle": "paddle"}


def header(package, path):
    need(package)
    folder = importlib.util.find_spec(package).submodule_search_locations[0]
    return (Path(folder) / path).read_text()


def test_every_row_of_the_outside_table_is_here(shared_dir):
    with (shared_dir / "tables/dtypes.csv").open() as file:
        rows = list(csv.DictReader(file))
    numbered = {
        "xla": "xla_ffi_number",
        "te": "te_number",
        "paddle_proto": "paddle_vartype_number",
        "iree": "iree_hal_hex",
        "nccl": "nccl_number",
    }

    assert {row["name"] for row in rows} == {d.name for d in DType}
    for row in rows:
        element = dtype(row["name"])
        assert element.to("dlpack") == (int(row["dlpack_code"]), int(row["bits"]), 1)
        assert element.to("safetensors", default="") == row["safetensors_name"]
        for system, column in numbered.items():
            assert element.to(system, default=None) == (
                int(row[column], 0) if row[column] else None
            )
        if row["paddle_datatype_number"]:
            assert dtype(int(row["paddle_datatype_number"]), system="paddle") is element
        if row["iree_signless_hex"]:
            assert dtype(int(row["iree_signless_hex"], 0), system="iree") is element
        if row["torch_name"]:
            assert dtype(row["torch_name"]) is element


@pytest.mark.parametrize("system", SYSTEMS)
def test_translation_goes_both_ways_or_names_what_is_missing(system):
    need(PACKAGES.get(system, "numpy"))
    held = [d for d in DType if d.to(system, default=None) is not None]

    assert len(held) >= 10
    assert [dtype(d.to(system), system=system) for d in held] == held
    for element in set(DType) - set(held):
        with pytest.raises(ferrule.DTypeError, match=f"{system} has no {element}"):
            element.to(system)


def test_xla_numbers_are_those_of_jaxlibs_header():
    text = header("jaxlib", "include/xla/ffi/api/c_api.h")
    numbers = dict(re.findall(r"XLA_FFI_DataType_(\w+) = (\d+)", text))
    prefixes = {"float": "F", "bfloat": "BF", "int": "S", "uint": "U", "complex": "C"}

    def xla_name(element):
        word, rest = re.fullmatch(r"([a-z]+)(.*)", element.name).groups()
        return prefixes.get(word, "PRED") + rest.replace("_", "").upper()

    ours = {xla_name(d): str(d.to("xla")) for d in DType if d.to("xla", default=0)}
    assert ours == {k: v for k, v in numbers.items() if k not in ("INVALID", "TOKEN")}


def test_dlpack_triples_are_those_of_tvm_ffi():
    need("tvm_ffi")
    for element in DType:
        if (theirs := element.to("tvm", default=None)) is not None:
            assert (theirs.type_code, theirs.bits, theirs.lanes) == element.to("dlpack")


def test_frameworks_own_objects_are_understood():
    torch, jnp, paddle = need("torch"), need("jax.numpy"), need("paddle")
    hal = need("iree.runtime").HalElementType
    spellings = [
        *(torch.bfloat16, jnp.bfloat16, paddle.bfloat16, ml_dtypes.bfloat16, hal.BFLOAT_16),
        *(paddle.base.core.VarDesc.VarType.BF16, np.dtype(ml_dtypes.bfloat16)),
    ]

    assert {dtype(spelling) for spelling in spellings} == {DType["bfloat16"]}
    assert dtype(torch.float4_e2m1fn_x2).to("torch") is torch.float4_e2m1fn_x2
    assert dtype("fp32").to("paddle") == paddle.float32


@pytest.mark.parametrize("element", [d for d in DType if "float" in d.name], ids=str)
def test_format_fields_agree_with_ml_dtypes(element):
    info = ml_dtypes.finfo(element.to("numpy"))

    assert (element.bits, element.max) == (info.bits, float(info.max))
    assert (element.exponent_bits, element.mantissa_bits) == (info.nexp, info.nmant)


@pytest.mark.parametrize(
    ("name", "spellings"),
    [
        ("bfloat16", ["bf16", "BF16", "BFloat16", "torch.bfloat16", " jnp.bfloat16 "]),
        ("float16", ["half", "fp16", "F16", "torch.half"]),
        ("float32", ["torch.float32", "torch.float", "FP32", np.float32, np.dtype(">f4")]),
        ("float8_e4m3fn", ["e4m3", "F8_E4M3", "fp8_e4m3", "e4m3fn"]),
        ("float8_e4m3", ["float8_e4m3"]),
        ("float4_e2m1fn", ["fp4", "e2m1", "float4_e2m1fn_x2", (17, 4, 2)]),
        ("bool", [bool, "BOOL", np.bool_]),
    ],
)
def test_common_spellings(name, spellings):
    assert {dtype(spelling).name for spelling in spellings} == {name}


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ("float", "ambiguous: say float32 or float64"),
        (float, "ambiguous"),
        ("i8", "NumPy counts bytes"),
        ("float33", "no known dtype"),
        (20, "needs system="),
        (None, "no known dtype"),
        ([], "no known dtype"),
        (np.dtype("U3"), "no known dtype"),
        ((2, 16, 4), "no known dtype"),
    ],
)
def test_what_is_not_one_type_is_refused(value, cause):
    with pytest.raises(ferrule.DTypeError, match=cause):
        dtype(value)


def test_unknown_systems_and_numbers_are_named():
    with pytest.raises(ferrule.DTypeError, match="unknown system 'mlx'; the systems are numpy"):
        dtype("float32").to("mlx")
    with pytest.raises(ferrule.DTypeError, match="17 is no known dtype in xla"):
        dtype(17, system="xla")
    assert dtype(17, system="xla", default=None) is None


def test_sizes_scales_and_pickling():
    assert [dtype(n).nbytes(5) for n in ("fp4", "e2m3", "int1", "bf16")] == [3, 4, 1, 10]
    assert dtype("uint8").as_scale() is dtype("e8m0")
    assert dtype("float32").as_scale() is dtype("float32")
    assert pickle.loads(pickle.dumps(dtype("e5m2"))) is dtype("e5m2")


def test_codes_are_numbered_as_in_xla():
    text = header("jaxlib", "include/xla/ffi/api/c_api.h")
    theirs = {name: int(n) for name, n in re.findall(r"XLA_FFI_Error_Code_(\w+) = (\d+)", text)}

    assert theirs == {code.name: code for code in ferrule.Code if code <= 16}


def test_errors_pickle_with_their_code_and_notes():
    error = ferrule.ShapeError("too wide", code=ferrule.Code.OUT_OF_RANGE)
    error.add_note("while testing")

    copy = pickle.loads(pickle.dumps(error))

    assert (type(copy), str(copy), copy.code) == (ferrule.ShapeError, "too wide", error.code)
    assert copy.__notes__ == ["while testing"]
    assert isinstance(copy, RuntimeError)
