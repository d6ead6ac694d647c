"""Tensors that outlive their memory, as FSDP leaves them."""

import pytest

import ferrule
from tests.kernels.sample_kernels import affine, copy, scale_
from tests.support import need

torch = need("torch")
SIDE = 64


def ones(*shape):
    return torch.ones(shape or (SIDE, SIDE))


def without_memory(tensor, how):
    """A copy of `tensor` in a flat buffer, which is then resized."""
    size = tensor.nbytes
    start, left = {"freed": (0, 0), "view": (256, 0), "shrunk": (256, 256 + size - 1)}[how]
    flat = torch.zeros(start + size, dtype=torch.uint8)
    view = flat[start:].view(tensor.dtype).view(tensor.shape)
    flat.untyped_storage().resize_(left)
    return view


def with_gradient(x):
    return x.requires_grad_()


def operator(kernel):
    kernel.register("torch")
    return getattr(torch.ops.sample, kernel.signature.short_name)


def under_profiler(function):
    with torch.profiler.profile():
        return function()


def quantized(lose, part):
    q = ferrule.quantize(ones(), "mxfp8")
    setattr(q, part, lose(getattr(q, part)))
    return q


CALLS = {
    "input": lambda lose: copy(lose(ones())),
    "second input": lambda lose: affine(ones(), lose(ones(SIDE))),
    "mut": lambda lose: scale_(lose(ones()), 2.0),
    "out": lambda lose: copy(ones(), out=lose(ones())),
    "dispatched out": lambda lose: under_profiler(lambda: copy(ones(), out=lose(ones()))),
    "autograd": lambda lose: affine(lose(ones()), with_gradient(ones(SIDE))),
    "operator": lambda lose: operator(copy)(lose(ones())),
    "vmap": lambda lose: torch.vmap(copy)(lose(ones())),
    "conjugate": lambda lose: copy(lose(ones().to(torch.complex64)).conj()),
    "amax": lambda lose: ferrule.amax(lose(ones())),
    "quantize": lambda lose: ferrule.quantize(lose(ones()), "nvfp4"),
    "fake_quantize": lambda lose: ferrule.fake_quantize(with_gradient(lose(ones())), "mxfp8"),
    "given amax": lambda lose: ferrule.quantize(ones(), "nvfp4", amax=lose(ones(1))),
    "quantize out": lambda lose: ferrule.quantize(ones(), "mxfp8", out=quantized(lose, "data")),
    "dequantize": lambda lose: quantized(lose, "scale").dequantize(),
    "dequantize out": lambda lose: ferrule.quantize(ones(), "mxfp8").dequantize(out=lose(ones())),
    "codes": lambda lose: quantized(lose, "data").codes(),
    "block_scales": lambda lose: quantized(lose, "scale").block_scales(),
    "linear": lambda lose: ferrule.linear(ones(), lose(ones()), "mxfp8"),
}


@pytest.mark.parametrize("how", ["freed", "view", "shrunk"])
@pytest.mark.parametrize("call", CALLS)
def test_a_tensor_without_its_memory_is_refused(call, how):
    with pytest.raises(ferrule.Error, match="storage was freed or shrunk") as caught:
        CALLS[call](lambda tensor: without_memory(tensor, how))

    assert caught.value.code is ferrule.Code.FAILED_PRECONDITION


@pytest.mark.parametrize(
    "call",
    [
        copy,
        lambda x: ferrule.quantize(x, "mxfp8", "colwise"),
        lambda x: ferrule.linear(x, ones(), "mxfp8"),
    ],
    ids=["kernel", "quantize", "linear"],
)
def test_one_that_would_be_copied_first_is_refused(call):
    x = ones(33, SIDE, SIDE)[1:].transpose(0, 1)
    x.untyped_storage().resize_(0)

    with pytest.raises(ferrule.Error, match="storage was freed or shrunk"):
        call(x)


@pytest.mark.parametrize(
    "forward",
    [lambda x, w: affine(x, w[0]), lambda x, w: ferrule.linear(x, w, "mxfp8")],
    ids=["kernel", "linear"],
)
def test_a_backward_pass_needs_the_memory_back(forward):
    x, w = with_gradient(ones()), ones(2, SIDE, SIDE)[1]
    loss = forward(x, w).sum()
    (expected,) = torch.autograd.grad(loss, x, retain_graph=True)
    storage = w.untyped_storage()
    kept = storage.clone()

    storage.resize_(0)
    with pytest.raises(ferrule.Error, match="storage was freed or shrunk"):
        loss.backward(retain_graph=True)
    storage.resize_(kept.nbytes()).copy_(kept)

    assert torch.equal(torch.autograd.grad(loss, x)[0], expected)


def test_what_still_lies_in_the_storage_is_taken():
    flat = torch.arange(8.0)
    front, empty = flat[1:4], flat[8:]
    flat.untyped_storage().resize_(4 * 4)

    assert copy(front).tolist() == [1, 2, 3]
    assert copy(empty).shape == (0,)


def test_a_view_of_lazy_zeros_is_read_as_zeros():
    x = with_gradient(ones(4))
    (zeros,) = torch.autograd.grad(x.sgn(), x, ones(4))

    assert copy(zeros[1:]).tolist() == [0, 0, 0]
