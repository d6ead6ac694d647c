"""`saves`, forward mode, autocast and the new forms, under torch's own tools."""

import numpy as np
import pytest

import ferrule
from tests.kernels.sample_kernels import declare, random
from tests.kernels.training_kernels import add_norm_reference, make_add_norm, scale_each, step_
from tests.support import need

torch = need("torch")

ADD_NORM, SMOOTH = make_add_norm(jvp=True), make_add_norm(saves=("w", "h"), jvp=True)


def inputs():
    return [
        torch.tensor(x).requires_grad_() for x in (random(3, 4), random(3, 4, seed=1), random(4))
    ]


def compiled(function, **options):
    torch.compiler.reset()
    return torch.compile(function, **{"fullgraph": True, "backend": "aot_eager", **options})


@pytest.mark.parametrize("run", [lambda f: f, compiled], ids=["eager", "compiled"])
def test_only_what_is_named_is_saved(run):
    saved, (x, residual, w) = [], inputs()

    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y, h, rstd = run(lambda *arrays: ADD_NORM(*arrays))(x, residual, w)

    assert {t.data_ptr() for t in saved} == {t.data_ptr() for t in (w, h, rstd)}
    expected = torch.autograd.grad(add_norm_reference(x, residual, w)[0].relu().sum(), (x, w))
    torch.testing.assert_close(torch.autograd.grad(y.relu_().sum(), (x, w)), expected)


def loss_of(function):
    _, residual, w = (t.detach() for t in inputs())
    return lambda x: (function(x, residual, w * x[0])[0] ** 3).sum()


F = torch.func
SECOND = {
    "hessian": F.hessian,
    "forward twice": lambda f: F.jacfwd(F.jacfwd(f)),
    "reverse twice": lambda f: F.jacrev(F.jacrev(f)),
    "reverse over forward": lambda f: F.jacrev(F.jacfwd(f)),
}


@pytest.mark.parametrize("second", SECOND.values(), ids=SECOND)
def test_second_derivatives_follow_the_rules(second):
    x = inputs()[0].detach()

    found = second(loss_of(SMOOTH))(x)

    torch.testing.assert_close(
        found, F.hessian(loss_of(add_norm_reference))(x), atol=1e-2, rtol=1e-4
    )


@pytest.mark.parametrize("second", [SECOND["hessian"], SECOND["reverse twice"]])
def test_a_second_derivative_through_a_saved_aux_value_is_an_error(second):
    with pytest.raises(ferrule.Error, match=r"kernel: .* through rstd"):
        second(loss_of(ADD_NORM))(inputs()[0].detach())


def test_the_tangent_of_aux_is_an_error_only_where_it_is_used():
    x, residual, w = inputs()

    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(x, torch.ones_like(x))
        _, h, rstd = ADD_NORM(dual, residual, w)
        assert torch.autograd.forward_ad.unpack_dual(h).tangent.eq(1).all()
        assert rstd.detach().sum() > 0
        with pytest.raises(ferrule.Error, match="through rstd"):
            rstd.sum()
    with pytest.raises(ferrule.Error, match="through rstd"):
        F.jacfwd(lambda x: ADD_NORM(x, residual, w)[2])(x)


@pytest.mark.parametrize(
    ("policy", "dtype"), [("lower", torch.bfloat16), ("float32", torch.float32)]
)
def test_autocast_is_the_same_eagerly_compiled_and_with_gradients(policy, dtype):
    kernel = make_add_norm().autocast(policy)

    def block(x, residual, w):
        with torch.autocast("cpu", torch.bfloat16):
            return kernel(x @ torch.eye(4), residual, w)[0]

    def by_hand(x, residual, w):
        return kernel(x.bfloat16().to(dtype), residual.to(dtype), w.to(dtype))[0]

    found = []
    for function in (by_hand, block, compiled(block)):
        y = function(*(arrays := inputs()))
        found.append((y, *torch.autograd.grad(y.square().sum(), arrays)))
    assert found[0][0].dtype == dtype and found[0][1].dtype == torch.float32
    for other in found[1:]:
        torch.testing.assert_close(other, found[0], rtol=0, atol=0)


def test_autocast_keeps_to_the_signature():
    seen = []
    kernel = declare(
        "(mut a: A[n], b: A[n], c: float32[n], d: D[n], e: E[n], f: list[F[n]]) -> ()"
        " where D in {float16, float32}",
        lambda *arrays: seen.extend(x.dtype.name for x in (*arrays[:-1], *arrays[-1])),
    ).autocast("lower")
    single, half = torch.ones(2), torch.ones(2).bfloat16()

    with torch.autocast("cpu", torch.bfloat16):
        kernel(torch.ones(2), half, half, single, single.double(), [single])

    assert seen == [*["float32"] * 4, "float64", "bfloat16"]


class Step(torch.nn.Module):
    def forward(self, a, b, top):
        ys, sums = scale_each([a, b], None, picks=(1, a.shape[0]), with_sums=True)
        (a, b), _, largest = step_([a.clone(), b.clone()], ys, top.clone())
        assert scale_each([a], 3.0)[1] is step_([a], [a + 1])[2] is None
        return a, b, sums, largest


def arguments(rows):
    return [torch.tensor(x) for x in (random(rows, 4), random(5), random(2))]


def test_the_new_forms_are_exported_with_a_dynamic_size(tmp_path):
    shapes = {"a": {0: torch.export.Dim("rows")}, "b": None, "top": None}
    program = torch.export.export(Step(), (*arguments(3),), dynamic_shapes=shapes)
    torch.export.save(program.run_decompositions(), tmp_path / "step.pt2")

    found = torch.export.load(tmp_path / "step.pt2").module()(*arguments(7))

    torch.testing.assert_close(found, Step()(*arguments(7)), rtol=0, atol=0)


def test_the_new_forms_pass_through_inductor():
    found = compiled(Step(), backend="inductor", dynamic=True)(*arguments(3))

    torch.testing.assert_close(found, Step()(*arguments(3)), rtol=0, atol=0)


def test_solved_dims_and_constraints_stay_symbolic_when_compiled():
    kernel = declare(
        "(cuts: float32[2 * b + 1]) -> (y: float32[min(b, 6) // 2]) where b % 2 == 0",
        lambda cuts, y: y.fill(1),
    )
    function = compiled(lambda cuts: kernel(cuts).sum(), dynamic=True)

    assert function(torch.ones(9)) == 2
    with torch.compiler.set_stance("fail_on_recompile"):
        assert function(torch.ones(41)) == 3
    with pytest.raises(ferrule.ShapeError, match="b % 2 == 0 does not hold"):
        function(torch.ones(7))


def test_the_operators_pass_opcheck():
    def operator(kernel):
        kernel.register("torch")
        return getattr(torch.ops, kernel.name.partition("::")[0]).kernel.default

    a, b, top = arguments(3)
    torch.library.opcheck(operator(step_), ([a, b], [a + 1, b + 1], top, None, [0, 1]))
    torch.library.opcheck(operator(step_), ([a, b], [a + 1, b + 1], None))
    torch.library.opcheck(operator(scale_each), (inputs(), None, [], [1, 2], True))
    torch.library.opcheck(operator(scale_each), (inputs(), 0.5, []))
    torch.library.opcheck(operator(ADD_NORM), [x.detach() for x in inputs()])


def test_a_written_list_bumps_each_version():
    a, b, _ = arguments(3)

    step_([a, b], [a + 1, b + 1])

    assert a._version == b._version == 1
    with pytest.raises(ferrule.Error, match="has no gradient"):
        step_([a, b.requires_grad_()], [a + 1, b.detach() + 1])


@pytest.mark.parametrize("mode", ["jvp", "dual", "hessian"])
def test_compiled_forward_mode_keeps_the_kernels_tangent(mode):
    forward_ad, x = torch.autograd.forward_ad, torch.tensor([1.0, 2.0])
    product = declare("(a: T[...], b: T[...]) -> (y: T[...])", lambda a, b, y: np.multiply(a, b, y))
    product.vjp(lambda ab, _, dy: (product(dy[0], ab[1]), product(dy[0], ab[0])))
    product.jvp(lambda ab, _, dab: dab[0] * ab[1] + ab[0] * dab[1])

    def f(x):
        return product(x, x) + x * x

    def dual(x):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(f(forward_ad.make_dual(x, x))).tangent

    function, expected = {
        "jvp": (lambda x: torch.func.jvp(f, (x,), (x,))[1], [4, 16]),
        "dual": (dual, [4, 16]),
        "hessian": (torch.func.hessian(lambda x: f(x).sum()), [[4, 0], [0, 4]]),
    }[mode]

    assert compiled(function)(x).tolist() == expected


@pytest.mark.parametrize("output", ["c: T[n] if bs", "c: T[len(bs)]?"])
def test_an_empty_list_does_not_pass_for_an_absent_one_where_an_output_tells(output):
    kernel = declare(f"(x: T[n], bs: list[T[n]]?) -> (y: T[n], {output})", lambda *_: None)
    x = torch.ones(2, requires_grad=True)

    assert kernel(x.detach(), [])[1].dtype == kernel(x, [x])[1].dtype == torch.float32
    assert kernel(x, None)[1] is None
    with pytest.raises(ferrule.ShapeError, match="empty list for an absent one, and so make no c"):
        kernel(x, [])
