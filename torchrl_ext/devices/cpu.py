"""The host."""

from __future__ import annotations

import platform
import warnings
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Generator, ops

from torchrl_ext.devices.base import Device


class Cpu(Device):
    kind = "cpu"
    runs_warp_and_jax = True

    def __init__(self, index: int | None = None) -> None:
        super().__init__(None)  # Tensors on the host never carry an index.

    @classmethod
    def device_count(cls) -> int:
        return 1

    def default_generator(self) -> Generator:
        return torch.default_generator

    def emulates_bfloat16(self) -> bool:
        # oneDNN says that it supports bfloat16 on any CPU with AVX-512, where it emulates it too.
        if platform.machine() == "x86_64" and not torch.cpu._is_avx512_bf16_supported():
            return True
        # A build without oneDNN has neither the op nor the fast kernels.
        return not getattr(ops.mkldnn, "_is_mkldnn_bf16_supported", bool)()

    def supports_bfloat16(self) -> bool:
        if self.emulates_bfloat16():
            warnings.warn(
                "torchrl_ext: this CPU emulates bfloat16, which can be ten times slower. "
                "Use precision=float32.",
                stacklevel=2,
            )
        return True


CPU = Cpu()


def cpu_by_default() -> AbstractContextManager[object]:
    """Inside, `torch.set_default_device` has no effect. Runs are built on the CPU, then moved."""
    return nullcontext() if torch.get_default_device() == CPU.torch else CPU.torch
