"""ferrule.iree, with the real compiler and runtime."""

import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

import ferrule
from ferrule import Code
from ferrule.sources.iree.runtime import Entry
from tests.sources.support import HERE, check_everywhere, declare_rms_norm, implemented
from tests.support import need

need("iree.runtime")
COMPILER = need("iree.compiler")


def compiled(text):
    flags = ["--iree-llvmcpu-target-cpu=generic"]
    return COMPILER.compile_str(text, target_backends=["llvm-cpu"], extra_args=flags)


@pytest.fixture(scope="module")
def vmfb():
    return compiled((HERE / "iree_kernels.mlir").read_text())


@pytest.fixture
def addresses(monkeypatch):
    """Where the buffers lie that IREE is given."""
    seen, share = [], Entry._share

    def recording(self, slot, array):
        seen.append(array.ctypes.data)
        return share(self, slot, array)

    monkeypatch.setattr(Entry, "_share", recording)
    return seen


def aligned(values, offset=0):
    memory = np.empty(values.nbytes + 128, np.uint8)
    array = np.ndarray(values.shape, values.dtype, memory, -memory.ctypes.data % 64 + offset)
    array[...] = values
    return array


def test_rms_norm_passes_the_check(vmfb):
    kernel = declare_rms_norm("float32")
    kernel.implement(ferrule.iree(vmfb, "rms_norm"))
    check_everywhere(kernel)


def test_a_function_with_static_results_is_a_kernel_as_it_is(vmfb, tmp_path):
    (tmp_path / "module.vmfb").write_bytes(vmfb)
    add, x = ferrule.iree(tmp_path / "module.vmfb", "add"), np.arange(4).astype(ml_dtypes.bfloat16)
    assert add(x, x).tolist() == [0, 2, 4, 6]
    with pytest.raises(ferrule.DTypeError, match="expected to be bfloat16, but got float32"):
        add(x, x.astype(np.float32))
    with pytest.raises(ferrule.SignatureError, match="does not say how large"):
        ferrule.iree(vmfb, "same")(x)


@pytest.mark.parametrize(
    ("offset", "share", "shared"),
    [(0, True, True), (2, True, False), (0, False, False), (0, None, False)],
)
def test_aligned_inputs_are_shared_after_the_first_call(vmfb, addresses, offset, share, shared):
    add = ferrule.iree(vmfb, "add", share=share)
    x = aligned(np.arange(4).astype(ml_dtypes.bfloat16), offset)
    x.flags.writeable = False
    for _ in range(2):
        assert add(x, x).tolist() == [0, 2, 4, 6]
    assert (addresses[-1] == x.ctypes.data) is shared


def test_by_default_inputs_are_copied_whatever_the_module_does(addresses):
    jax, x = need("jax"), aligned(np.ones(4, np.float32))

    def branching(x):
        return jax.lax.while_loop(lambda y: y.sum() < 7, lambda y: 2 * y, x)

    for function in (lambda x: 2 * x, branching):
        double = ferrule.iree(compiled(jax.jit(function).lower(x).as_text()), "main")
        for _ in range(2):
            assert double(x).tolist() == [2] * 4
        assert addresses[-1] != x.ctypes.data


def test_fp8_passes_and_a_result_must_have_the_declared_shape(vmfb):
    same, x = ferrule.iree(vmfb, "same"), np.arange(4).astype(ml_dtypes.float8_e4m3fn)
    assert implemented("(x: T[n]) -> (y: T[n])", same)(x).tolist() == [0, 1, 2, 3]
    with pytest.raises(ferrule.ShapeError, match=r"y is expected to be \(3,\)"):
        implemented("(x: T[n]) -> (y: T[n - 1])", same)(x)


def test_a_module_lowered_from_jax_keeps_its_unsigned_and_bool_types():
    def function(x, keep):
        return x * keep + np.uint8(200), x > 1

    arguments = np.uint8([1, 2, 3]), np.array([True, False, True])
    module = compiled(need("jax").jit(function).lower(*arguments).as_text())
    found = ferrule.iree(module, "main")(*arguments)
    for actual, expected in zip(found, function(*arguments), strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)


def test_a_result_with_storage_is_written_straight_to_the_output(vmfb, addresses):
    y = ferrule.iree(vmfb, "square_into")(np.int32([1, 2, 3, 4]))
    assert y.tolist() == [1, 4, 9, 16]
    assert addresses[-1] == y.ctypes.data


def test_an_input_that_the_module_reuses_is_never_written(vmfb):
    put, x = ferrule.iree(vmfb, "put", share=True), aligned(np.zeros(16, np.float32))
    # The first call stores what is there already, so comparing values would miss the write.
    for value in (0, 5, 6):
        assert put(x, np.int32([[3]]), np.float32([value]))[3] == value
        assert not x.any()


def test_by_default_a_write_for_some_data_alone_does_not_reach_the_input(vmfb):
    put, x = ferrule.iree(vmfb, "put_if"), aligned(np.zeros(16, np.float32))
    for wanted in (0, 1):
        assert put(wanted, x, np.int32([[3]]), np.float32([5]))[3] == 5 * wanted
        assert not x.any()


def test_a_result_can_go_to_a_mut_array(vmfb):
    def reference(x, at, value):
        x[at[0, 0]] = value[0]

    rest = "(mut x: float32[16], at: int32[1, 1], value: float32[1]) -> ()"
    values = {"at": lambda rng, shape, sizes: rng.integers(0, 16, shape)}
    put = implemented(rest, ferrule.iree(vmfb, "put"))
    ferrule.testing.check(put, reference, values=values, frameworks=[])


# DEFERRED is no failure to IREE's virtual machine, which tries again.
@pytest.mark.parametrize("code", [c for c in Code if c not in (Code.OK, Code.DEFERRED)])
def test_every_status_arrives_as_its_code(vmfb, code):
    fail, x = ferrule.iree(vmfb, "fail_unless_zero"), np.int32([1, 2, 3, 4])
    with pytest.raises(ferrule.Error, match="as asked") as caught:
        fail(int(code), x)
    assert caught.value.code is code
    assert fail(0, x).tolist() == [1, 2, 3, 4]


def test_an_integer_is_never_cut_short(vmfb):
    with pytest.raises(ferrule.Error, match="i32 cannot hold"):
        ferrule.iree(vmfb, "fail_unless_zero")(2**32, np.int32([1, 2, 3, 4]))


@pytest.mark.parametrize(
    ("rest", "size", "words"),
    [
        ("(x: int32[n]) -> (y: int32[n])", 5, "INVALID_ARGUMENT.*mismatch"),
        ("(x: int32[n]) -> (y: float32[n])", 4, "y is expected to be int32"),
        ("(x: int32[n], k: int = 1) -> (y: int32[n])", 4, "does not fit"),
    ],
)
def test_a_signature_that_the_module_contradicts_is_refused(vmfb, rest, size, words):
    with pytest.raises(ferrule.Error, match=words):
        implemented(rest, ferrule.iree(vmfb, "square_into"))(np.ones(size, np.int32))


def test_what_is_no_module_or_no_function_is_refused(vmfb, tmp_path):
    for content in (b"", b"func.func @main()" * 9, vmfb[: len(vmfb) // 2]):
        with pytest.raises(ferrule.Error, match="cannot load the IREE module"):
            ferrule.iree(content, "add")
    with pytest.raises(ferrule.Error, match=r"cannot read .*absent\.vmfb"):
        ferrule.iree(tmp_path / "absent.vmfb", "add")
    with pytest.raises(ferrule.Error, match=r"no function absent; it has .*rms_norm"):
        ferrule.iree(vmfb, "absent")


def test_a_forked_child_can_call_and_the_parent_exits_quietly(vmfb, tmp_path):
    (tmp_path / "module.vmfb").write_bytes(vmfb)
    program = """if True:
        import os, signal, ferrule, numpy as np
        square, x = ferrule.iree("module.vmfb", "square_into"), np.int32([1, 2, 3, 4])
        square(x)
        if os.fork() == 0:
            signal.alarm(60)
            print(square(x), flush=True)
            os._exit(0)
        os.wait()
    """
    command = [sys.executable, "-W", "ignore", "-c", program]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout, done.stderr) == (0, "[ 1  4  9 16]\n", "")
