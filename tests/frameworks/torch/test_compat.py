"""A PyTorch that lacks a private name gets the public way, with the same results."""

import pytest

from tests.support import need, run_python

need("torch")
SOURCE = """
import importlib, sys
import numpy as np, torch, ferrule
import torch._dynamo

# PyTorch needs its own names, so they are missing only while Ferrule looks for them.
real = importlib.import_module
def hiding(name, *args):
    if sys._getframe(1).f_code.co_name == "_private" and name.startswith({hidden!r}):
        raise ImportError(name)
    return real(name, *args)
importlib.import_module = hiding

cube = ferrule.kernel("compat::cube(x: float32[...]) -> (y: float32[...])")
cube.implement(lambda x, y: np.power(x, 3, out=y))
cube.vjp(lambda inputs, outputs, cotangents: 3 * inputs[0] ** 2 * cotangents[0])
double = ferrule.kernel("compat::double(mut x: float32[...]) -> ()")
double.implement(lambda x: np.multiply(x, 2, out=x))

x = torch.tensor([1.0, 2.0])
assert cube(x).tolist() == [1, 8]
assert torch.vmap(cube)(x).tolist() == [1, 8]
for function in (cube, torch.compile(cube, fullgraph=True, backend="aot_eager")):
    leaf = x.clone().requires_grad_()
    function(leaf).sum().backward()
    assert leaf.grad.tolist() == [3, 12]
version = x._version
assert double(x).tolist() == [2, 4] and x._version > version
assert ferrule.fake_quantize(x, "fp8").tolist() == [2, 4]
print(sys.modules["ferrule.frameworks.torch.compat"].{probe})
"""


@pytest.mark.parametrize(
    ("hidden", "probe"),
    [("torch._C", "_after_autograd"), ("torch", "_SINGLE_LEVEL[0]")],
)
def test_calls_gradients_and_compilation_work_without(hidden, probe):
    assert run_python(SOURCE.format(hidden=hidden, probe=probe)).strip() == "None"
