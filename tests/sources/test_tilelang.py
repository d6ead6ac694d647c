"""ferrule.tilelang, with the real TileLang."""

import numpy as np
import pytest

import ferrule
from ferrule.sources.tilelang import build as tilelang_build
from tests.sources.support import check_everywhere, declare, declare_rms_norm, need_program
from tests.support import need

T = need("tilelang.language")
need_program("c++")
m, n, step = T.dynamic("m"), T.dynamic("n"), T.dynamic("step")


def rms_norm_program(dtype):
    @T.prim_func
    def rms_norm(
        x: T.Tensor((m, n), dtype),
        w: T.Tensor((n,), dtype),
        eps: T.float32,
        y: T.Tensor((m, n), dtype),
    ):
        with T.Kernel(m, threads=1) as row:
            squares = T.alloc_local((1,), "float32")
            squares[0] = 0
            for i in T.serial(n):
                squares[0] += T.cast(x[row, i], "float32") * T.cast(x[row, i], "float32")
            for i in T.serial(n):
                scale = T.rsqrt(squares[0] / n + eps)
                y[row, i] = T.cast(x[row, i], "float32") * scale * T.cast(w[i], "float32")

    return rms_norm


@T.prim_func
def mixed(
    largest: T.Tensor((n,), "float32"),
    x: T.StridedTensor((n,), (step,), "float32"),
    total: T.Tensor((n,), "float32"),
    offset: T.int32,
):
    with T.Kernel(T.ceildiv(n, 64), threads=32) as block:
        for i in T.Parallel(64):
            at = block * 64 + i
            largest[at] = T.max(T.exp(x[at]), total[at]) + (at + offset)
            total[at] += x[at]


@T.prim_func
def matmul(
    A: T.Tensor((32, 48), "float32"),
    B: T.Tensor((48, 16), "float32"),
    C: T.Tensor((32, 16), "float32"),
):
    with T.Kernel(2) as block:
        a, b = T.alloc_local((16, 16), "float32"), T.alloc_local((16, 16), "float32")
        c = T.alloc_local((16, 16), "float32")
        T.clear(c)
        for k in T.serial(3):
            T.copy(A[block * 16, k * 16], a)
            T.copy(B[k * 16, 0], b)
            T.gemm(a, b, c)
        T.copy(c, C[block * 16, 0])


@T.prim_func
def halves(x: T.Tensor((n,), "float32"), y: T.Tensor((n // 2, 2 * n + 1), "float32")):
    with T.Kernel(1, threads=1):
        y[0, 0] = x[0]


def declared(kernel):
    return str(kernel.signature).partition("::")[2]


@pytest.fixture(scope="module")
def rms_norm():
    return ferrule.tilelang(rms_norm_program("float32"), name="tiles::rms_norm")


def test_the_signature_comes_from_the_buffers(rms_norm):
    assert str(rms_norm.signature) == (
        "tiles::rms_norm(x: float32[m, n], w: float32[n], eps: float) -> (y: float32[m, n])"
    )
    assert rms_norm.backends == ("cpu", "cuda")


def test_rms_norm_passes_the_check(rms_norm):
    kernel = declare_rms_norm()
    kernel.implement(rms_norm, dtypes="float32")
    kernel.implement(ferrule.tilelang(rms_norm_program("bfloat16")), dtypes="bfloat16")
    assert not [why for why in check_everywhere(kernel).skipped if "no implementation" in why]


def test_arguments_that_disagree_on_a_dim_never_reach_the_program(rms_norm):
    with pytest.raises(ferrule.ShapeError, match="n = 8, fixed by x"):
        rms_norm(np.ones((2, 8), np.float32), np.ones(4, np.float32), 1e-6)


def test_outputs_first_mut_strides_and_parallel_loops():
    kernel = ferrule.tilelang(mixed)
    assert declared(kernel) == (
        "mixed(strided x: float32[n], mut total: float32[n], offset: int) -> (largest: float32[n])"
    )

    def reference(x, total, offset):
        return total + x, np.maximum(np.exp(x), total) + np.arange(len(x)) + offset

    need("torch"), need("jax")
    ferrule.testing.check(kernel, reference, frameworks=["torch", "jax"])
    with pytest.raises(ferrule.Error, match=f"offset is {2**31}, but") as caught:
        kernel(np.ones(1, np.float32), np.ones(1, np.float32), 2**31)
    assert caught.value.code is ferrule.Code.OUT_OF_RANGE


def test_tile_copies_tell_inputs_from_outputs():
    kernel = ferrule.tilelang(matmul)
    assert declared(kernel) == (
        "matmul(A: float32[32, 48], B: float32[48, 16]) -> (C: float32[32, 16])"
    )
    ferrule.testing.check(kernel, np.matmul, frameworks=[])


def test_computed_sizes_mean_what_they_do_in_the_program():
    for size in (4, 5):
        assert ferrule.tilelang(halves)(np.ones(size, np.float32)).shape == (2, 2 * size + 1)


def test_out_idx_overrides_what_is_an_output():
    assert "mut C: float32[32, 16]) -> ()" in declared(ferrule.tilelang(matmul, out_idx=[]))
    with pytest.raises(ferrule.SignatureError, match="out_idx 3 is not a buffer"):
        ferrule.tilelang(mixed, out_idx=3)


@pytest.mark.parametrize(
    ("rest", "words"),
    [
        ("(x: float64[m, n], w: float64[n], eps: float) -> (y: float64[m, n])", "to be float32"),
        ("(x: float32[n], w: float32[n], eps: float) -> (y: float32[n])", "does not fit"),
        ("(x: float32[m, n], w: float32[n]) -> (y: float32[m, n])", "takes x, w, eps, y"),
        ("(x: float32[m, n], w: float32[n], eps: float, y: float32[m, n]) -> ()", "writes to y"),
    ],
)
def test_a_program_that_does_not_fit_a_signature_is_refused(rms_norm, rest, words):
    kernel = declare(rest)
    kernel.implement(rms_norm)
    arguments = [
        np.ones((2,) * len(p.dims), p.dtype.name) if hasattr(p, "dims") else 0.1
        for p in kernel.signature.inputs
    ]
    with pytest.raises(ferrule.Error, match=words):
        kernel(*arguments)


def test_what_is_no_program_is_refused():
    with pytest.raises(ferrule.SignatureError, match=r"takes a T\.prim_func, but got function"):
        ferrule.tilelang(rms_norm_program)


def test_for_cuda_it_is_tilelangs_own_function(tmp_path, monkeypatch):
    need_program("nvcc")
    monkeypatch.setenv("TILELANG_CACHE_DIR", str(tmp_path))
    function = tilelang_build.cuda_function(rms_norm_program("float32"), {}, 80)
    x, w = np.ones((2, 4), np.float32), np.ones(4, np.float32)
    # Its own checks run before it needs a device.
    with pytest.raises(RuntimeError, match="device_type mismatch, expected cuda"):
        function(x, w, 1e-6, x.copy())
