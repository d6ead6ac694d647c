"""What is particular to JAX."""

import gc

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import ferrule
from ferrule.kernels.adapter import adapter_named
from tests.kernels.sample_kernels import (
    AFFINE,
    SOURCE,
    accumulate_,
    affine,
    copy,
    declare,
    python_affine,
    random,
    scale_,
)
from tests.support import need, run_python

jax = need("jax")
jnp = jax.numpy


def array(*shape, seed=0):
    return jnp.array(random(*shape, seed=seed))


def test_a_native_kernel_is_one_custom_call_and_no_callback():
    text = jax.jit(affine).lower(array(2, 4), array(4)).as_text()

    assert text.count("custom_call") == text.count("custom_call @ferrule_call") == 1
    assert "callback" not in text


def test_eval_shape_gives_shapes_and_errors_without_running():
    x = jax.ShapeDtypeStruct((1 << 30, 4), jnp.float32)

    assert jax.eval_shape(affine, x, array(4)).shape == x.shape
    with pytest.raises(ferrule.ShapeError, match="n = 4, fixed by x"):
        jax.eval_shape(affine, x, array(5))


def test_scan_carries_a_mut_array():
    def step(total, x):
        total, before, _ = accumulate_(total, x)
        return total, before

    total, befores = jax.lax.scan(step, jnp.zeros(4), array(5, 4))

    assert_array_equal(total, random(5, 4).sum(0))
    assert_array_equal(befores, random(5, 4).cumsum(0) - random(5, 4))


def test_a_donated_mut_array_is_written_in_place():
    x = array(64, 64) + 0
    address = x.unsafe_buffer_pointer()

    y = jax.jit(lambda x: scale_(x, 2.0), donate_argnums=0)(x)

    assert y.unsafe_buffer_pointer() == address
    assert_array_equal(y, 2 * random(64, 64))


@pytest.mark.parametrize("axes", [(0, None), (1, None), (None, 0), (0, 0), (2, 1)])
def test_vmap_equals_a_loop(axes):
    x = array(2, 4) if axes[0] is None else jnp.moveaxis(array(3, 2, 4), 0, axes[0])
    w = array(4) if axes[1] is None else jnp.moveaxis(array(3, 4), 0, axes[1])

    assert_array_equal(jax.vmap(affine, axes)(x, w), jax.vmap(lambda x, w: x * w + 0.5, axes)(x, w))


def test_vmap_makes_one_call_over_batch_axes_and_loops_at_the_rank_limit():
    calls = []
    kernel = declare(AFFINE, lambda *args: (calls.append(args[0].ndim), python_affine(*args)))
    mapped = jax.vmap(kernel, (0, None))

    jax.vmap(mapped, (0, None))(array(2, 3, 4), array(4)).block_until_ready()
    mapped(array(2, *[1] * 7, 4), array(4)).block_until_ready()

    assert calls == [3, 8, 8]


def test_vmap_gives_each_example_its_own_copy_of_an_unmapped_mut_array():
    total, _, _ = jax.vmap(accumulate_, (None, 0))(array(4), array(3, 4))

    assert_array_equal(total, random(4) + random(3, 4))


def test_transforms_agree_with_jaxs_own_operators():
    x, w = array(3, 2, 4), array(4)

    def derivatives(function):
        loss = lambda w, x: (function(x, w) ** 2).sum()  # noqa: E731
        grad = jax.grad(loss)
        scanned = lambda w: jax.lax.scan(lambda c, x: (c + loss(w, x), None), 0.0, x)[0]  # noqa: E731
        return (
            jax.vmap(grad, (None, 0))(w, x),
            jax.grad(lambda w: grad(w, x).sum())(w),
            jax.jacrev(lambda w: function(x, w))(w),
            jax.grad(lambda w: jax.vmap(loss, (0, None))(w, x).sum())(array(5, 4)),
            jax.grad(jax.checkpoint(scanned))(w),
        )

    jax.tree.map(assert_array_equal, derivatives(affine), derivatives(lambda x, w: x * w + 0.5))


def test_forward_mode_is_an_error_and_never_zeros():
    with pytest.raises(TypeError, match="forward-mode"):
        jax.jvp(lambda x: affine(x, x), (array(4),), (array(4),))


def test_a_kernel_with_no_vjp_may_lie_where_no_gradient_flows():
    gradient = jax.grad(lambda x: (x * jax.lax.stop_gradient(copy(x))).sum())(array(4))

    assert_array_equal(gradient, random(4))


def test_a_new_vjp_and_a_new_implementation_take_effect():
    kernel = declare("(x: float32[]) -> (y: float32[])", lambda x, y: y.fill(1))
    seen = []
    for number in 2, 3:
        kernel.vjp(lambda inputs, outputs, cotangents, number=number: number * cotangents[0])
        kernel.implement(lambda x, y, number=number: y.fill(number))
        seen += [float(part) for part in jax.value_and_grad(kernel)(jnp.float32(0))]

    assert seen == [2, 2, 3, 3]


# JAX has no working arrays of one bit.
@pytest.mark.parametrize(
    "element", [d for d in ferrule.DType if d.to("xla", default=0) and d.bits > 1], ids=str
)
def test_every_xla_type_keeps_its_bits(element):
    top = 2 if element.name == "bool" else min(256, 2**element.bits)
    codes = (np.arange(256 * element.itemsize) % top).astype(np.uint8)
    x = codes.view(element.to("numpy")).reshape(2, -1)

    with jax.enable_x64():
        results = copy(jnp.array(x)), jax.vmap(copy)(jnp.array(x))

    for y in results:
        assert y.dtype == x.dtype
        assert_array_equal(np.asarray(y).view(np.uint8).ravel(), codes)


def test_fp4_reaches_the_kernel_packed_with_the_low_nibble_first():
    to_bytes = declare(
        "(x: float4_e2m1fn[m, n]) -> (y: uint8[m, n / 2])", lambda x, y: np.copyto(y, x)
    )
    x = jnp.array(np.array([[6, 0, 1, 0.5], [-6, 2, 3, 4]], ml_dtypes.float4_e2m1fn))

    assert_array_equal(to_bytes(x), [[0x07, 0x12], [0x4F, 0x65]])
    assert_array_equal(to_bytes(to_bytes(x)), to_bytes(x))
    with pytest.raises(ferrule.ShapeError, match="multiple of 2"):
        to_bytes(x[:, :3])


def test_uint8_stands_in_for_e8m0_and_fp6():
    kernel = declare(
        "(s: float8_e8m0fnu[n]) -> (y: float32[n], z: float6_e2m3fn[n])",
        lambda s, y, z: (np.copyto(y, s), np.copyto(z, s.astype(z.dtype))),
    )

    y, z = kernel(jnp.array([127, 128], jnp.uint8))

    assert_array_equal(y, [1, 2])
    assert_array_equal(z, np.array([8, 16], np.uint8), strict=True)


def test_what_jax_cannot_hold_or_do_is_named():
    widen = declare("(x: float32[n]) -> (y: int64[n])", lambda x, y: y.fill(2**40 + 5))

    with pytest.raises(ferrule.DTypeError, match=r"cannot return y: .* x64"):
        widen(array(4))
    with pytest.raises(ferrule.Error, match="out= is not supported"):
        copy(array(4), out=array(4))
    with pytest.raises(ferrule.DTypeError, match="scalars are static"):
        jax.jit(affine)(array(4), array(4), 1.0)


def test_a_missing_implementation_is_reported_while_tracing():
    kernel = ferrule.kernel("jax_tests::bare(x: float32[n]) -> (y: float32[n])")

    with pytest.raises(ferrule.DeviceError, match="no implementation for cpu"):
        jax.eval_shape(kernel, array(4))


def test_the_handler_refuses_a_call_that_does_not_fit():
    affine(array(4), array(4))

    def call(name, *operands):
        numbers = np.array([1, 1, 0], np.int64)
        function = jax.ffi.ffi_call("ferrule_call", array(4))
        return function(*operands, kernel=name, text=b"", values=numbers).block_until_ready()

    with pytest.raises(Exception, match=r"INVALID_ARGUMENT: .* does not fit"):
        call(affine.name, array(4), array(5))
    with pytest.raises(Exception, match=r"NOT_FOUND: .* no::such"):
        call("no::such", array(4), array(4))
    with pytest.raises(Exception, match=r"UNIMPLEMENTED: w has the unsupported XLA type TOKEN"):
        jax.jit(lambda x: call_with_token(x))(array(4)).block_until_ready()


def call_with_token(x):
    attributes = {"kernel": affine.name, "text": b"", "values": np.array([1, 1, 0], np.int64)}
    return jax.ffi.ffi_call("ferrule_call", x)(x, jax.lax.create_token(), **attributes)


def test_an_exported_function_runs_for_any_batch_size():
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 4"), jnp.float32)
    allowed = [jax.export.DisabledSafetyCheck.custom_call("ferrule_call")]

    exported = jax.export.export(jax.jit(affine), disabled_checks=allowed)(x, array(4))

    assert_array_equal(exported.call(array(7, 4), array(4)), random(7, 4) * random(4) + 0.5)


def test_a_kernel_with_no_results_still_runs():
    seen = []
    watch = declare("(x: float32[n]) -> ()", lambda x: seen.append(x.copy()))

    jax.jit(lambda x: (watch(x), x + 1))(array(4))[1].block_until_ready()

    assert_array_equal(seen, [random(4)])


def test_straight_through_has_the_functions_values_and_the_identitys_gradient():
    rounded = lambda x: 3 * adapter_named("jax").straight_through(x, jnp.round)  # noqa: E731

    y, gradient = jax.jit(jax.vmap(jax.value_and_grad(rounded)))(array(4))

    assert_array_equal(y, 3 * random(4).round())
    assert_array_equal(gradient, [3] * 4)


@pytest.mark.parametrize("mode", ["eager", "grad"])
def test_scalars_that_keep_changing_leave_few_programs(mode):
    kernel, x = declare(AFFINE, python_affine), array(4)
    kernel.vjp(lambda inputs, outputs, cotangents: (cotangents[0] * inputs[2], None))
    client = x.device.client
    before = len(client.live_executables())

    for step in range(100):
        if mode == "eager":
            assert_array_equal(kernel(x, x, step / 4), random(4) ** 2 + step / 4)
        else:
            y, backward = jax.vjp(lambda v, step=step: kernel(v, x, step / 4), x)
            assert_array_equal(backward(y)[0], (random(4) ** 2 + step / 4) * step / 4)

    gc.collect()
    assert len(client.live_executables()) - before <= (10 if mode == "eager" else 80)


def test_changing_scalars_of_every_kind_reach_the_kernel():
    seen = []
    kernel = declare(
        "(mut x: float32[n], w: float32[n]?, k: int, i: int, f: float, b: bool, s: str)"
        " -> (y: int8[k])",
        lambda x, w, *rest: (seen.append(repr(rest[:-1])), x.fill(rest[0]), rest[-1].fill(1)),
    )
    calls = [
        (1 + n % 2, -(2**40) * n, -0.0 if n == 15 else n / 3, n % 4 == 1, "ab"[: n % 2])
        for n in range(16)
    ]
    x = array(2)

    for scalars in calls:
        written, y = kernel(x, None, *scalars)
        assert (written.tolist(), y.tolist()) == ([scalars[0]] * 2, [1] * scalars[0])
        assert not y.committed
    text = jax.jit(lambda: kernel(x, None, 1, 777, 0.5, False, "")).lower().as_text()

    assert seen == list(map(repr, calls))
    assert_array_equal(x, random(2))
    assert "1, 0, 1, 777" in text


def test_jax_needs_no_backend_named_cpu():
    printed = run_python(
        """
        import jax, numpy as np, ferrule
        from jax._src import xla_bridge

        xla_bridge.register_backend_factory("other", xla_bridge.make_cpu_client)
        x = jax.numpy.ones((32, 32))
        print(jax.jit(lambda x: ferrule.quantize(x, "mxfp8").dequantize().sum())(x))
        kernel = ferrule.kernel("demo::copy(x: float32[n]) -> (y: float32[n])")
        kernel.implement(lambda x, y: np.copyto(y, x))
        print(ferrule.testing.check(kernel, lambda x: x, frameworks=["jax"]).skipped[0])
        """,
        env={"JAX_PLATFORMS": "other"},
    )

    assert printed.splitlines() == ["1024.0", "jax has no CPU backend"]


class Broken:
    def specialize(self, signature, types, device):
        raise ferrule.ShapeError(f"cannot compile for {device}")


@pytest.mark.parametrize(("broken", "working"), [("cuda", "cpu"), ("cpu", "cuda")])
def test_a_compile_error_is_raised_for_the_platform_that_has_it(broken, working, monkeypatch):
    from ferrule.cuda import launching
    from ferrule.frameworks.jax import custom_call

    both = [ferrule.device("cuda:0"), ferrule.device("cpu")]
    monkeypatch.setattr(custom_call, "_local_devices", lambda: both)
    monkeypatch.setattr(launching, "prepare", lambda: None)
    kernel = declare("(x: float32[*s]) -> (y: float32[*s])", Broken())
    kernel.implement(ferrule.cpp(SOURCE, "positive"), backend=working)
    kernel.implement(Broken(), backend=broken)
    monkeypatch.setattr(launching, "capability", lambda index: 90)
    traced = jax.jit(kernel).trace(array(4))

    assert "ferrule_call" in traced.lower(lowering_platforms=(working,)).as_text()
    with pytest.raises(ferrule.ShapeError, match=f"cannot compile for {broken}"):
        traced.lower(lowering_platforms=(broken,))
