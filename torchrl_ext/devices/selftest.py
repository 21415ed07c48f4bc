"""Short checks that a device does what this package relies on. Each raises if it does not."""

from __future__ import annotations

import torch
from torch import Tensor

from torchrl_ext.devices import traps
from torchrl_ext.devices.base import Device
from torchrl_ext.devices.capture import Captured, Effects
from torchrl_ext.devices.cpu import CPU
from torchrl_ext.devices.resolve import BACKENDS
from torchrl_ext.devices.transfer import Transfer


def unusable_accelerators() -> dict[str, str]:
    """For each kind that this machine shows signs of and torch cannot use, what to tell of it."""
    return {
        kind: f"{sign}, but torch can use no {kind} device. {BACKENDS[kind].why_absent()}"
        for kind, sign in traps.signs_of_accelerators().items()
        if not BACKENDS[kind].device_count()
    }


def expect(actual: Tensor, expected: Tensor, what: str, tolerance: float = 1e-4) -> None:
    if not torch.allclose(actual.cpu().double(), expected.double(), tolerance, tolerance):
        raise RuntimeError(f"{what} differs from the CPU's")


def check_streams(device: Device) -> None:
    values, ready, done = torch.ones(1000, device=device.torch), device.event(), device.event()
    ready.record()
    with device.stream():
        ready.wait()
        values.mul_(3)
        done.record()
    done.wait()
    expect(values + 1, torch.full((1000,), 4.0), "the result of work on another stream")


def check_transfers(device: Device) -> None:
    if device == CPU:
        return
    sent = [
        torch.zeros(100, 3),
        torch.zeros(7, dtype=torch.int64),
        torch.zeros(5, dtype=torch.bool),
    ]
    there = [torch.empty_like(tensor, device=device.torch) for tensor in sent]
    back = [torch.empty_like(tensor) for tensor in sent]
    upload, download = Transfer(device, there, sent), Transfer(device, back, there)
    for value in range(4):
        for tensor in sent:
            tensor.fill_(value % 2 if tensor.dtype is torch.bool else value)
        upload()
    download()
    for actual, expected in zip(back, sent, strict=True):
        expect(actual, expected, "what came back from the device")


def check_capture(device: Device) -> None:
    state, noise = torch.ones(8, 8, device=device.torch), torch.zeros(8, device=device.torch)
    failures: list[str] = []

    def work() -> None:
        state.copy_((state @ state * 0.1).tanh())
        noise.normal_()

    results = [("a product", state), ("normal_", noise)]
    effects = Effects([state, noise], results, [device.default_generator()])
    step, expected = Captured(device, work, effects, failures.append), torch.ones(8, 8)
    draws = set()
    for _ in range(4):
        step()
        expected = (expected @ expected * 0.1).tanh()
        expect(state, expected, "the result of a replay", 1e-3)
        draws.add(float(noise[0]))
    if failures or len(draws) < 4:
        raise RuntimeError(failures[0] if failures else "replays repeat their random numbers")
