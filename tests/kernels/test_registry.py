"""Kernels by name, and the choice among their implementations."""

import csv
import pickle
import weakref

import numpy as np
import pytest

import ferrule
from tests.frameworks.drivers import DRIVERS, driver_for
from tests.kernels.sample_kernels import declare
from tests.support import need

X = np.zeros(2, np.float32)


@pytest.fixture
def kernel(request):
    return ferrule.kernel(f"registry::{request.node.name}(x: T[n]) -> (y: int32[])")


def answering(number):
    return lambda x, y: y.fill(number)


def test_a_function_whose_call_does_not_run_its_body_is_refused(kernel):
    async def coroutine(x, y):
        y.fill(1)

    for function in (coroutine, lambda x, y: (yield)):
        with pytest.raises(ferrule.Error, match="cannot be a generator or an async function"):
            kernel.implement(function)


def test_the_implementation_for_a_type_beats_the_general_one(kernel):
    kernel.implement(answering(1), dtypes=("float32", np.int8))
    kernel.implement(answering(2))

    assert [kernel(X.astype(t)) for t in ("f4", "i1", "f8")] == [1, 1, 2]


def test_onednn_comes_first_falls_back_to_cpu_and_can_be_overruled(kernel):
    kernel.implement(answering(1), backend="cpu")
    kernel.implement(answering(2), backend="mkldnn", dtypes="float32")

    assert [kernel(X), kernel(X.astype("f8"))] == [2, 1]
    assert [kernel.using("cpu")(X), kernel.using("onednn")(X.astype("f8"))] == [1, 1]
    assert kernel.backends == ("cpu", "onednn")


def test_a_forced_backend_holds_under_compilers(kernel):
    torch, jax = need("torch"), need("jax")
    kernel.implement(answering(1), backend="cpu")
    kernel.implement(answering(2), backend="onednn")
    forced = kernel.using("cpu")

    compiled = torch.compile(lambda x: (kernel(x), forced(x)), fullgraph=True, backend="aot_eager")

    assert compiled(torch.zeros(2)) == (2, 1)
    assert jax.jit(lambda x: (kernel(x), forced(x)))(X) == (2, 1)


def test_cudnn_falls_back_to_cuda(kernel):
    function = ferrule.cpp("void f(ferrule::View<const float>, ferrule::View<int>) {}", "f")
    kernel.implement(function, backend="gpu")

    chosen = kernel.using("cudnn")._choose(ferrule.device("cuda:1"), {})

    assert chosen.function is function
    with pytest.raises(ferrule.DeviceError, match="cudnn runs on cuda, but the arrays are on cpu"):
        kernel.using("gpudnn")(X)


def test_with_no_match_the_error_lists_what_exists(kernel):
    with pytest.raises(ferrule.DeviceError, match=r"no implementation for cpu.*it has none"):
        kernel(X)
    kernel.implement(answering(1), dtypes="int8")
    with pytest.raises(ferrule.DTypeError, match=r"T = float32; it has cpu where T in \{int8\}"):
        kernel(X)


def test_what_cannot_be_an_implementation_is_refused(kernel):
    with pytest.raises(ferrule.Error, match="or a callable, but got int"):
        kernel.implement(3)
    with pytest.raises(ferrule.DeviceError, match="cannot serve cuda"):
        kernel.implement(answering(1), backend="cuda")
    with pytest.raises(ferrule.DeviceError, match="unknown backend 'tpu'"):
        kernel.implement(answering(1), backend="tpu")
    with pytest.raises(ferrule.SignatureError, match="mut arguments has no vjp"):
        ferrule.kernel("registry::written(mut x: int8[]) -> ()").vjp(print)


def test_running_a_notebook_cell_again_replaces_the_implementation():
    for number in 1, 2:
        kernel = ferrule.kernel("registry::cell(x: float32[n]) -> (y: int32[])")
        kernel.implement(answering(number))

        assert kernel(X) == number


def test_a_conflicting_declaration_says_where_the_first_was_made():
    ferrule.kernel("registry::taken(x: float32[n]) -> ()", aliases=["registry::taken_v2"])

    for text in "registry::taken(x: int8[n]) -> ()", "registry::taken_v2() -> ()":
        with pytest.raises(ferrule.SignatureError, match=r"test_registry\.py:\d+") as caught:
            ferrule.kernel(text)
        assert caught.value.code is ferrule.Code.ALREADY_EXISTS


def test_aliases_go_both_ways_and_leave_unknown_names():
    names = ("registry::sum_v2", "registry::total")
    kernel = ferrule.kernel("registry::sum(x: float32[n]) -> ()", aliases=names)

    assert ferrule.lookup("registry::total") is kernel is pickle.loads(pickle.dumps(kernel))
    assert kernel.aliases == ferrule.op_names(kernel.name) == names
    assert ferrule.kernel_name("registry::sum_v2") == "registry::sum"
    assert (ferrule.kernel_name("other"), ferrule.op_names("other")) == ("other", ("other",))
    with pytest.raises(ferrule.Error, match="did you mean registry::total"):
        ferrule.lookup("registry::totla")


def test_paddles_aliases_apply_once():
    need("paddle")

    assert ferrule.kernel_name("matmul_v2", system="paddle") == "matmul"
    assert ferrule.kernel_name("matmul", system="paddle") == "legacy_matmul"
    assert ferrule.op_names("matmul", system="paddle") == ("matmul_v2",)


def test_paddles_aliases_are_those_of_the_outside_table(shared_dir):
    need("paddle")
    with (shared_dir / "tables/paddle_aliases.csv").open() as file:
        table = {row["op"]: row["kernel"] for row in csv.DictReader(file)}

    assert {op: ferrule.kernel_name(op, system="paddle") for op in table} == table
    assert all(op in ferrule.op_names(name, system="paddle") for op, name in table.items())


class Weights:
    """An implementation that holds something large."""

    def __init__(self, during_call=lambda: None):
        self.during_call = during_call

    def __call__(self, x, y):
        self.during_call()
        y.fill(1)


@pytest.mark.parametrize("name", DRIVERS)
def test_a_replaced_implementation_is_freed(name):
    host, kernel = driver_for(name), declare("(x: T[n]) -> (y: int32[])", answering(0))
    old = weakref.ref(kernel.implement(Weights()))
    for variant in kernel, kernel.using("cpu"):
        assert host.numpy(variant(host.array(X))) == 1
    ferrule.testing.check(kernel, lambda x: 1, frameworks=[], values={"T": "float32"})

    kernel.implement(answering(2))

    assert old() is None
    assert host.numpy(kernel(host.array(X))) == 2


@pytest.mark.parametrize("name", ["numpy", "jax"])
def test_an_implementation_that_is_replaced_while_it_runs_lives_until_it_returns(name):
    host, kernel = driver_for(name), declare("(x: T[n]) -> (y: int32[])", answering(0))
    old = weakref.ref(kernel.implement(Weights(lambda: kernel.implement(answering(2)))))

    assert [host.numpy(kernel(host.array(X))) for _ in range(2)] == [1, 2]
    assert old() is None


@pytest.mark.parametrize("name", DRIVERS)
def test_a_check_does_not_change_what_later_calls_run(name):
    host, ran = driver_for(name), []
    kernel = declare("(x: float32[n]) -> (scratch w: int32[n], y: int32[])", lambda *_: None)
    for backend in "cpu", "onednn":
        kernel.implement(lambda x, w, y, b=backend: (ran.append(b), y.fill(1)), backend)

    ferrule.testing.check(kernel, lambda x: 1, frameworks=[])

    assert (host.numpy(kernel(host.array(X))), ran[-1]) == (1, "onednn")
    kernel.implement(lambda x, w, y: y.fill(3), "onednn")
    assert host.numpy(kernel(host.array(X))) == 3
