import types

import pytest
import torch

from torchrl_ext import Device, resolve_device
from torchrl_ext.devices.cuda import Cuda
from torchrl_ext.devices.resolve import BACKENDS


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


@pytest.mark.parametrize(("neighbours", "needed"), [(["0", "1"], False), (["0", "1", "2"], True)])
def test_cards_without_peer_access_ask_for_the_remedy(monkeypatch, neighbours, needed):
    stand_in = types.SimpleNamespace(
        is_available=lambda: True,
        device_count=lambda: 3,
        get_device_properties=lambda index: types.SimpleNamespace(uuid=index),
        can_device_access_peer=lambda one, other: other != 2,
    )
    monkeypatch.setattr(Cuda, "_module", classmethod(lambda cls: stand_in))
    assert ("NCCL_P2P_DISABLE" in Cuda(0).collective_remedy(neighbours)) == needed


@pytest.mark.parametrize("native", [False, True])
def test_a_cpu_that_emulates_bfloat16_says_so(monkeypatch, recwarn, native):
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: native, False)
    with resolve_device("cpu").autocast("bfloat16")():
        assert (torch.eye(2) @ torch.eye(2)).dtype is torch.bfloat16
    assert sum("emulates bfloat16" in str(each.message) for each in recwarn) == (not native)
