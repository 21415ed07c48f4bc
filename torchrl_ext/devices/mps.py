"""Apple's GPU. It has one queue, and all ranks of a machine share it."""

from __future__ import annotations

import torch
from torch import Generator

from torchrl_ext.devices.base import Device, Event, Stream

KERNEL_BUFFERS = 31  # The most that a Metal kernel takes. Inductor may use one to report errors.
INDUCTOR_OPTIONS = {"max_fusion_unique_io_buffers": KERNEL_BUFFERS - 1}


class Mps(Device):
    kind = "mps"
    supports_float64 = False
    # An estimate, not a measurement. MPS launches each of an update's 160 or so ops on its own, at
    # tens of microseconds each. In that time one core finishes an update of this size.
    min_useful_flops = 5e7
    inductor_options = INDUCTOR_OPTIONS

    @classmethod
    def device_count(cls) -> int:
        return int(torch.backends.mps.is_available())

    @classmethod
    def why_absent(cls) -> str:
        return "It needs macOS on Apple silicon and a native arm64 Python."

    def stream(self) -> Stream:
        return MpsStream()

    def event(self) -> Event:
        return MpsEvent()

    def synchronize(self) -> None:
        torch.mps.synchronize()

    def has_inductor(self) -> bool:
        return True  # It writes Metal, and needs no Triton.

    def total_memory(self) -> int:
        return torch.mps.recommended_max_memory()

    def peak_memory(self) -> int:
        return torch.mps.driver_allocated_memory()  # The allocator keeps what it has once held.

    def supports_bfloat16(self) -> bool:
        return torch.backends.mps.is_macos_or_newer(14, 0)

    def default_generator(self) -> Generator:
        return torch.mps._get_default_mps_generator()


class MpsStream(Stream):
    def synchronize(self) -> None:
        torch.mps.synchronize()


class MpsEvent(Event):
    def __init__(self) -> None:
        self._event = torch.mps.Event()

    def record(self) -> None:
        self._event.record()

    def query(self) -> bool:
        return self._event.query()

    def synchronize(self) -> None:
        self._event.synchronize()
