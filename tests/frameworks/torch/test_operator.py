"""What is particular to PyTorch."""

import copy as copying
import io

import numpy as np
import pytest

import ferrule
from ferrule.kernels.adapter import adapter_named
from tests.kernels.sample_kernels import (
    AFFINE,
    accumulate_,
    affine,
    copy,
    declare,
    python_affine,
    random,
    scale_,
)
from tests.support import need, run_python

torch = need("torch")


def tensor(*shape, seed=0):
    return torch.tensor(random(*shape, seed=seed))


def same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.w, self.kernel = torch.nn.Parameter(tensor(4)), affine

    def forward(self, x):
        return self.kernel(x, self.w, shift=1.0)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def test_the_schema_follows_the_signature():
    affine.register("torch")
    accumulate_.register("torch")

    assert str(torch.ops.sample.affine.default._schema) == (
        "sample::affine(Tensor x, Tensor w, float shift=0.5) -> Tensor"
    )
    assert str(torch.ops.sample.accumulate_.default._schema) == (
        "sample::accumulate_(Tensor(a0!) total, Tensor x, Tensor? bias=None) -> (Tensor, Tensor)"
    )
    same(torch.ops.sample.affine(tensor(2, 4), tensor(4)), tensor(2, 4) * tensor(4) + 0.5)


@pytest.mark.parametrize(
    ("kernel", "args"),
    [
        (affine, lambda: (tensor(3, 4).requires_grad_(), tensor(4).requires_grad_(), 2.0)),
        (scale_, lambda: (tensor(3, 4), 2.0)),
        (accumulate_, lambda: (tensor(4), tensor(4, seed=1))),
    ],
)
def test_opcheck_passes(kernel, args):
    kernel.register("torch")

    report = torch.library.opcheck(getattr(torch.ops.sample, kernel.signature.short_name), args())

    assert set(report.values()) == {"SUCCESS"}


@pytest.mark.parametrize("name", ["aten::relu", "sample::name", "load_library::relu"])
def test_a_name_that_torch_already_has_is_refused(name):
    kernel = ferrule.kernel(f"{name}(x: float32[n]) -> (y: float32[n])")

    with pytest.raises(ferrule.SignatureError, match=f"torch already has an operator {name}"):
        kernel.register("torch")


@pytest.mark.parametrize(
    ("scalars", "words"),
    [
        ({"i": 2**63}, "i overflows 64 bits"),
        ({"f": 10**400}, "f overflows a float"),
        ({"s": "\ud800"}, "s is expected to be str without NUL or surrogates"),
    ],
    ids=["int", "float", "str"],
)
def test_a_scalar_that_the_dispatcher_cannot_hold_is_named(scalars, words):
    kernel = ferrule.kernel(
        "sample::wide(x: float32[n], i: int = 0, f: float = 0, s: str = '') -> (y: float32[n])"
    )

    with pytest.raises(ferrule.Error, match=words):
        kernel(tensor(2).requires_grad_(), **scalars)


def test_inductor_compiles_once_for_all_sizes_with_gradients_and_writes():
    def step(x, w, total):
        scale_(total, 2.0)
        return affine(x.T, w) * total

    compiled = torch.compile(step, fullgraph=True, dynamic=True)
    for rows, stance in (3, "default"), (7, "fail_on_recompile"):
        x, w, total = tensor(5, rows), tensor(5).requires_grad_(), tensor(5, seed=1)
        with torch.compiler.set_stance(stance):
            y = compiled(x, w, total)
        y.sum().backward()

        same(total, 2 * tensor(5, seed=1))
        same(y, (x.T * w + 0.5) * total)
        same(w.grad, (x.T * total).sum(0))
    assert torch._functorch.config.donated_buffer


def test_compiled_scalars_may_change_between_calls():
    repeat = declare(
        "(x: float32[n], k: int, f: float) -> (y: float32[k, n])",
        lambda x, k, f, y: np.copyto(y, x * np.float32(f)),
    )
    compiled = torch.compile(
        lambda x, k, f: repeat(x, k, f), fullgraph=True, dynamic=True, backend="aot_eager"
    )

    for k, f in (2, 1.5), (5, 1.5), (3, -2.0):
        same(compiled(tensor(4), k, f), (tensor(4) * f).expand(k, 4))


def test_a_kernel_may_be_looked_up_and_given_out_while_compiling():
    name = declare(AFFINE, python_affine).name
    out = torch.zeros(2, 4)

    @torch.compile(fullgraph=True, backend="aot_eager")
    def function(x, w, out):
        return ferrule.lookup(name)(x, w, out=out) + ferrule.lookup("sample::copy")(x)

    same(function(tensor(2, 4), tensor(4), out), tensor(2, 4) * (tensor(4) + 1) + 0.5)
    same(out, tensor(2, 4) * tensor(4) + 0.5)


def test_a_compiled_call_with_no_vjp_fails_only_when_the_gradient_is_asked_for():
    compiled = torch.compile(lambda x: copy(x), fullgraph=True, backend="aot_eager")

    y = compiled(tensor(4).requires_grad_())

    same(y, tensor(4))
    with pytest.raises(ferrule.Error, match="no vjp"):
        y.sum().backward()


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_holds_the_operator_and_reloads(strict):
    shapes = ({0: torch.export.Dim("batch")},)
    program = torch.export.export(Model(), (tensor(3, 4),), dynamic_shapes=shapes, strict=strict)
    stored = io.BytesIO()
    torch.export.save(program, stored)

    loaded = torch.export.load(stored)

    assert torch.ops.sample.affine.default in [node.target for node in loaded.graph.nodes]
    same(loaded.module()(tensor(6, 4)), tensor(6, 4) * tensor(4) + 1)


def test_meta_tensors_give_shapes_and_errors():
    x = torch.empty(7, 4, device="meta")

    y = affine(x, torch.empty(4, device="meta"))

    assert (y.shape, y.device.type) == ((7, 4), "meta")
    with pytest.raises(ferrule.ShapeError):
        affine(x, torch.empty(5, device="meta"))
    with pytest.raises(ferrule.DeviceError, match="device of w is expected to be meta"):
        affine(x, tensor(4))


def test_a_device_with_no_implementation_is_named_while_tracing():
    with torch._subclasses.FakeTensorMode(), pytest.raises(ferrule.DeviceError, match="cuda:0"):
        copy(torch.empty(4, device="cuda"))


def test_func_transforms_agree_with_torchs_own_operators():
    x, w = tensor(3, 2, 4), tensor(4)

    def derivatives(function):
        loss = lambda w, x: (function(x, w) ** 2).sum()  # noqa: E731
        grad = torch.func.grad(loss)
        return (
            grad(w, x),
            torch.func.vmap(grad, (None, 0))(w, x),
            torch.func.grad(lambda w: grad(w, x).sum())(w),
            torch.func.jacrev(lambda w: function(x, w))(w),
            torch.func.grad(lambda w: torch.vmap(loss, (None, 1))(w, x).sum())(w),
        )

    same(derivatives(affine), derivatives(lambda x, w: x * w + 0.5))


def test_forward_mode_is_an_error_and_never_zeros():
    x, w = tensor(4), tensor(4)
    with pytest.raises(ferrule.Error, match="forward-mode"):
        torch.func.jvp(lambda x: affine(x, w), (x,), (x,))
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(x, w)
        with pytest.raises(ferrule.Error, match="forward-mode"):
            affine(dual, w)
        with pytest.raises(ferrule.Error, match="no gradient"):
            scale_(dual, 2.0)


@pytest.mark.parametrize("axes", [(0, None), (1, None), (None, 0), (0, 0), (2, 1)])
def test_vmap_equals_a_loop(axes):
    x = tensor(2, 4) if axes[0] is None else tensor(3, 2, 4).movedim(0, axes[0])
    w = tensor(4) if axes[1] is None else tensor(3, 4).movedim(0, axes[1])

    same(torch.vmap(affine, axes)(x, w), torch.vmap(lambda x, w: x * w + 0.5, axes)(x, w))


def test_vmap_makes_one_call_over_batch_axes_and_loops_at_the_rank_limit():
    calls = []
    kernel = declare(AFFINE, lambda *args: (calls.append(args[0].ndim), python_affine(*args)))

    torch.vmap(kernel, (0, None))(tensor(3, 4), tensor(4))
    torch.vmap(kernel, (0, None))(tensor(2, *[1] * 7, 4), tensor(4))

    assert calls == [2, 8, 8]
    assert torch.vmap(kernel)(tensor(0, 2, 4), tensor(0, 4)).shape == (0, 2, 4)


def test_vmap_writes_mapped_arrays_and_refuses_others():
    total = tensor(4, 3)

    _, before, _ = torch.vmap(accumulate_, (1, None))(total, tensor(4))

    same(total, tensor(4, 3) + tensor(4)[:, None])
    same(before, tensor(4, 3).T)
    with pytest.raises(ferrule.ShapeError, match="vmap must map over it too"):
        torch.vmap(accumulate_, (None, 0))(tensor(4), tensor(3, 4))


@pytest.mark.parametrize(
    "write",
    [
        lambda x: scale_(x, 2.0),
        lambda x: torch.ops.sample.scale_(x, 2.0),
        lambda x: copy(tensor(4), out=x),
    ],
)
def test_writing_a_tensor_that_autograd_saved_is_noticed(write):
    scale_.register("torch")
    x = tensor(4)
    loss = (tensor(4).requires_grad_() * x).sum()

    write(x)

    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_write_that_would_need_a_gradient_is_refused():
    x = torch.nn.Parameter(tensor(4))

    with pytest.raises(ferrule.Error, match="mut arguments has no gradient"):
        scale_(x, 2.0)
    with pytest.raises(ferrule.Error, match="out= has no gradient"):
        affine(x, x, out=torch.empty(4))
    with torch.no_grad():
        scale_(x, 2.0)

    same(x.data, 2 * tensor(4))


def test_lazy_negation_and_conjugation_are_applied():
    z = torch.complex(tensor(4), tensor(4, seed=1))

    same(copy(z.conj()), z.conj().resolve_conj())
    same(copy(z.conj().imag), -z.imag)
    with pytest.raises(ferrule.ShapeError, match="lazy"):
        scale_(z.conj().imag[:1], 2.0)


def test_sparse_tensors_and_unstorable_types_are_named():
    with pytest.raises(ferrule.ShapeError, match="cannot take x: sparse"):
        copy(tensor(4).to_sparse())
    with pytest.raises(ferrule.DTypeError, match=r"cannot take x: torch\.uint4"):
        copy(torch.empty(4, dtype=torch.uint4))


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e8m0fnu", "float4_e2m1fn_x2"])
def test_narrow_types_keep_their_bits(name):
    codes = torch.arange(256, dtype=torch.uint8).reshape(16, 16)
    x = codes.view(getattr(torch, name))

    for y in copy(x), torch.vmap(copy)(x), torch.compile(copy, backend="aot_eager")(x):
        assert y.dtype == x.dtype
        same(y.view(torch.uint8), codes)


def test_modes_and_the_profiler_see_the_operator():
    with torch.profiler.profile() as profile:
        affine(tensor(4), tensor(4))
    graph = torch.fx.experimental.proxy_tensor.make_fx(lambda x: affine(x, x))(tensor(4))

    assert "sample::affine" in [event.name for event in profile.events()]
    same(graph(tensor(4, seed=1)), tensor(4, seed=1) ** 2 + 0.5)


def test_a_model_that_holds_a_kernel_can_be_copied():
    assert copying.deepcopy(Model()).kernel is affine


def rounded(x):
    return adapter_named("torch").straight_through(x, torch.round)


@pytest.mark.parametrize("mode", ["eager", "compiled", "exported", "func"])
def test_straight_through_has_the_functions_values_and_the_identitys_gradient(mode):
    adapter = adapter_named("torch")

    class Rounding(torch.nn.Module):
        def forward(self, x):
            return adapter.untraced(rounded, (), (x,)).mul_(3)

    x, model = tensor(4).requires_grad_(), Rounding()
    if mode == "compiled":
        model = torch.compile(model, fullgraph=True, backend="aot_eager")
    elif mode == "exported":
        model = torch.export.export(model, (x,)).module()
    y = torch.vmap(model)(x) if mode == "func" else model(x)
    y.sum().backward()

    same(y, 3 * x.round())
    same(x.grad, torch.full((4,), 3.0))


def operator_of(kernel):
    kernel.register("torch")
    return getattr(torch.ops, kernel.name.partition("::")[0]).kernel


def fresh_copy():
    return declare("(x: T[...]) -> (y: T[...])", lambda x, y: np.copyto(y, x))


def test_the_operator_keeps_fp4_and_refuses_what_the_kernel_refuses():
    operator, codes = operator_of(fresh_copy()), torch.arange(4, dtype=torch.uint8)
    scale_.register("torch")

    assert operator(codes.view(torch.float4_e2m1fn_x2)).dtype == torch.float4_e2m1fn_x2
    with pytest.raises(ferrule.DTypeError, match=r"cannot take x: torch\.uint4"):
        operator(codes.view(torch.uint4))
    with pytest.raises(ferrule.ShapeError, match="lazy"):
        torch.ops.sample.scale_(torch.ones(1, dtype=torch.complex64).conj().imag, 2.0)


@pytest.mark.parametrize("mode", ["eager", "autograd", "vmap", "compiled"])
def test_the_operator_has_the_defaults_that_a_schema_cannot_spell(mode):
    seen = []
    kernel = declare(
        "(x: float32[...], n: int = 2, f: float = 0.0, s: str = 'a/b') -> (y: float32[...])",
        lambda x, n, f, s, y: (seen.append(f"{n} {f} {s}"), np.copyto(y, x)),
    )
    kernel.vjp(lambda inputs, outputs, cotangents: cotangents[0] * len(inputs[3]))
    operator, x = operator_of(kernel), tensor(2).requires_grad_(mode == "autograd")

    def function(x):
        return operator(x) + operator(x, f=-0.0) + operator(x, s="c")

    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    y = {"vmap": torch.vmap(function), "compiled": compiled}.get(mode, function)(x)

    assert seen == ["2 0.0 a/b", "2 -0.0 a/b", "2 0.0 c"]
    if mode == "autograd":
        assert torch.autograd.grad(y.sum(), x)[0].tolist() == [7, 7]


def test_an_eager_call_follows_an_autocast_rule_unless_out_fixes_the_type():
    kernel, x = fresh_copy(), torch.full((2,), 1 + 2**-12)
    kernel.register("torch")
    torch.library.register_autocast(kernel.name, "cpu", torch.bfloat16)

    with torch.autocast("cpu", torch.bfloat16):
        same(kernel(x), x.bfloat16())
        same(kernel(x, out=torch.empty(2)), x)
    same(kernel(x), x)


def test_an_eager_call_runs_a_kernel_that_was_registered_with_torch():
    kernel = fresh_copy()
    kernel.register("torch")
    same(kernel(tensor(4)), tensor(4))

    torch.library.register_kernel(kernel.name, "cpu", torch.neg)

    same(kernel(tensor(4)), -tensor(4))


def test_a_write_by_a_kernel_that_then_fails_is_noticed():
    kernel = declare("(mut x: float32[n]) -> ()", lambda x: (x.fill(0), 1 / 0))
    x = tensor(4)
    loss = (tensor(4).requires_grad_() * x).sum()

    with pytest.raises(ZeroDivisionError):
        kernel(x)

    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_the_operator_takes_dtensors(tmp_path):
    printed = run_python(f"""
        import numpy as np, torch, ferrule
        from torch.distributed.tensor import DTensor, Shard, init_device_mesh

        kernel = ferrule.kernel("demo::double(x: float32[..., n]) -> (y: float32[..., n])")
        kernel.implement(lambda x, y: np.multiply(x, 2, out=y))
        kernel.vjp(lambda inputs, outputs, cotangents: 2 * cotangents[0])
        kernel.register("torch")
        torch.distributed.init_process_group("gloo", "file://{tmp_path}/store", None, 1, 0)
        local = torch.ones(2, 1, requires_grad=True)
        x = DTensor.from_local(local, init_device_mesh("cpu", (1,)), [Shard(0)])
        y = torch.ops.demo.double(x)
        y.to_local().sum().backward()
        print(y.placements == x.placements, y.to_local().tolist(), local.grad.tolist())
        torch.distributed.destroy_process_group()
    """)

    assert printed.splitlines()[-1] == "True [[2.0], [2.0]] [[2.0], [2.0]]"


def test_a_kernel_registered_for_all_devices_is_not_skipped():
    kernel = ferrule.kernel("everywhere::same(x: float32[n]) -> (y: float32[n])")
    kernel.implement(lambda x, y: np.copyto(y, x))
    kernel.register("torch")
    assert kernel(torch.ones(1)).tolist() == [1]
    torch.library.register_kernel("everywhere::same", None, lambda x: x * 100)
    assert kernel(torch.ones(1)).tolist() == [100]
