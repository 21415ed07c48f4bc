"""The host."""

from __future__ import annotations

from torch import Generator, default_generator

from torchrl_ext.devices.base import Device


class Cpu(Device):
    kind = "cpu"
    hosts_guests = True

    def __init__(self, index: int | None = None) -> None:
        super().__init__(None)  # Tensors on the host never carry an index.

    @classmethod
    def _count(cls) -> int:
        return 1

    def _generator(self) -> Generator:
        return default_generator


HOST = Cpu()
