"""Each framework behind the same few verbs, written with its own calls alone."""

import numpy as np

from tests.support import need


class NumPy:
    name = "numpy"
    array = staticmethod(np.array)
    numpy = staticmethod(np.asarray)

    def compile(self, function):
        return function

    def owns(self, value):
        return type(value) is np.ndarray


class Torch:
    name = "torch"

    def __init__(self):
        self.torch = need("torch")

    def array(self, values):
        return self.torch.tensor(values)

    def numpy(self, tensor):
        return tensor.detach().numpy()

    def compile(self, function):
        self.torch.compiler.reset()
        return self.torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")

    def owns(self, value):
        return type(value) is self.torch.Tensor

    def gradients(self, function, *arrays):
        leaves = [array.requires_grad_() for array in arrays]
        return self.torch.autograd.grad(function(*leaves), leaves)


class Jax:
    name = "jax"

    def __init__(self):
        self.jax = need("jax")
        self.array, self.compile = self.jax.numpy.array, self.jax.jit

    numpy = staticmethod(np.asarray)

    def owns(self, value):
        return isinstance(value, self.jax.Array)

    def gradients(self, function, *arrays):
        return self.jax.grad(function, range(len(arrays)))(*arrays)


class Paddle:
    name = "paddle"

    def __init__(self):
        self.paddle = need("paddle")
        self.array = self.paddle.to_tensor

    def numpy(self, tensor):
        return tensor.numpy()

    def compile(self, function):
        # to_static parses the source, and can read neither a lambda nor *args.
        def call(arrays):
            return function(*arrays)

        static = self.paddle.jit.to_static(call, full_graph=True)
        return lambda *arrays: static(list(arrays))

    def owns(self, value):
        return isinstance(value, self.paddle.Tensor)

    def gradients(self, function, *arrays):
        for array in arrays:
            array.stop_gradient = False
        function(*arrays).backward()
        return [array.grad for array in arrays]


DRIVERS = {driver.name: driver for driver in (NumPy, Torch, Jax, Paddle)}


def driver_for(mode):
    """`mode` is a framework's name, with "-compiled" after it or not. `run` does as it says."""
    name, _, compiled = mode.partition("-")
    driver = DRIVERS[name]()
    driver.compiled = bool(compiled)
    driver.run = driver.compile if compiled else lambda function: function
    return driver


MODES = [*DRIVERS, "torch-compiled", "jax-compiled", "paddle-compiled"]
