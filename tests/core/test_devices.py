import pickle
import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import ferrule
from ferrule import Code, Device, DeviceError, backend, device
from ferrule.core.native import TVM_FFI_FOLDER
from tests.support import need


def dlpack_numbers():
    (header,) = Path(TVM_FFI_FOLDER).glob("include/dlpack/dlpack.h")
    enum = re.search(r"kDLCPU = 1,.*?DLDeviceType;", header.read_text(), re.DOTALL)[0]
    return {name.lower(): int(number) for name, number in re.findall(r"kDL(\w+) = (\d+)", enum)}


@pytest.mark.parametrize(("name", "number"), dlpack_numbers().items())
def test_every_type_in_dlpacks_header_goes_both_ways(name, number):
    found = device((number, 3))

    assert (found.type.replace("_", ""), found.index) == (name, 3)
    assert found.to("dlpack") == (number, 3)
    assert device(str(found)) == found


def test_tvm_devices_go_both_ways():
    tvm_ffi = need("tvm_ffi")

    assert device("cuda:1").to("tvm") == tvm_ffi.device("cuda", 1)
    for number in dlpack_numbers().values():
        assert device(device((number, 2)).to("tvm")) == device((number, 2))


@pytest.mark.parametrize(
    ("text", "kind", "index"),
    [("cpu", "cpu", 0), ("CUDA:12", "cuda", 12), ("gpu:1", "cuda", 1), ("hip:2", "rocm", 2)],
)
def test_names(text, kind, index):
    assert device(text) == Device(kind, index)


def test_a_device_is_a_value():
    found = device("cuda:1")

    assert pickle.loads(pickle.dumps(found)) == found != device("cuda:0")
    assert {found: 1}[eval(repr(found), {"ferrule": ferrule})] == 1


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [("cpu", "cpu"), ("cuda:1", "cuda:1"), ("oneapi:2", "xpu:2"), ("metal:0", "mps:0")],
)
def test_torch_devices_go_both_ways(ours, theirs):
    torch = need("torch")

    assert device(ours).to("torch") == torch.device(theirs)
    assert device(torch.device(theirs)) == device(theirs, system="torch") == device(ours)


def test_the_xpu_of_paddle_is_not_that_of_torch():
    torch, paddle = need("torch"), need("paddle")
    intel, kunlun = device(torch.device("xpu:0")), device(paddle.device.Device("xpu:0"))

    assert intel != kunlun == backend("xpu").device(0)
    with pytest.raises(DeviceError, match=r"torch has no device xpu:0.*Kunlun"):
        kunlun.to("torch")
    with pytest.raises(DeviceError, match=r"paddle has no device oneapi:0.*Intel"):
        intel.to("paddle")


def test_a_rocm_build_of_torch_says_cuda_for_amds_gpus(monkeypatch):
    torch = need("torch")
    monkeypatch.setattr(torch.version, "hip", "6.4")

    assert device(torch.device("cuda:1")) == device("rocm:1")
    assert device("rocm:1").to("torch") == torch.device("cuda:1")
    with pytest.raises(DeviceError, match="torch has no device cuda:1"):
        device("cuda:1").to("torch")


def test_the_cpu_of_jax_and_of_paddle_goes_both_ways():
    jax, paddle = need("jax"), need("paddle")

    assert device("cpu").to("jax") == jax.devices("cpu")[0]
    assert isinstance(device("cpu").to("paddle"), paddle.CPUPlace)
    assert device(jax.devices("cpu")[0]) == device(paddle.CPUPlace()) == device("cpu")


def test_paddles_gpu_places_go_both_ways_without_a_gpu():
    need("paddle")
    place, pinned = device("cuda:1").to("paddle"), device("cuda_host").to("paddle")

    assert (place.is_gpu_place(), place.gpu_device_id()) == (True, 1)
    assert pinned.is_cuda_pinned_place()
    assert (device(place), device(pinned)) == (device("cuda:1"), device("cuda_host:0"))


@pytest.mark.parametrize(("system", "name"), [("jax", "cuda:99"), ("paddle", "xpu:99")])
def test_absent_hardware_is_unavailable(system, name):
    need(system)
    with pytest.raises(DeviceError, match=f"{system} finds no {name}") as caught:
        device(name).to(system)

    assert caught.value.code is Code.UNAVAILABLE


@pytest.mark.parametrize("name", ["numpy", "torch", "jax", "paddle", "tvm", "iree"])
def test_an_array_gives_its_device(name):
    need({"tvm": "tvm_ffi", "iree": "iree.runtime"}.get(name, name))

    assert device(ferrule.to(np.ones(2, np.float32), name)) == device("cpu")


def test_any_dlpack_producer_gives_its_device():
    class Producer:
        def __dlpack_device__(self):
            return 10, 3

    assert device(Producer()) == device("rocm:3")


def test_a_tracer_has_no_device():
    with pytest.raises(DeviceError, match="being traced"):
        need("jax").jit(device)(1.0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: device("hpu:0"), "the device type hpu is not supported"),
        (lambda: device(need("torch").device("meta")), "the device type meta is not supported"),
        (lambda: device("cuda:-1"), "written like cpu or cuda:1"),
        (lambda: device((5, 0)), "DLPack device type 5 is unknown"),
        (lambda: device(3), "expected an array, a device or its name, but got int"),
        (lambda: device("cpu").to("mxnet"), "unknown system 'mxnet'"),
        (lambda: device("npu:0").to("dlpack"), "dlpack has no device npu:0"),
        (lambda: need("torch") and device("cuda:256").to("torch"), "torch has no device cuda:256"),
        (lambda: backend("cuda").device(-1), "whole number from 0, but got -1"),
        (lambda: backend("kps"), "unknown backend 'kps'"),
    ],
)
def test_what_is_unsupported_is_named(call, message):
    with pytest.raises(DeviceError, match=message):
        call()


@pytest.mark.parametrize(
    ("names", "kind"),
    [
        ("cpu", "cpu"),
        ("onednn MKLDNN", "cpu"),
        ("cuda GPU", "cuda"),
        ("cudnn GPUDNN", "cuda"),
        ("rocm", "rocm"),
        ("xpu", "xpu"),
        ("npu", "npu"),
        ("custom", "custom"),
    ],
)
def test_each_backend_knows_its_device(names, kind):
    for name in names.split():
        assert backend(name).name == names.split()[0]
        assert backend(name).device(1) == device(f"{kind}:1")
        assert backend(name).device() == device(f"{kind}:0")


def test_no_index_means_the_frameworks_current_device(monkeypatch):
    torch, paddle = need("torch"), need("paddle")
    monkeypatch.setattr(
        torch, "cuda", SimpleNamespace(is_initialized=lambda: True, current_device=lambda: 2)
    )

    assert (
        backend("cudnn").device()
        == device("cuda")
        == device(torch.device("cuda"))
        == device("cuda:2")
    )

    monkeypatch.setattr(paddle.device, "get_device", lambda: "gpu:3")
    assert backend("gpu").device(system="paddle") == device("cuda:3")
    with pytest.raises(DeviceError, match="2 in torch and 3 in paddle"):
        backend("gpu").device()
