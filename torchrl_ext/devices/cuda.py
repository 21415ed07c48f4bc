"""NVIDIA cards, and AMD cards under ROCm."""

from __future__ import annotations

import torch

from torchrl_ext.devices.card import Card


class Cuda(Card):
    kind = "cuda"
    collective_backend = "nccl"
    visibility_variable = "CUDA_VISIBLE_DEVICES"

    @classmethod
    def _why_absent(cls) -> str:
        if not torch.backends.cuda.is_built():
            return f"torch {torch.__version__} was built without CUDA; install a CUDA build."
        return f"Check the driver (nvidia-smi) and {cls.visibility_variable}."
