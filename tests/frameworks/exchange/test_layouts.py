"""Arrays that the frameworks' own DLPack calls refuse, or get wrong."""

import itertools

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import ferrule
from ferrule.core.memory import RawArray
from tests.frameworks.exchange.at_hand import FRAMEWORKS, aligned, at_hand, values_of
from tests.support import need, run_python

X = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
OTHERS = list(FRAMEWORKS)[1:]


@pytest.fixture(params=OTHERS)
def target(request):
    return at_hand(request.param)


def assert_needs_a_copy(x, target, expected, reason):
    assert_array_equal(values_of(ferrule.to(x, target)), expected, strict=True)
    with pytest.raises(ferrule.Error, match=f"copy=False.*{reason}"):
        ferrule.to(x, target, copy=False)


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_numpys_narrow_floats_go_there_and_back_at_one_address(target, name):
    x = aligned(X.astype(getattr(ml_dtypes, name)))

    back = ferrule.to(ferrule.to(x, target.name, copy=False), "numpy", copy=False)

    assert (back.ctypes.data, back.dtype, back.shape) == (x.ctypes.data, x.dtype, x.shape)


def test_a_wide_integer_is_not_narrowed_for_jax():
    with need("jax").enable_x64(False), pytest.raises(ferrule.DTypeError, match="x64"):
        ferrule.to(np.array([2**40 + 5]), "jax")


@pytest.mark.parametrize("name", ["numpy", "jax", "paddle", "iree"])
def test_torchs_lazy_conjugate_and_sign_are_applied(name):
    at_hand(name)
    z = np.array([1 + 2j, 3 - 4j], np.complex64)
    lazy = need("torch").tensor(z).conj()

    assert_needs_a_copy(lazy, name, z.conj(), "conjugation")
    assert_needs_a_copy(lazy.imag, name, -z.imag, "sign")


def test_negative_strides_are_copied(target):
    assert_needs_a_copy(
        aligned(np.arange(17, dtype="f4"))[::-1],
        target.name,
        np.arange(17, dtype="f4")[::-1],
        "negative",
    )


def test_a_reversed_paddle_tensor_reaches_torch():
    need("torch")
    assert_needs_a_copy(need("paddle").to_tensor(X)[::-1], "torch", X[::-1], "negative")


@pytest.mark.parametrize("name", ["jax", "iree"])
def test_memory_off_64_bytes_is_copied_for_jax_and_iree(name):
    at_hand(name)
    assert_needs_a_copy(aligned(X, offset=16), name, X, "aligned to 64")


def test_elements_off_their_own_alignment_are_copied(target):
    records = aligned(np.zeros(6, [("value", "f4"), ("tag", "u1")]))
    records["value"] = np.arange(6)

    assert_needs_a_copy(aligned(X, offset=1), target.name, X, "aligned")
    assert_needs_a_copy(records["value"], target.name, np.arange(6, dtype="f4"), "fraction")


def test_the_other_byte_order_is_copied(target):
    assert_needs_a_copy(X.astype(X.dtype.newbyteorder()), target.name, X, "byte order")


@pytest.mark.parametrize("axes", list(itertools.permutations(range(3))))
def test_permuted_axes_are_shared_by_all_but_iree(target, axes):
    x = aligned(X).transpose(axes)

    y = ferrule.to(x, target.name)

    assert_array_equal(values_of(y), x)
    assert (target.address(y) == x.ctypes.data) == (target.name != "iree" or axes == (0, 1, 2))
    assert_array_equal(ferrule.to(y, "numpy"), x)
    if target.name in ("torch", "jax", "paddle"):
        assert_array_equal(values_of((y + y).reshape((-1,))), 2 * x.reshape(-1))


@pytest.mark.parametrize(
    "index", [np.s_[:, ::2], np.s_[1:, 1:, 1:], np.s_[:, None, 0], np.s_[1, 2, 3, ...]]
)
def test_slices_keep_their_values_in_both_directions(target, index):
    y = ferrule.to(aligned(X)[index], target.name)

    assert_array_equal(values_of(y), X[index], strict=True)
    assert_array_equal(ferrule.to(y, "numpy"), X[index], strict=True)


def test_a_broadcast_keeps_its_values(target):
    x = need("torch").tensor(X[0, 0]).expand(3, 4)

    assert_array_equal(values_of(ferrule.to(x, target.name)), np.tile(X[0, 0], (3, 1)))


@pytest.mark.parametrize("shape", [(0,), (3, 0), (0, 3)])
def test_an_empty_array_needs_no_copy(target, shape):
    y = ferrule.to(np.zeros(shape, np.float32)[::-1], target.name, copy=False)

    assert tuple(y.shape) == shape
    assert_array_equal(ferrule.to(y, "numpy", copy=False), np.zeros(shape, "f4"), strict=True)


def test_a_numpy_scalar_becomes_an_array(target):
    assert_needs_a_copy(np.float32(2.5), target.name, np.array(2.5, np.float32), "scalar")


def test_a_slice_of_paddles_is_shared_with_jax():
    jax, x = at_hand("jax"), need("paddle").arange(32, dtype="float32")[16:]

    y = ferrule.to(x, "jax", copy=False)

    assert jax.address(y) == x.data_ptr()
    assert_array_equal(y, np.arange(16, 32))


def test_fp4_has_the_same_shape_and_values_everywhere():
    jnp, torch = need("jax").numpy, need("torch")
    values = np.array([[0.5, 1, 1.5, 2], [3, 4, 6, -6]], ml_dtypes.float4_e2m1fn)

    tensor = ferrule.to(values, "torch")
    array = ferrule.to(tensor, "jax")

    assert tensor.view(torch.uint8).tolist() == [[0x21, 0x43], [0x65, 0xF7]]
    assert_array_equal(array.astype(jnp.float32), values.astype(np.float32))
    for source in (
        tensor[:, 1:],
        ferrule.to(tensor[:, 1:], "jax"),
        ferrule.to(tensor[:, 1:], "tvm"),
    ):
        assert_array_equal(ferrule.to(source, "numpy"), values[:, 2:], strict=True)
    with pytest.raises(ferrule.ShapeError, match="must be a multiple of 2"):
        ferrule.to(array[:, :3], "torch")


def test_negative_int4_keeps_its_value_whatever_the_upper_bits():
    torch = need("torch")
    x = torch.tensor([-8, -3, 7, -1], dtype=torch.int8).view(torch.int4)

    for name in ("numpy", "jax"):
        at_hand(name)
        assert np.asarray(ferrule.to(x, name)).astype(int).tolist() == [-8, -3, 7, -1]


@pytest.fixture
def mapped(tmp_path):
    X.tofile(tmp_path / "x")
    return np.memmap(tmp_path / "x", np.float32, "r", shape=X.shape)


def test_read_only_memory_becomes_writable_only_on_request(target, mapped):
    y, insisted = ferrule.to(mapped, target.name), ferrule.to(mapped, target.name, copy=False)

    assert_array_equal(values_of(y), X)
    assert (target.address(y) == mapped.ctypes.data) == (target.name == "jax")
    assert target.address(insisted) == mapped.ctypes.data


def test_kernels_read_a_memory_map_and_a_jax_array_but_write_neither(mapped):
    double_ = ferrule.kernel("exchange::double_(mut x: float32[*s]) -> ()")
    double_.implement(lambda x: np.multiply(x, 2, out=x))
    negate = ferrule.kernel("exchange::negate(x: float32[*s]) -> (y: float32[*s])")
    negate.implement(lambda x, y: np.negative(x, out=y))
    array = need("jax").numpy.array(X)

    for x in (mapped, ferrule.to(array, "numpy", copy=False)):
        assert_array_equal(negate(x), -X)
        with pytest.raises(ferrule.ShapeError, match="read-only"):
            double_(x)
        with pytest.raises(ValueError, match="WRITEABLE"):
            x.flags.writeable = True
    assert_array_equal(double_(array), 2 * X)
    assert_array_equal(array, X)
    assert ferrule.to(array, "numpy", copy=True).flags.writeable


def test_donating_a_shared_array_changes_neither_side():
    jax = need("jax")
    step = jax.jit(lambda x: x + 1, donate_argnums=0)
    ours, theirs = aligned(X), jax.numpy.array(X) + 0
    view = ferrule.to(theirs, "numpy", copy=False)

    jax.block_until_ready((step(ferrule.to(ours, "jax", copy=False)), step(theirs)))

    assert_array_equal(ours, X)
    assert_array_equal(view, X)


def test_a_jax_result_is_finished_before_it_is_shared():
    x = need("jax").numpy.ones((512, 512))

    assert ferrule.to(x @ x @ x, "numpy", copy=False).min() == 512**2


def test_raw_arrays_are_a_source():
    torch = need("torch")
    bits = X.astype(ml_dtypes.bfloat16).view(np.uint16)
    pairs = RawArray(np.array([[0x21, 0xF7]], np.uint8), "float4_e2m1fn")

    tensor = ferrule.to(RawArray(bits, "bfloat16"), "torch", copy=False)

    assert (tensor.dtype, tensor.data_ptr()) == (torch.bfloat16, bits.ctypes.data)
    assert ferrule.to(pairs, "torch", copy=False).dtype == torch.float4_e2m1fn_x2
    assert ferrule.to(pairs, "numpy").astype(float).tolist() == [[0.5, 1, 6, -6]]


def test_parameters_are_shared_without_their_graph():
    torch, paddle = need("torch"), need("paddle")
    for x in (torch.nn.Parameter(torch.tensor(X)), paddle.to_tensor(X, stop_gradient=False)):
        assert ferrule.to(x, "numpy", copy=False).ctypes.data == x.data_ptr()


def test_an_iree_program_reads_a_shared_array_and_its_result_is_shared():
    compiler, iree = need("iree.compiler"), at_hand("iree")
    source = """func.func @twice(%x: tensor<4xf32>) -> tensor<4xf32> {
        %y = arith.addf %x, %x : tensor<4xf32>
        return %y : tensor<4xf32> }"""
    binary = compiler.compile_str(source, target_backends=["vmvx"])
    module = iree.runtime.load_vm_flatbuffer(binary, driver="local-task")

    result = module.twice(ferrule.to(aligned(X[0, 1]), "iree", copy=False))

    assert_array_equal(ferrule.to(result, "numpy", copy=False), 2 * X[0, 1])
    assert_array_equal(ferrule.to(result._buffer_view, "numpy", copy=False), 2 * X[0, 1])


def test_an_array_on_several_devices_is_gathered():
    need("jax")
    source = """
        import jax, numpy as np, pytest, ferrule
        jax.config.update("jax_num_cpu_devices", 2)
        mesh = jax.make_mesh((2,), ("rows",))
        x = jax.device_put(np.arange(4, dtype="f4"), jax.NamedSharding(mesh, jax.P("rows")))
        second = jax.device_put(np.ones(2, "f4"), jax.devices()[1])
        print(ferrule.to(x, "numpy").tolist(), ferrule.to(second, "numpy", copy=False).tolist())
        pytest.raises(ferrule.Error, ferrule.to, x, "numpy", copy=False).match("several devices")
        pytest.raises(ferrule.DeviceError, ferrule.device, x).match("2 devices")
        assert ferrule.device(second).to("jax") == jax.devices()[1]
        with jax.default_device(jax.devices()[1]):
            assert ferrule.backend("cpu").device() == ferrule.device("cpu")
    """
    assert run_python(source) == "[0.0, 1.0, 2.0, 3.0] [1.0, 1.0]\n"


def deleted_array():
    array = need("jax").numpy.ones(2)
    array.delete()
    return array


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: [1.0], "expected an array, a DLPack producer or a capsule, but got list"),
        (lambda: np.array(["a"]), "no known dtype"),
        (lambda: np.ma.masked_array(X), "mask"),
        (lambda: np.zeros((1,) * 10), "the rank is 10, and at most 9 in paddle"),
        (lambda: need("torch").ones(2).to_sparse(), "sparse"),
        (lambda: need("torch").ones(2, device="meta"), "meta tensor has no memory"),
        (lambda: need("jax").random.key(0), "PRNGKeyArray|key<fry>"),
        (deleted_array, "deleted"),
    ],
)
def test_what_cannot_be_exchanged_is_named(make, message):
    need("paddle")
    with pytest.raises(ferrule.Error, match=message):
        ferrule.to(make(), "paddle")


def test_a_tracer_is_refused():
    with pytest.raises(ferrule.Error, match="being traced"):
        need("jax").jit(lambda x: ferrule.to(x, "numpy"))(X)


def test_wrong_options_are_named():
    with pytest.raises(ferrule.Error, match="unknown target 'cupy'; there are numpy, torch"):
        ferrule.to(X, "cupy")
    with pytest.raises(ferrule.Error, match="copy is expected to be None, True or False"):
        ferrule.to(X, "numpy", copy="never")
