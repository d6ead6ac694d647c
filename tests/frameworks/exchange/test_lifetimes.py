"""Who keeps shared memory alive, and who frees it."""

import ctypes
import gc
import itertools
import sys
import threading
import weakref

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import ferrule
from tests.frameworks.exchange.at_hand import FRAMEWORKS, aligned, at_hand, values_of
from tests.support import need, run_python

VALUES = np.arange(16, dtype=np.float32)
OTHERS = list(FRAMEWORKS)[1:]


def watched():
    """An array, and a function that says whether its memory is alive."""
    x = aligned(VALUES)
    reference = weakref.ref(x.base)
    return x, lambda: reference() is not None


def settle():
    """JAX frees some objects only at its next call."""
    gc.collect(0)
    if "jax" in sys.modules:
        ferrule.to(aligned(VALUES), "jax")


@pytest.mark.parametrize(("first", "second"), list(itertools.permutations(FRAMEWORKS, 2)))
def test_the_source_lives_as_long_as_any_view_and_no_longer(first, second):
    at_hand(first), at_hand(second)
    x, alive = watched()

    y = ferrule.to(ferrule.to(x, first, copy=False), second, copy=False)
    del x
    settle()

    assert alive()
    assert_array_equal(values_of(y), VALUES)
    del y
    settle()
    assert not alive()


@pytest.mark.parametrize("order", list(itertools.permutations(range(4)))[::5])
def test_torch_to_paddle_twice_is_freed_once_in_any_order(order):
    torch, _ = need("torch"), need("paddle")
    x, alive = watched()
    chain = [torch.from_numpy(x)]
    del x
    for name in ("paddle", "torch", "paddle"):
        chain.append(ferrule.to(chain[-1][:], name, copy=False))

    for index in order:
        assert alive()
        assert_array_equal(chain[index].numpy(), VALUES)
        chain[index] = None

    assert not alive()


def test_one_address_may_enter_paddle_twice():
    need("paddle")
    x, alive = watched()
    first, second = ferrule.to(x, "paddle"), ferrule.to(x, "paddle")

    del x, first
    assert_array_equal(second.numpy(), VALUES)
    del second
    assert not alive()


def test_the_dlpack_way_into_paddle_releases_outside_paddles_lock():
    """Device memory takes this way. Here host memory does, holding another import."""
    paddle, torch = need("paddle"), need("torch")
    from ferrule.frameworks.exchange import dlpack
    from ferrule.frameworks.paddle.exchange import import_by_dlpack

    x, alive = watched()
    inner = paddle.from_dlpack(torch.from_numpy(x))
    outer = import_by_dlpack(dlpack.ask(inner[4:]))
    view = dlpack.ask(outer)
    view.producer = outer
    again = import_by_dlpack(view)

    assert outer.data_ptr() == x.ctypes.data + 16 != again.data_ptr()
    del x, inner, outer, view
    assert_array_equal(again.numpy(), VALUES[4:])
    assert not alive()


def test_torch_cannot_free_shared_memory_by_a_resize():
    x = need("torch").ones(4)
    view = ferrule.to(x, "numpy")

    with pytest.raises(RuntimeError, match="not resizable"):
        x.resize_(2**20)

    assert_array_equal(view, [1] * 4)


@pytest.mark.parametrize("name", OTHERS)
def test_other_threads_may_release_while_this_one_exchanges(name):
    at_hand(name)
    pairs = [watched() for _ in range(200)]
    checks, arrays = [alive for _, alive in pairs], [ferrule.to(x, name) for x, _ in pairs]
    del pairs

    def release():
        for _ in range(50):
            arrays.pop()

    threads = [threading.Thread(target=release) for _ in range(4)]
    for thread in threads:
        thread.start()
        ferrule.to(aligned(VALUES), name)
    for thread in threads:
        thread.join()
    settle()

    assert not any(alive() for alive in checks)


def test_a_native_thread_releases_without_waiting_for_the_gil():
    from ferrule.frameworks.numpy import exchange as numpy
    from tests.frameworks.exchange.at_hand import tensor_in

    x, alive = watched()
    capsule = numpy.read(x, None).capsule()
    del x
    tensor = tensor_in(capsule)
    # As a consumer does. The deleter follows the tensor and its context.
    rename = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)
    rename(("PyCapsule_SetName", ctypes.pythonapi))(capsule, None)
    deleter = ctypes.c_void_p.from_address(ctypes.addressof(tensor) + ctypes.sizeof(tensor) + 8)
    holding_gil, thread = ctypes.PyDLL(None), ctypes.c_ulong()

    assert (
        holding_gil.pthread_create(ctypes.byref(thread), None, deleter, ctypes.byref(tensor)) == 0
    )
    assert holding_gil.pthread_join(thread, None) == 0

    numpy.read(VALUES, None).capsule()
    assert not alive()


def test_a_long_chain_of_views_is_freed_without_exhausting_the_stack():
    need("torch")
    x, alive = watched()
    for _ in range(2000):
        x = ferrule.to(ferrule.to(x[:], "torch")[:], "numpy")
    holder = [x]
    del x

    usual = threading.stack_size(2**18)
    thread = threading.Thread(target=holder.clear)
    thread.start()
    threading.stack_size(usual)
    thread.join()

    assert not alive()


class Mallinfo(ctypes.Structure):
    _fields_ = tuple((f"field{index}", ctypes.c_size_t) for index in range(10))


def in_use():
    """Bytes that malloc has handed out, and objects that Python has."""
    mallinfo = getattr(ctypes.CDLL(None), "mallinfo2", None) or pytest.skip("no mallinfo2")
    mallinfo.restype = Mallinfo
    gc.collect()
    sys._clear_type_cache()  # It keeps thousands of the names that native code looks up.
    info = mallinfo()
    return np.array([info.field7 + info.field4, sys.getallocatedblocks()])


def wander(x, rounds):
    """Each result is the next source, over every ordered pair."""
    for _ in range(rounds):
        for first, second in itertools.combinations(FRAMEWORKS, 2):
            x = ferrule.to(ferrule.to(ferrule.to(x, first), second), first)
    return x


def test_exchanges_leave_memory_flat():
    for name in FRAMEWORKS:
        at_hand(name)
    x = wander(aligned(VALUES), 50)
    before = in_use()

    x = wander(x, 300)

    # The least leak on any one of the pairs would be 9,600 bytes or 300 objects.
    assert (in_use() - before < [8_000, 250]).all()
    assert_array_equal(values_of(x), VALUES)


def test_python_exits_cleanly_with_live_arrays_and_a_busy_daemon_thread():
    for name in FRAMEWORKS:
        at_hand(name)
    source = """
        import itertools, threading, numpy as np, ferrule
        names = ("numpy", "torch", "jax", "paddle", "tvm", "iree")
        x = ferrule.to(np.ones((256, 256), "f4"), "numpy", copy=True)
        kept = [ferrule.to(ferrule.to(x, a), b) for a, b in itertools.permutations(names, 2)]
        kept.append(kept)
        pending = [ferrule.to(x, "jax") @ ferrule.to(x, "jax") for _ in range(20)]

        def exchange():
            while True:
                ferrule.to(ferrule.to(x, "tvm"), "numpy")

        threading.Thread(target=exchange, daemon=True).start()
        print("done")
    """
    assert run_python(source, timeout=120) == "done\n"


@pytest.mark.parametrize("size", [0, 60])
def test_a_torch_tensor_whose_storage_was_cut_is_refused(size):
    x = need("torch").ones(16)[4:]
    x.untyped_storage().resize_(size)
    with pytest.raises(ferrule.Error, match="freed or shrunk"):
        ferrule.to(x, "numpy")
