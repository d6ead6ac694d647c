"""ferrule.cpp: the languages, the cache, and what goes wrong."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import ferrule
from ferrule import Code
from tests.sources.support import (
    C_CONSTANT,
    TEMPLATE,
    check_everywhere,
    declare_rms_norm,
    implemented,
    need_program,
)
from tests.support import need

CONSTANT = "() -> (y: int32[])"
VECTOR = "(x: float32[n]) -> (y: float32[n])"


def constant(source=C_CONSTANT, *flags):
    return implemented(CONSTANT, ferrule.cpp(source, "constant", flags=flags, language="c"))


@pytest.fixture
def compiles(tmp_path, monkeypatch, cache):
    """Counts the C compiler's runs. Each lasts long enough for other processes to arrive."""
    log, script = tmp_path / "log", tmp_path / "counting-cc"
    log.touch()
    pause = 'sleep "${PAUSE:-0}"'
    script.write_text(f'#!/bin/sh\necho >> {log}\n{pause}\nexec {need_program("cc")} "$@"\n')
    script.chmod(0o755)
    monkeypatch.setenv("CC", str(script))
    return lambda: len(log.read_text())


def test_inline_rms_norm_passes_the_check():
    need_program("c++")
    # Without its export, so that the function is found by its name alone.
    source = (TEMPLATE / "rms_norm.cc").read_text().partition("FERRULE_KERNEL")[0]
    kernel = declare_rms_norm()
    kernel.implement(ferrule.cpp(source, "rms_norm"))
    check_everywhere(kernel)


def test_inline_source_becomes_a_library_by_adding_its_export():
    need_program("c++")
    source = """
    #include <cmath>
    void root(ferrule::View<const float> x, ferrule::View<float> y) { y[0] = std::sqrt(x[0]); }
    FERRULE_KERNEL(root, root, "cpu", "inline_library::root(x: float32[1]) -> (y: float32[1])");
    """
    library = ferrule.load(ferrule.cpp(source, "root", flags=["-O0"]).compile())
    assert library.root(np.float32([9])).tolist() == [3]


def test_a_function_written_for_tvm_ffi_needs_no_change():
    need_program("c++")
    source = """
    void negate(tvm::ffi::TensorView x, tvm::ffi::TensorView y) {
      if (x.numel() == 0) TVM_FFI_THROW(ValueError) << "nothing to negate";
      for (int64_t i = 0; i < x.numel(); ++i) {
        static_cast<float*>(y.data_ptr())[i] = -static_cast<float*>(x.data_ptr())[i];
      }
    }"""
    negate = implemented(VECTOR, ferrule.cpp(source, "negate", flags=["-O0"]))
    assert negate(np.float32([1, -2])).tolist() == [-1, 2]
    with pytest.raises(ferrule.Error, match="nothing to negate") as caught:
        negate(np.float32([]))
    assert caught.value.code is Code.INVALID_ARGUMENT


def test_cuda_source_compiles_and_reports_its_failed_launch():
    need_program("nvcc")
    tvm_ffi = need("tvm_ffi")
    source = """
    using ferrule::View;
    __global__ void widen_kernel(View<const ferrule::bfloat16> x, View<float> y) {
      y[threadIdx.x] = x[threadIdx.x];
    }
    ferrule::Status widen(bool launch, std::optional<View<const ferrule::bfloat16>> x,
                          std::optional<View<float>> y) {
      if (x) widen_kernel<<<1, x->size(), 0, static_cast<cudaStream_t>(x->stream())>>>(*x, *y);
      if (launch) FERRULE_RETURN_IF_ERROR(cudaSetDevice(-1), "choosing no device");
      return {};
    }"""
    flags = ["-arch=sm_80", "-Werror", "all-warnings"]
    library = ferrule.cpp(source, "widen", flags=flags).compile()
    assert b"widen_kernel" in library.read_bytes()
    widen = implemented(
        "(launch: bool, x: bfloat16[1]?, y: float32[1]?) -> ()",
        tvm_ffi.load_module(str(library)).widen,
    )
    assert widen(False) is None
    with pytest.raises(ferrule.Error, match=r"cudaSetDevice.*choosing no device"):
        widen(True)


def test_nothing_is_compiled_before_the_first_call_or_twice(compiles):
    kernel = constant(C_CONSTANT, "-DVALUE=1")
    assert compiles() == 0
    assert (kernel(), constant(C_CONSTANT, "-DVALUE=1")()) == (1, 1)
    assert compiles() == 1


def test_other_source_or_other_flags_are_another_library(compiles):
    assert constant(C_CONSTANT, "-DVALUE=1")() == 1
    assert constant(C_CONSTANT, "-DVALUE=2")() == 2
    assert constant(C_CONSTANT.replace("VALUE", "-VALUE"), "-DVALUE=2")() == -2


def test_an_included_header_is_part_of_the_content(compiles, tmp_path):
    folder = tmp_path / "a folder #1"
    folder.mkdir()
    (folder / "constant.c").write_text(f'#include "value.h"\n{C_CONSTANT}')
    for value in (1, 2, 1):
        (folder / "value.h").write_text(f"#define VALUE {value}\n")
        assert implemented(CONSTANT, ferrule.cpp(folder / "constant.c", "constant"))() == value
    assert compiles() == 2


def test_a_damaged_entry_is_compiled_again(compiles):
    function = ferrule.cpp(C_CONSTANT, "constant", flags=["-DVALUE=3"], language="c")
    library = function.compile()
    library.write_bytes(library.read_bytes()[:3000])
    assert implemented(CONSTANT, function)() == 3
    assert compiles() == 2


def test_racing_processes_compile_once_and_all_get_the_library(compiles, monkeypatch):
    monkeypatch.setenv("PAUSE", "1")
    program = f"""if True:
        import ferrule
        kernel = ferrule.kernel("race::constant{CONSTANT}")
        kernel.implement(ferrule.cpp({C_CONSTANT!r}, "constant", flags=["-DVALUE=7"], language="c"))
        print("ready", flush=True)
        input()
        print(kernel())
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    racers = [subprocess.Popen([sys.executable, "-c", program], **pipes) for _ in range(4)]
    assert [racer.stdout.readline() for racer in racers] == ["ready\n"] * 4
    for racer in racers:
        print(file=racer.stdin, flush=True)
    assert [racer.communicate()[0] for racer in racers] == ["7\n"] * 4
    assert compiles() == 1


def test_a_compile_error_shows_the_compilers_message_at_the_authors_line(compiles, tmp_path):
    source = tmp_path / "broken.c"
    source.write_text("\n\nint f(void) { return undeclared_thing; }\n")
    with pytest.raises(ferrule.Error, match=rf"{source}:3:.*undeclared_thing"):
        constant(source)()


def test_an_undefined_function_is_the_linkers_error(compiles):
    with pytest.raises(ferrule.Error, match=r"undefined .*absent"):
        constant(f"int absent(void);{C_CONSTANT}", "-DVALUE=absent()")()


def test_a_missing_symbol_says_how_to_export_it(compiles):
    with pytest.raises(ferrule.Error, match="exports no function constant; define") as caught:
        constant("int unrelated;")()
    assert caught.value.code is Code.NOT_FOUND


@pytest.mark.parametrize(
    ("language", "variable"), [("c", "CC"), ("c++", "CXX"), ("cuda", "CUDACXX")]
)
def test_a_missing_compiler_says_what_to_install(monkeypatch, language, variable):
    monkeypatch.setenv(variable, "no-such-compiler")
    with pytest.raises(ferrule.Error, match=f"no-such-compiler.*install.*set {variable}") as caught:
        ferrule.cpp("", "f", language=language).compile()
    assert caught.value.code is Code.UNAVAILABLE


def test_a_kernel_works_once_its_compiler_is_there(cache, monkeypatch):
    need_program("cc")
    kernel = constant(C_CONSTANT, "-DVALUE=4")
    with monkeypatch.context() as bare:
        bare.delenv("CC", raising=False)
        bare.setenv("PATH", "")
        with pytest.raises(ferrule.Error, match="no compiler: tried cc, gcc, clang"):
            kernel()
    assert kernel() == 4


def test_a_cache_that_cannot_be_written_names_the_setting(cache):
    need_program("cc")
    cache.write_text("a file, not a folder")
    with pytest.raises(ferrule.Error, match="set FERRULE_CACHE_DIR"):
        constant()()


@pytest.mark.parametrize(
    ("arguments", "options", "words"),
    [
        (("kernel.cc", "f"), {}, r"pass pathlib\.Path"),
        ((Path("absent.cc"), "f"), {}, r"cannot read .*absent\.cc"),
        ((b"void f() {}", "f"), {}, "but got bytes"),
        (("", "a::f"), {}, "is an identifier"),
        (("", "f"), {"flags": "-O2 -g"}, "a list of words"),
        (("", "f"), {"language": "rust"}, r"one of c, c\+\+, cuda"),
    ],
)
def test_wrong_arguments_are_refused_at_once(arguments, options, words):
    with pytest.raises(ferrule.Error, match=words):
        ferrule.cpp(*arguments, **options)
