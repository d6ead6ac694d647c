"""Which copy of a library is used, and what is said when none will do."""

import ctypes
import dataclasses
import sys

import pytest

import ferrule
from ferrule.cuda import Library, locate, symbols
from tests.cuda.stand_in import compile_library, cuda_headers
from tests.support import run_python


def unavailable(spec):
    with pytest.raises(ferrule.Error) as caught:
        Library(spec)
    assert caught.value.code == ferrule.Code.UNAVAILABLE
    return str(caught.value)


def test_importing_loads_no_library():
    loaded = run_python("""
        import re, sys, ferrule
        ferrule.cuda.Library, ferrule.CudaError, ferrule.NcclError, ferrule.triton
        print(re.findall(r"lib(?:cuda|cudart|nccl)\\.so", open("/proc/self/maps").read()))
        print([name for name in ("torch", "triton", "cuda") if name in sys.modules])
    """)
    assert loaded.split() == ["[]", "[]"]


def test_a_missing_driver_lists_what_was_tried(no_driver):
    message = unavailable(symbols.DRIVER)
    assert all(part in message for part in ("this process", "cuda-pathfinder", "libcuda.so.1"))


def test_pathfinder_is_optional(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.pathfinder", None)
    message = unavailable(dataclasses.replace(symbols.NCCL, stem="absent"))
    assert "cuda-pathfinder: not installed" in message and "libabsent.so.2" in message


@pytest.mark.parametrize(
    ("stem", "flag", "problem"),
    [
        (
            "old",
            "-DDRIVER_VERSION=11040",
            "(version 11040) is too old; Ferrule needs version 12000",
        ),
        ("partial", "-DWITHOUT_SYNCHRONIZE", "has no symbol cuStreamSynchronize"),
    ],
)
def test_an_unfit_library_is_named(tmp_path, stem, flag, problem):
    path = compile_library("stand_in_driver.cc", tmp_path / f"lib{stem}.so.1", flag)
    ctypes.CDLL(path)
    message = unavailable(dataclasses.replace(symbols.DRIVER, stem=stem))
    assert problem in message and str(path) in message


def test_the_table_names_the_symbols_that_the_header_does():
    header = (cuda_headers() / "cuda.h").read_text()
    for name in symbols.DRIVER.functions:
        renames = [line.split() for line in header.splitlines() if f"#define {name} " in line]
        wanted = {words[2] for words in renames if words[2].startswith("cu")} or {name}
        assert {symbols.DRIVER.renamed.get(name, name)} == wanted


def test_the_driver_through_python(driver):
    library = ferrule.cuda.driver()
    assert library.path == locate.loaded_path(symbols.DRIVER) and library.version >= 12000
    error = library.status("cuDeviceGet", ctypes.byref(ctypes.c_int()), 99)
    assert isinstance(error, ferrule.CudaError)
    assert (error.system, error.result, error.name) == (
        "CUresult",
        101,
        "CUDA_ERROR_INVALID_DEVICE",
    )
    assert "unknown result (CUresult 4321)" in str(library.error(4321))


def test_the_loaded_copies_come_first_and_their_pending_error_is_the_calls(tmp_path):
    """The library knows nothing of Ferrule's export macro, so this is the best-effort check."""
    driver = compile_library("stand_in_driver.cc", tmp_path / "libcuda.so.580.1")
    runtime = compile_library("stand_in_runtime.cc", tmp_path / "libcudart-1a2b3c4d.so.13.0")
    source = """
        extern "C" void stand_in_leave_error(int);
        extern "C" int __tvm_ffi_leave(void*, const long* values, int, void*) {
          stand_in_leave_error(values[3]);
          return 0;
        }"""
    run_python(
        f"""
        import ctypes, numpy as np, ferrule
        from tests.cuda.device_arrays import put
        driver, runtime = ctypes.CDLL("{driver}"), ctypes.CDLL("{runtime}")
        driver.stand_in_attach(None, (ctypes.c_int * 1)(90), 1)
        assert ferrule.cuda.driver().path == "{driver}"
        assert ferrule.cuda.runtime().path == "{runtime}"

        leave = ferrule.kernel("foreign::leave(x: float32[n], error: int) -> ()")
        for backend in ("cpu", "cuda"):
            leave.implement(ferrule.cpp({source!r}, "leave", flags=["{runtime}"]), backend=backend)
        host = np.zeros(1, np.float32)
        x = put(host, 0)
        try:
            leave(x, 700)
        except ferrule.CudaError as error:
            assert (error.result, error.fatal) == (700, True)
            assert str(error).startswith("CUDA error: ") and "foreign::leave" in str(error)
        else:
            raise AssertionError("the pending error was lost")
        assert runtime.cudaPeekAtLastError() == 0 == runtime.stand_in_waits()
        leave(x, 0)

        assert ferrule.cuda.runtime().status("cudaSetDevice", 9).result == 101
        assert runtime.cudaPeekAtLastError() == 0  # Or the next kernel would be blamed.

        leave(host, 2)
        assert runtime.cudaPeekAtLastError() == 2
        """,
    )
