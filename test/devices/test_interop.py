"""Warp and JAX follow a rank's CUDA card. Stand-ins note what they are told."""

import sys
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pytest

from torchrl_ext.devices import interop
from torchrl_ext.devices.cuda import Cuda


@pytest.fixture
def current(monkeypatch):
    """What is current for each library at present."""
    state = {"torch": 0, "stream": "default", "warp": "cuda:0"}

    def scope(name, convert=lambda value: value):
        @contextmanager
        def enter(value):
            before, state[name] = state.get(name), convert(value)
            yield SimpleNamespace(graph=dict(state))
            state[name] = before

        return enter

    cuda = SimpleNamespace(
        device=scope("torch"),
        stream=scope("stream"),
        Stream=lambda device: f"side of {device}",
        synchronize=nullcontext,
    )
    warp = SimpleNamespace(
        ScopedDevice=scope("warp"),
        ScopedStream=scope("warp stream"),
        ScopedCapture=lambda device: scope("capture")(device),
        stream_from_torch=lambda device: (str(device), state["stream"]),
    )
    cards = [SimpleNamespace(local_hardware_id=index) for index in range(2)]
    jax = SimpleNamespace(
        config=SimpleNamespace(update=state.__setitem__),
        local_devices=lambda backend: cards,
        default_device=scope("jax", lambda card: card.local_hardware_id),
    )
    monkeypatch.setattr(Cuda, "_module", classmethod(lambda cls: cuda))
    monkeypatch.setattr(interop, "_jax_devices", {})
    monkeypatch.setitem(sys.modules, "warp", warp)
    monkeypatch.setitem(sys.modules, "jax", jax)
    return state


def test_activating_a_card_takes_both_along(current):
    interop.jax_device(Cuda(1))
    with Cuda(1).activate():
        assert (current["torch"], current["warp"], current["jax"]) == (1, "cuda:1", 1)
    assert (current["torch"], current["warp"], current["jax"]) == (0, "cuda:0", None)


def test_warp_captures_on_the_card_and_on_a_stream_that_torch_shares(current):
    during = interop.warp_capture(Cuda(1), lambda: None)
    assert during["capture"] == during["warp"] == "cuda:1"
    assert during["warp stream"] == ("cuda:1", "side of cuda:1")


def test_jax_sees_one_card_and_takes_memory_as_needed(current, monkeypatch):
    monkeypatch.setattr(interop.os, "environ", {})
    interop.confine_jax(Cuda(1))
    assert current["jax_cuda_visible_devices"] == "1"
    assert interop.os.environ == {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    with pytest.raises(ValueError, match="JAX cannot use cuda:2"):
        interop.jax_device(Cuda(2))
