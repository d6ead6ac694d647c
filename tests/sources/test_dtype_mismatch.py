"""The two functions with which generated code reports a wrong dtype."""

import pytest

import ferrule
from tests.support import need, run_python

FLOAT32 = (2, 32, 1)


def failure(name, *arguments):
    with pytest.raises(RuntimeError) as caught:
        need("tvm_ffi").get_global_func(f"ferrule.error.{name}")(*arguments)
    return str(caught.value)


def test_the_named_form():
    message = failure("dtype_mismatch", "gemm", "A", 2, 16, 4, *FLOAT32)
    assert message == "gemm: dtype of A is expected to be float32, but got float16x4"


def test_the_unnamed_form():
    message = failure("dtype_mismatch_unnamed", 4, 16, 1, 0, 8, 1)
    assert message == "dtype mismatch: expected int8, but got bfloat16"


@pytest.mark.parametrize("element", ferrule.DType, ids=str)
def test_types_have_the_names_of_the_table(element):
    message = failure("dtype_mismatch_unnamed", *element.to("dlpack"), *FLOAT32)
    assert message.endswith(f"but got {element.name}")


def test_an_unknown_type_still_reads():
    message = failure("dtype_mismatch_unnamed", 99, 8, 1, *FLOAT32)
    assert message.endswith("but got dtype(code=99, bits=8, lanes=1)")


def test_too_few_arguments_are_refused():
    with pytest.raises(TypeError, match="missing"):
        need("tvm_ffi").get_global_func("ferrule.error.dtype_mismatch_unnamed")(2, 32)


def test_importing_ferrule_registers_both_without_importing_tvm_ffi():
    run_python("""
        import ctypes, sys, ferrule
        assert "tvm_ffi" not in sys.modules
        class Bytes(ctypes.Structure):
            _fields_ = [("data", ctypes.c_char_p), ("size", ctypes.c_size_t)]
        for name in b"ferrule.error.dtype_mismatch", b"ferrule.error.dtype_mismatch_unnamed":
            key, found = Bytes(name, len(name)), ctypes.c_void_p()
            ctypes.CDLL(None).TVMFFIFunctionGetGlobal(ctypes.byref(key), ctypes.byref(found))
            assert found.value, name
    """)
