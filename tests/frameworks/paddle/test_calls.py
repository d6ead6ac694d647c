"""What is particular to Paddle. The suite over all adapters has the rest."""

import gc
import itertools
import re
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ferrule
from ferrule.kernels.adapter import adapter_named
from tests.support import need

paddle = need("paddle")
adapter = adapter_named("paddle")
X = np.arange(-6, 6, dtype=np.float32).reshape(3, 4)
_numbers = itertools.count()


def declare(signature, function, vjp=None):
    kernel = ferrule.kernel(f"paddle{next(_numbers)}::kernel{signature}")
    kernel.implement(function)
    if vjp:
        kernel.vjp(vjp)
    return kernel


cube = declare(
    "(x: T[..., n], gain: float = 1.0) -> (y: T[..., n])",
    lambda x, gain, y: np.copyto(y, x**3 * x.dtype.type(gain)),
    lambda inputs, _, cotangents: 3 * inputs[1] * inputs[0] * inputs[0] * cotangents[0],
)
copy = declare("(x: T[*s]) -> (y: T[*s])", lambda x, y: np.copyto(y, x))
add_ = declare("(mut total: float32[*s], x: float32[*s]) -> ()", lambda t, x: np.add(t, x, out=t))


def leaf(values=X):
    return paddle.to_tensor(values, stop_gradient=False)


def to_static(function, **options):
    return paddle.jit.to_static(function, full_graph=True, **options)


@pytest.mark.parametrize(
    "element", [d for d in ferrule.DType if d.to("paddle", default=None) is not None], ids=str
)
def test_every_paddle_type_passes_through_a_kernel_with_any_strides(element):
    bits = np.random.default_rng(0).integers(0, 2, (3, 4 * element.itemsize), np.uint8)
    values = bits.view(element.to("numpy"))

    y = copy(ferrule.to(values.T, "paddle", copy=False))

    assert y.dtype == element.to("paddle")
    assert ferrule.to(y, "numpy").tobytes() == values.T.tobytes()


@pytest.mark.parametrize("index", [np.s_[1:], np.s_[1:, 1:], np.s_[::-1], np.s_[1, 2], np.s_[:0]])
def test_a_slice_is_read_from_its_own_offset(index):
    assert_array_equal(copy(paddle.to_tensor(X)[index]).numpy(), X[index], strict=True)


def test_types_that_paddle_lacks_come_back_as_bytes(run):
    def fill(x, q, s):
        q[...], s[...] = 0x21, 2.0

    kernel = declare("(x: float32[m, n]) -> (q: float4_e2m1fn[m, n], s: float8_e8m0fnu[m])", fill)

    def call(x):
        return kernel(x)

    q, s = run(call)(paddle.to_tensor(X))

    assert_array_equal(q.numpy(), np.full((3, 2), 0x21, np.uint8), strict=True)
    assert_array_equal(s.numpy(), np.full(3, 128, np.uint8), strict=True)


def test_an_output_type_that_paddle_cannot_hold_is_named():
    kernel = declare("(x: float32[*s]) -> (y: float8_e3m4[*s])", lambda x, y: None)

    with pytest.raises(ferrule.DTypeError, match="paddle has no float8_e3m4"):
        kernel(paddle.to_tensor(X))


def test_a_sparse_tensor_is_refused():
    with pytest.raises(ferrule.ShapeError, match="cannot take x: a sparse"):
        copy(paddle.to_tensor(X).to_sparse_coo(2))


def test_a_large_output_is_advised_to_use_huge_pages():
    if not Path("/sys/kernel/mm/transparent_hugepage").exists():
        pytest.skip("the system has no transparent huge pages")
    kernel = declare("(x: float32[*s], n: int) -> (y: uint8[n])", lambda x, n, y: None)

    y = kernel(paddle.to_tensor(X), 2**26)

    pattern = r"^([0-9a-f]+)-([0-9a-f]+) .*?^VmFlags:(.*?)$"
    areas = re.findall(pattern, Path("/proc/self/smaps").read_text(), re.MULTILINE | re.DOTALL)
    middle = y.data_ptr() + 2**25
    (flags,) = (f for low, high, f in areas if int(low, 16) <= middle < int(high, 16))
    assert "hg" in flags.split()


@pytest.mark.parametrize("write", [lambda t, x: add_(t, x), lambda t, x: copy(x, out=t)])
def test_autograd_notices_a_write_to_a_tensor_that_it_saved(write):
    factor = paddle.to_tensor(X)
    loss = (leaf() * factor).sum()

    write(factor, paddle.ones([3, 4]))

    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_kernel_notices_a_write_to_a_tensor_that_it_saved():
    x = leaf() * 1
    y = cube(x)

    x.add_(paddle.ones([3, 4]))

    with pytest.raises(OSError, match="its gradient needs was changed in place"):
        y.sum().backward()


def test_a_parameter_is_written_only_under_no_grad():
    weight, step = leaf(), paddle.ones([3, 4])

    with pytest.raises(ferrule.Error, match="total is written and requires a gradient"):
        add_(weight, step)
    with paddle.no_grad():
        assert add_(weight, step) is weight

    assert_array_equal(weight.numpy(), X + 1)
    assert not weight.stop_gradient


def test_a_gradient_through_a_mut_kernel_is_an_error_when_asked_for(run, capfd):
    def loss(total, x):
        return (add_(total, x) + x).sum()

    total = paddle.to_tensor(X)
    value = run(loss)(total, leaf())

    assert_array_equal(total.numpy(), 2 * X)
    with pytest.raises((OSError, SystemError)) as caught:
        value.backward()
    assert "no vjp; it has mut arguments" in str(caught.value) + capfd.readouterr().err


def test_a_written_tensor_itself_remembers_that_it_has_no_gradient():
    total, x = paddle.zeros([3, 4]), leaf()

    assert add_(total, x) is total
    assert add_(total, x) is total

    with pytest.raises(OSError, match="no vjp"):
        (total + x).sum().backward()


def test_out_is_refused_where_a_gradient_is_required():
    with pytest.raises(ferrule.Error, match="out= cannot be used where a gradient is required"):
        cube(leaf(), out=paddle.zeros([3, 4]))


def test_out_is_written_in_a_static_graph():
    def call(x, out):
        return cube(x, out=out) + out

    out = paddle.zeros([3, 4])

    assert_array_equal(to_static(call)(paddle.to_tensor(X), out).numpy(), 2 * X**3)
    assert_array_equal(out.numpy(), X**3)


def test_a_kernel_with_no_vjp_runs_forward_on_parameters(run):
    def call(x):
        return copy(x)

    assert_array_equal(run(call)(leaf()).numpy(), X)


def test_second_derivatives_follow_the_vjp():
    x = leaf()

    (first,) = paddle.grad(cube(x).sum(), x, create_graph=True)

    assert_array_equal(paddle.grad(first.sum(), x)[0].numpy(), 6 * X)


def test_second_derivatives_pass_through_the_outputs():
    exp = declare(
        "(x: float32[*s]) -> (y: float32[*s])",
        lambda x, y: np.exp(x, out=y),
        lambda _, outputs, cotangents: outputs[0] * cotangents[0],
    )
    x = leaf()

    (first,) = paddle.grad((exp(x) + x * x).sum(), x, create_graph=True)

    assert_allclose(paddle.grad(first.sum(), x)[0].numpy(), np.exp(X) + 2, rtol=1e-6)


def test_calls_whose_gradient_is_never_taken_are_freed():
    x = leaf()

    def blocks_after(calls):
        for _ in range(calls):
            cube(x), adapter.straight_through(x, copy), copy(x.detach())
        gc.collect()
        sys._clear_type_cache()
        return sys.getallocatedblocks()

    before = blocks_after(300)

    assert blocks_after(1000) - before < 500


def test_only_inputs_that_want_a_gradient_get_one_and_in_their_own_type(run):
    def both(x, w, bias, codes, y):
        y[...], codes[...] = x.astype(np.float32) * w, 1

    kernel = declare(
        "(x: bfloat16[*s], w: float32[*s], bias: float32[*s]?)"
        " -> (codes: int8[*s], y: float32[*s])",
        both,
        lambda inputs, _, cotangents: (cotangents[1] * inputs[1], cotangents[1], None),
    )

    def loss(x, w):
        return kernel(x, w)[1].sum()

    x, w = ferrule.to(X.astype(ml_dtypes.bfloat16), "paddle"), paddle.to_tensor(X + 1)
    x.stop_gradient = False
    run(loss)(x, w).backward()

    assert w.grad is None
    assert_array_equal(ferrule.to(x.grad, "numpy"), (X + 1).astype(ml_dtypes.bfloat16), strict=True)


def test_a_tensor_that_is_passed_twice_gets_both_gradients(run):
    product = declare(
        "(a: float32[*s], b: float32[*s], c: float32[*s]) -> (y: float32[*s])",
        lambda a, b, c, y: np.copyto(y, a * b * c),
        lambda i, _, dy: (dy[0] * i[1] * i[2], dy[0] * i[0] * i[2], dy[0] * i[0] * i[1]),
    )

    def loss(fixed, x):
        return product(fixed, x, x).sum()

    run(loss)(paddle.to_tensor(X + 1), x := leaf()).backward()

    assert_array_equal(x.grad.numpy(), 2 * X * (X + 1))


def test_an_fp8_output_has_a_cotangent_eagerly_and_is_refused_in_a_static_graph():
    kernel = declare(
        "(x: float32[*s]) -> (y: float32[*s], codes: float8_e4m3fn[*s])",
        lambda x, y, codes: (np.copyto(y, x), codes.fill(1)),
        lambda inputs, _, cotangents: cotangents[0] + cotangents[1].astype("float32"),
    )

    def loss(x):
        return kernel(x)[0].sum()

    assert_array_equal(paddle.grad(loss(x := leaf()), x)[0].numpy(), np.ones_like(X))
    with pytest.raises(ferrule.DTypeError, match="no gradients of float8_e4m3fn"):
        to_static(loss)(leaf())


def test_calls_with_other_scalars_stay_apart_in_one_graph():
    def call(x):
        return cube(x, -1.0), cube(x, -2.0)  # Their hashes are equal.

    first, second = to_static(call)(paddle.to_tensor(X))

    assert_array_equal(first.numpy(), -(X**3))
    assert_array_equal(second.numpy(), -2 * X**3)


def test_one_graph_serves_every_batch_size_with_gradients():
    def loss(x):
        return cube(x).sum()

    static = to_static(loss, input_spec=[paddle.static.InputSpec([None, 4], stop_gradient=False)])

    for rows in (1, 3):
        x = leaf(X[:rows])
        static(x).backward()
        assert_array_equal(x.grad.numpy(), 3 * X[:rows] ** 2)
    assert static.get_traced_count() == 1


def test_a_captured_tensor_enters_the_graph():
    captured = paddle.to_tensor(X)

    def call(x):
        return cube(captured) + x

    assert_array_equal(to_static(call)(captured).numpy(), X**3 + X)


class Model(paddle.nn.Layer):
    def __init__(self, activation):
        super().__init__()
        start = paddle.nn.initializer.Assign(X.T / 20)
        self.weight = self.create_parameter([4, 3], default_initializer=start)
        self.activation = activation

    def forward(self, x):
        return (self.activation(x @ self.activation(self.weight)) - 1).square().mean()


def losses(model):
    optimizer, seen = paddle.optimizer.SGD(0.05, model.parameters()), []
    for _ in range(5):
        loss = model(paddle.to_tensor(X / 4))
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        seen.append(float(loss))
    return seen


@pytest.mark.parametrize("full_graph", [True, False])
def test_a_static_layer_trains_like_paddles_own_operators(full_graph):
    expected = losses(Model(lambda x: x * x * x))

    actual = losses(paddle.jit.to_static(Model(cube), full_graph=full_graph))

    assert expected[-1] < expected[0]
    assert_allclose(actual, expected, rtol=1e-6)


def test_straight_through_has_the_functions_values_and_the_identitys_gradient(run):
    def call(x):
        y = adapter.straight_through(x, copy_of_cube)
        return y, (y * x.detach()).sum()

    def copy_of_cube(x):
        return copy(cube(x))

    x = leaf()
    y, loss = run(call)(x)
    loss.backward()

    assert_array_equal(y.numpy(), X**3)
    assert_array_equal(x.grad.numpy(), X)


def test_constants_and_bitcasts_keep_every_bit(run):
    bits = np.array([1, 0x7FC01234, 0x80000000, 0x3F800001], np.uint32)

    def call(x):
        constant = adapter.from_numpy(bits.view(np.float32), x)
        return constant, adapter.bitcast(x, ferrule.dtype("int32")) + 1

    constant, cast = run(call)(paddle.to_tensor(X))

    assert_array_equal(constant.numpy().view(np.uint32), bits)
    assert_array_equal(cast.numpy(), X.view(np.int32) + 1)


def test_a_size_of_zero_in_a_reshape_means_zero():
    assert adapter.reshape(paddle.zeros([2, 0]), (0, 5)).shape == [0, 5]
