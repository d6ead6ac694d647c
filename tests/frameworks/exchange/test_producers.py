"""Producers and capsules from outside the six frameworks."""

import contextlib
import gc

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import ferrule
from tests.frameworks.exchange.at_hand import FRAMEWORKS, aligned, at_hand, values_of
from tests.frameworks.exchange.hand_made_dlpack import Producer
from tests.support import need

MEMORY = aligned(np.arange(40, dtype=np.float32))
CUDA = (2, 1)
READ_ONLY, IS_COPIED, PADDED = 1, 2, 4


@pytest.mark.parametrize("name", FRAMEWORKS)
def test_byte_offset_and_null_strides_are_honoured_and_the_deleter_runs_once(name):
    target, producer = at_hand(name), Producer(MEMORY, (2, 3), offset=64)

    y = ferrule.to(producer, name, copy=False)

    assert_array_equal(values_of(y), MEMORY[16:22].reshape(2, 3))
    assert target.address(y) == MEMORY.ctypes.data + 64
    assert producer.freed == 0
    del y
    gc.collect(0)
    assert producer.freed == 1


@pytest.mark.parametrize("options", [{}, {"max_version": (1, 0)}])
def test_a_capsule_of_either_version_is_taken_once(options):
    capsule = MEMORY.__dlpack__(**options)

    assert ferrule.to(capsule, "numpy").ctypes.data == MEMORY.ctypes.data
    with pytest.raises(ferrule.Error, match="used before"):
        ferrule.to(capsule, "numpy")


def test_a_producer_from_before_dlpack_1_is_asked_without_options():
    class Old:
        def __dlpack__(self, stream=None):
            return MEMORY.__dlpack__()

    assert ferrule.to(Old(), "numpy", copy=False).ctypes.data == MEMORY.ctypes.data


def test_flags_are_honoured():
    assert not ferrule.to(Producer(MEMORY, (4,), flags=READ_ONLY), "numpy").flags.writeable
    with pytest.raises(ferrule.Error, match="its producer made a copy"):
        ferrule.to(Producer(MEMORY, (4,), flags=IS_COPIED), "numpy", copy=False)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"kind": (1, 4, 1)}, [1, 2, 3]),
        ({"kind": (1, 4, 1), "flags": PADDED}, [1, 3, 5]),
        ({"kind": (1, 4, 2)}, [1, 2, 3, 4, 5, 6]),
        ({"kind": (1, 4, 2), "strides": (-1,), "offset": 2}, [5, 6, 3, 4, 1, 2]),
    ],
)
def test_each_way_to_describe_nibbles_is_read(options, expected):
    producer = Producer(np.array([0x21, 0x43, 0x65], np.uint8), (3,), **options)

    assert ferrule.to(producer, "numpy").astype(int).tolist() == expected


def test_pinned_memory_is_host_memory():
    y = ferrule.to(Producer(MEMORY, (4,), device=(3, 0)), "numpy", copy=False)

    assert_array_equal(y, MEMORY[:4])


@pytest.mark.parametrize(
    ("memory", "shape", "options", "message"),
    [
        (MEMORY, (2,), {"kind": (2, 32, 4)}, r"\(2, 32, 4\) is no known dtype"),
        (MEMORY, (2,), {"kind": (1, 1, 1)}, "uint1 is ambiguous"),
        (MEMORY, (2,), {"kind": (17, 4, 1), "strides": (2,)}, "strides cannot address"),
        (MEMORY, (2,), {"device": (99, 0)}, "device type 99"),
        (MEMORY, (-2,), {}, "negative size"),
        (None, (2,), {}, "no memory"),
    ],
)
def test_a_tensor_that_cannot_be_read_is_named_and_freed(memory, shape, options, message):
    producer = Producer(memory, shape, **options)

    with pytest.raises(ferrule.Error, match=message):
        ferrule.to(producer, "numpy")

    assert producer.freed == 1


def test_a_later_major_version_is_refused():
    with pytest.raises(ferrule.Error, match="DLPack 2 is not supported"):
        ferrule.to(Producer(MEMORY, (2,), major=2), "numpy")


class OnDevice(Producer):
    """Host memory that claims to be on a GPU, and copies itself when it is asked to."""

    def __dlpack__(self, *, copy=None, dl_device=None, **request):
        if not copy:
            return super().__dlpack__(**request)
        return Producer(self.memory.copy(), (4,), device=dl_device or self.device).__dlpack__()


def test_device_memory_is_shared_on_its_device_and_copied_by_its_producer():
    tvm, x = at_hand("tvm"), OnDevice(MEMORY, (4,), device=CUDA)

    shared, copied = ferrule.to(x, "tvm", copy=False), ferrule.to(x, "tvm", copy=True)

    assert ferrule.device(shared) == ferrule.device(copied) == ferrule.device("cuda:1")
    assert tvm.address(shared) == MEMORY.ctypes.data != tvm.address(copied)
    assert_array_equal(ferrule.to(x, "numpy"), MEMORY[:4])
    with pytest.raises(ferrule.DeviceError, match="it is on cuda:1"):
        ferrule.to(x, "numpy", copy=False)


def test_device_memory_that_nobody_can_copy_is_never_read():
    x = Producer(MEMORY, (4,), device=CUDA)

    with pytest.raises(ferrule.DeviceError, match="did not copy"):
        ferrule.to(x, "numpy")
    with pytest.raises(ferrule.DeviceError, match="pass the array itself"):
        ferrule.to(x.__dlpack__(), "numpy")


def test_a_consumers_stream_reaches_the_producer():
    from ferrule.frameworks.exchange import dlpack

    x = Producer(MEMORY, (4,), device=CUDA)

    dlpack.read(x, None).__dlpack__(stream=77)

    assert x.requests[-1] == {"stream": 77}


def test_a_torch_tensor_need_not_be_on_the_current_device(monkeypatch):
    torch, current = need("torch"), [0]

    @contextlib.contextmanager
    def device(index):
        current.append(index)
        yield
        current.pop()

    class OnSecondGpu(torch.Tensor):
        is_cuda = True

        def get_device(self):
            return 1

        def __dlpack__(self, **request):
            if current[-1] != 1:
                raise BufferError("this tensor is not on the current device")
            return OnDevice(MEMORY, (4,), device=CUDA).__dlpack__(**request)

    monkeypatch.setattr(torch.cuda, "device", device)
    x = torch.zeros(4).as_subclass(OnSecondGpu)

    assert_array_equal(ferrule.to(x, "numpy"), MEMORY[:4])
    assert ferrule.device(ferrule.to(x, "tvm")) == ferrule.device("cuda:1")
    assert current == [0]


@pytest.fixture
def jax_without_cpu(monkeypatch):
    """As under JAX_PLATFORMS=cuda. The CPU device plays the GPU."""
    jax = need("jax")
    array_type = type(jax.numpy.zeros(1))
    list_devices = jax.local_devices

    def local_devices(backend=None):
        if backend == "cpu":
            raise RuntimeError("Unknown backend cpu")
        return list_devices()

    def export(self, *, dl_device=None, **request):
        if dl_device == (1, 0):
            raise RuntimeError("Unknown backend cpu")
        return Producer(MEMORY, self.shape, device=CUDA).__dlpack__(**request)

    monkeypatch.setattr(jax, "local_devices", local_devices)
    monkeypatch.setattr(array_type, "__dlpack__", export)
    return jax


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float4_e2m1fn"])
def test_host_memory_is_copied_for_a_jax_with_no_cpu_backend(jax_without_cpu, dtype):
    x = aligned(MEMORY[:4].astype(ferrule.dtype(dtype).to("numpy")))

    y = ferrule.to(x, "jax")
    x[...] = 0

    assert y.dtype == x.dtype
    assert_array_equal(y.astype("float32"), MEMORY[:4])
    with pytest.raises(ferrule.Error, match="jax has no CPU backend"):
        ferrule.to(x, "jax", copy=False)


def test_a_jax_array_reaches_the_host_with_no_cpu_backend(jax_without_cpu):
    x = jax_without_cpu.numpy.arange(4.0) + 7

    assert ferrule.to(x, "numpy").tolist() == [7, 8, 9, 10]
    assert ferrule.to(x, "numpy", copy=True).flags.writeable
    with pytest.raises(ferrule.DeviceError, match="it is on cuda:1"):
        ferrule.to(x, "numpy", copy=False)


@pytest.mark.parametrize("name", ["torch", "jax", "paddle"])
def test_a_device_that_the_target_cannot_reach_is_named(name):
    need(name)
    with pytest.raises(ferrule.DeviceError, match=f"{name} .* vpi:0"):
        ferrule.to(Producer(MEMORY, (4,), device=(9, 0)), name)
