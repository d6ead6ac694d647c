"""One suite over all adapters, eager and compiled."""

import contextlib
import itertools

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import ferrule
from tests.frameworks.drivers import DRIVERS, MODES, driver_for
from tests.kernels.sample_kernels import (
    AFFINE,
    accumulate_,
    affine,
    copy,
    declare,
    positive,
    python_affine,
    random,
    scale_,
)

X, W = random(2, 3, 4), random(4)


@pytest.fixture(params=MODES)
def host(request):
    return driver_for(request.param)


@pytest.fixture
def failing(capfd):
    """Expects a failure that says `text`, which a static Paddle program only prints."""

    @contextlib.contextmanager
    def expect(text):
        with pytest.raises(Exception) as caught:
            yield caught
        printed = capfd.readouterr().err if caught.type is SystemError else ""
        assert text in str(caught.value) + printed

    return expect


@pytest.fixture(params=MODES[1:])
def learner(request):
    return driver_for(request.param)


def test_a_native_kernel_returns_the_callers_kind_of_array(host):
    y = host.run(lambda x, w: affine(x, w))(host.array(X), host.array(W))

    assert host.owns(y)
    assert_array_equal(host.numpy(y), X * W + np.float32(0.5), strict=True)


def test_a_kernels_first_call_may_be_compiled_and_by_keyword(host):
    fresh = declare(AFFINE, python_affine)

    y = host.run(lambda x, w: fresh(shift=2, w=w, x=x))(host.array(X), host.array(W))

    assert_array_equal(host.numpy(y), X * W + 2)


def test_a_transposed_input_gives_what_its_contiguous_copy_gives(host):
    function = host.run(lambda x, w: affine(x.T, w, 0.0))

    y = function(host.array(random(4, 5)), host.array(W))

    assert_array_equal(host.numpy(y), random(4, 5).T * W)


def test_an_empty_batch_gives_an_empty_output(host):
    y = host.run(lambda x, w: affine(x, w))(host.array(random(0, 4)), host.array(W))

    assert tuple(y.shape) == (0, 4)


def test_every_kind_of_scalar_arrives_unchanged(host):
    seen = []
    kernel = declare(
        "(x: float32[n], k: int, f: float, b: bool, s: str, T: dtype, z: float = 0.0)"
        " -> (y: T[n, k + 1])",
        lambda x, *rest: (seen.append(rest[:-1]), rest[-1].fill(7)),
    )

    y = host.run(lambda x: kernel(x, 2, 0.1, True, 'é"', "int32", -0.0))(host.array(W))

    assert_array_equal(host.numpy(y), np.full((4, 3), 7, np.int32), strict=True)
    assert repr(seen[-1]) == repr((2, 0.1, True, 'é"', np.dtype("int32"), -0.0))


def test_mut_arrays_come_first_and_scratch_is_not_returned(host):
    total = host.array(W)

    after, before, largest = host.run(lambda t, x: accumulate_(t, x))(total, host.array(X[0, 0]))

    assert_array_equal(host.numpy(after), W + X[0, 0])
    assert_array_equal(host.numpy(before), W)
    assert host.numpy(largest) == (W + X[0, 0]).argmax()
    assert_array_equal(host.numpy(total), W if host.name == "jax" else W + X[0, 0])


def test_an_input_that_is_also_written_is_read_as_it_was(host):
    after, _, _ = host.run(lambda t, b: accumulate_(t, t, b))(host.array(W), host.array(X[0, 0]))

    assert_array_equal(host.numpy(after), 2 * W + X[0, 0])


def test_writes_happen_in_program_order(host):
    def program(x):
        x = scale_(x, 2.0)
        y = copy(x)
        return y, scale_(x, 3.0)

    y, x = host.run(program)(host.array(X))

    assert_array_equal(host.numpy(y), 2 * X)
    assert_array_equal(host.numpy(x), 6 * X)


def test_a_wrong_dtype_reads_the_same_everywhere(host):
    expected = "affine: dtype of w is expected to be float32, but got int32"
    with pytest.raises(ferrule.DTypeError, match=expected):
        host.run(lambda x, w: affine(x, w))(host.array(X), host.array(W.astype(np.int32)))


def test_arguments_that_disagree_on_a_dim_never_reach_the_kernel(host):
    entered = []
    kernel = declare(AFFINE, lambda *args: entered.append(True))

    with pytest.raises(ferrule.ShapeError, match=r"shape of w .* n = \w+, fixed by x"):
        host.run(lambda x, w: kernel(x, w))(host.array(X), host.array(random(5)))

    assert not entered


def test_a_failing_kernel_raises_in_the_caller_and_the_next_call_works(host, failing):
    function = host.run(lambda x: positive(x))

    with failing("x is negative") as caught:
        host.numpy(function(host.array(-abs(W) - 1)))

    if host.name == "jax":
        assert str(caught.value).startswith("OUT_OF_RANGE")
    elif (host.name, host.compiled) != ("paddle", True):
        assert caught.value.code is ferrule.Code.OUT_OF_RANGE
    assert_array_equal(host.numpy(function(host.array(abs(W)))), abs(W))


def test_a_python_exception_reaches_the_caller(host, failing):
    kernel = declare("(x: float32[n]) -> (y: float32[n])", lambda x, y: {}["lost key"])

    with failing("lost key"):
        host.numpy(host.run(lambda x: kernel(x))(host.array(W)))


def test_a_python_kernel_cannot_write_its_input(host, failing):
    kernel = declare("(x: float32[n]) -> (y: float32[n])", lambda x, y: x.fill(0))
    x = host.array(W)

    with failing("read-only"):
        host.numpy(host.run(lambda x: kernel(x))(x))

    assert_array_equal(host.numpy(x), W)


def test_subnormals_survive(host):
    tiny = np.array([1e-40, 3e-39, 1e-45, 0], np.float32)

    y = host.run(lambda x, w: affine(x, w, 0.0))(host.array(tiny), host.array(np.ones(4, "f")))

    assert_array_equal(host.numpy(y).view(np.uint32), tiny.view(np.uint32))


def test_gradients_come_from_the_vjp(learner):
    loss = learner.run(lambda x, w, weights: (affine(x, w, 1.0) * weights).sum())

    dx, dw, _ = learner.gradients(loss, *map(learner.array, (X, W, random(2, 3, 4, seed=1))))

    assert_array_equal(learner.numpy(dx), random(2, 3, 4, seed=1) * W)
    assert_array_equal(learner.numpy(dw), (random(2, 3, 4, seed=1) * X).sum((0, 1)))


def test_an_unused_output_has_a_cotangent_of_zeros_and_an_integer_one_none(learner):
    def split(x, a, b, count):
        a[...], b[...], count[...] = 2 * x, 3 * x, len(x)

    def vjp(inputs, outputs, cotangents):
        assert cotangents[2] is None
        return 2 * cotangents[0] + 3 * cotangents[1]

    kernel = declare("(x: float32[n]) -> (a: float32[n], b: float32[n], count: int32[])", split)
    kernel.vjp(vjp)

    (dx,) = learner.gradients(learner.run(lambda x: kernel(x)[1].sum()), learner.array(W))

    assert_array_equal(learner.numpy(dx), [3] * 4)


def test_a_gradient_with_no_vjp_is_an_error_and_never_zeros(learner, failing):
    loss = learner.run(lambda x: (copy(x) + x).sum())

    with failing("copy: the kernel has no vjp"):
        learner.gradients(loss, learner.array(W))


def test_a_vjp_of_the_wrong_shape_is_refused(learner, failing):
    kernel = declare(AFFINE, python_affine)
    kernel.vjp(lambda inputs, outputs, cotangents: (cotangents[0], cotangents[0]))
    loss = learner.run(lambda x, w: kernel(x, w).sum())

    with failing("shape of the gradient of w is expected"):
        learner.gradients(loss, learner.array(X), learner.array(W))


@pytest.mark.parametrize("name", ["numpy", "torch", "paddle"])
def test_out_is_written_and_returned(name):
    host = driver_for(name)
    out = host.array(np.zeros_like(X))

    assert affine(host.array(X), host.array(W), 0.0, out=out) is out
    assert_array_equal(host.numpy(out), X * W)
    with pytest.raises(ferrule.ShapeError, match="shape of y"):
        affine(host.array(X[0]), host.array(W), out=out)


@pytest.mark.parametrize("name", ["numpy", "torch", "paddle"])
def test_a_mut_array_with_other_strides_is_refused_and_untouched(name):
    host = driver_for(name)
    x = host.array(X[0])

    with pytest.raises(ferrule.ShapeError, match="x is written, so it is expected to be contig"):
        scale_(x.T, 2.0)

    assert_array_equal(host.numpy(x), X[0])


@pytest.mark.parametrize("name", DRIVERS)
def test_the_kernel_sees_the_callers_own_memory(name):
    host, addresses = driver_for(name), []
    kernel = declare(
        "(x: float32[n]) -> (y: float32[n])",
        lambda x, y: addresses.extend([x.ctypes.data, y.ctypes.data]),
    )
    x = host.array(random(64))

    y = kernel(x)

    pointer = {"numpy": lambda a: a.ctypes.data, "jax": lambda a: np.asarray(a).ctypes.data}
    assert [pointer.get(name, lambda a: a.data_ptr())(a) for a in (x, y)] == addresses


@pytest.mark.parametrize(
    ("first", "second"), [p for p in itertools.permutations(DRIVERS, 2) if {*p} != {"numpy", "jax"}]
)
def test_arrays_of_two_frameworks_are_refused(first, second):
    with pytest.raises(ferrule.DeviceError, match=f"w is expected to be a {first} array"):
        affine(driver_for(first).array(X), driver_for(second).array(W))


@pytest.mark.parametrize("name", DRIVERS)
def test_a_message_that_is_no_utf8_is_shown(name):
    def fail(x, y):
        raise ValueError("cannot open caf\udce9 today")

    source = r"""#include <stdexcept>
    void f(ferrule::View<const float>, ferrule::View<float>) {
      throw std::runtime_error("cannot open caf\xe9 today");
    }"""
    host = driver_for(name)

    for function in fail, ferrule.cpp(source, "f"):
        kernel = declare("(x: float32[n]) -> (y: float32[n])", function)
        with pytest.raises(Exception, match=r"cannot open caf\S+ today"):
            host.numpy(kernel(host.array(random(4))))
