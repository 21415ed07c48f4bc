"""Streams, transfers and capture."""

import pytest
import torch
from support import npu

from torchrl_ext import resolve_device
from torchrl_ext.cli import main
from torchrl_ext.devices import accelerator
from torchrl_ext.devices.selftest import check_capture, check_streams, check_transfers
from torchrl_ext.training.preflight.selftest import BRIEF_CASES, check_update

pytestmark = pytest.mark.accelerator


@pytest.mark.also_simulated
@pytest.mark.parametrize("check", [check_streams, check_transfers, check_capture])
def test_self_test_passes(card, check):
    assert check(card) is None


@pytest.mark.simulated
@pytest.mark.parametrize(
    ("wait", "check"),
    [
        ("synchronize", check_transfers),
        ("query", check_transfers),
        ("wait", check_streams),
        ("wait", check_capture),
    ],
)
def test_self_test_fails_when_a_wait_is_taken_out(card, monkeypatch, wait, check):
    monkeypatch.setattr(accelerator.AcceleratorEvent, wait, lambda self: True)
    try:
        with pytest.raises(RuntimeError, match="differs|refilled"):
            check(card)
            card.synchronize()
    finally:
        for stream in npu._streams:
            stream.late.clear()


@pytest.mark.simulated
def test_a_card_without_an_index(card, monkeypatch):
    assert str(resolve_device("auto")) == "npu:0"
    with card.activate():
        assert resolve_device(" NPU ") == card
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert resolve_device("npu") == resolve_device(torch.device("npu")) == card
    assert card.collective_backend == "hccl"
    monkeypatch.setenv("LOCAL_RANK", "2")
    with pytest.raises(ValueError, match="Local rank 2 has no card"):
        resolve_device("npu")
    with pytest.raises(ValueError, match="out of range. Available: npu:0, npu:1, cpu"):
        resolve_device("npu:2")
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", "5")
    monkeypatch.setattr(npu, "device_count", lambda: 1)
    assert str(resolve_device("npu")) == "npu:0"


def test_doctor_passes_the_card(card, capsys, monkeypatch):
    monkeypatch.setenv("CUDA_STAND_IN_VALUES", "torch")
    assert main(["doctor", "--device", str(card)]) == 0
    assert f"{card}: PPO update against the CPU: ok" in capsys.readouterr().out


@pytest.mark.simulated
def test_doctor_fails_a_card_on_which_an_lstm_gets_no_gradient(card, monkeypatch, hidden_gradient):
    monkeypatch.setattr("torchrl_ext.jit.picture.Picture.difference", lambda *_: None)
    (case,) = (case for case in BRIEF_CASES if case.network == "lstm")
    with pytest.raises(RuntimeError, match=r"gradient of parameter 0 \[32, 3\].* differs"):
        check_update(card, case)
