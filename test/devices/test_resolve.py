import types

import pynvml
import pytest
import torch

from torchrl_ext import Device, resolve_device
from torchrl_ext.devices.cuda import Cuda
from torchrl_ext.devices.resolve import BACKENDS, ray_resource_for_auto


@pytest.mark.parametrize("name", ["cpu", " CPU ", "cpu:0", torch.device("cpu")])
def test_the_cpu_by_any_spelling(name):
    device = resolve_device(name)
    assert isinstance(device, Device) and resolve_device(device) is device
    assert (device.torch, device.collective_backend) == (torch.device("cpu"), "gloo")
    with device.activate(), device.stream():
        (event := device.event()).record()
    assert event.query()


@pytest.mark.parametrize(
    "name", ["gpu", "", "cuda:-1", "cuda:x", "cpu:1", "cuda:99", "npu:99", None, 0]
)
def test_a_wrong_device_says_what_is_available(name):
    with pytest.raises(ValueError, match="Available: .*cpu"):
        resolve_device(name)


@pytest.mark.parametrize("kind", BACKENDS)
def test_an_absent_device_never_becomes_the_cpu(kind, monkeypatch):
    monkeypatch.setattr(BACKENDS[kind], "device_count", lambda: 0)
    with pytest.raises(ValueError, match="is not available"):
        resolve_device(kind)


def show_cards(monkeypatch, count):
    """Of three cards, the last has no link to the others."""
    cuda = types.SimpleNamespace(
        is_available=lambda: True,
        device_count=lambda: count,
        get_device_properties=lambda index: types.SimpleNamespace(uuid=index),
        can_device_access_peer=lambda one, other: other != 2,
    )
    monkeypatch.setattr(Cuda, "_module", classmethod(lambda cls: cuda))


@pytest.mark.parametrize("visible", [3, 1], ids=["torchrun", "Ray"])
@pytest.mark.parametrize(("neighbours", "remedy"), [("01", {}), ("012", {"NCCL_P2P_DISABLE": "1"})])
def test_cards_without_peer_access_ask_for_the_remedy(monkeypatch, visible, neighbours, remedy):
    show_cards(monkeypatch, visible)
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlShutdown", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", ["GPU-0", "GPU-1", "GPU-2"].index)
    statuses = [pynvml.NVML_P2P_STATUS_OK] * 2 + [pynvml.NVML_P2P_STATUS_CHIPSET_NOT_SUPPORTED]
    monkeypatch.setattr(pynvml, "nvmlDeviceGetP2PStatus", lambda one, other, _: statuses[other])
    assert Cuda(0).collective_remedy(list(neighbours)) == remedy


def test_where_the_driver_cannot_tell_nothing_is_switched_off(monkeypatch):
    show_cards(monkeypatch, 1)
    assert Cuda(0).collective_remedy(["0", "no such card"]) == {}


@pytest.mark.parametrize("callers", [None, "fp32_precision", "allow_tf32"])
def test_tf32_leaves_the_callers_setting_whichever_way_it_was_made(callers):
    matmul = torch.backends.cuda.matmul
    original = matmul.fp32_precision
    try:
        if callers:
            setattr(matmul, callers, "tf32" if callers == "fp32_precision" else True)
        before = matmul.fp32_precision
        with Cuda(0).matmul_precision("tf32"):
            assert matmul.fp32_precision == "tf32" and (callers or matmul.allow_tf32)
        assert matmul.fp32_precision == before
        assert callers or torch.get_float32_matmul_precision() == "highest"
    finally:
        matmul.allow_tf32, matmul.fp32_precision = False, original


@pytest.mark.parametrize(
    ("nodes", "reserved"),
    [
        ([{"CPU": 8, "GPU": 1, "accelerator_type:M3-Pro": 1}], None),
        ([{"GPU": 1, "accelerator_type:M1": 1}, {"GPU": 8, "accelerator_type:H100": 1}], "GPU"),
        ([{"CPU": 1}, {"NPU": 8}], "NPU"),
        ([{"CPU": 1}], None),
    ],
)
def test_auto_reserves_no_apple_gpu_on_ray(nodes, reserved):
    assert ray_resource_for_auto(nodes) == reserved


@pytest.mark.parametrize(
    ("machine", "onednn", "avx512_bf16", "native"),
    [
        ("x86_64", True, True, True),
        ("x86_64", True, False, False),
        ("aarch64", True, False, True),
        ("aarch64", False, False, False),
    ],
)
def test_a_cpu_that_emulates_bfloat16_says_so(
    monkeypatch, recwarn, machine, onednn, avx512_bf16, native
):
    monkeypatch.setattr("platform.machine", lambda: machine)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: avx512_bf16)
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: onednn, False)
    with resolve_device("cpu").autocast("bfloat16")():
        assert (torch.eye(2) @ torch.eye(2)).dtype is torch.bfloat16
    assert sum("emulates bfloat16" in str(each.message) for each in recwarn) == (not native)
