"""The host."""

from __future__ import annotations

import warnings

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

    def supports_bfloat16(self) -> bool:
        # A build without oneDNN has neither the op nor the fast kernels.
        if not getattr(ops.mkldnn, "_is_mkldnn_bf16_supported", bool)():
            warnings.warn(
                "torchrl_ext: this CPU emulates bfloat16, which can be ten times slower. "
                "Use precision=float32.",
                stacklevel=2,
            )
        return True


CPU = Cpu()
