"""Ascend cards. torch loads torch_npu by itself, and `torch.npu` exists only after that."""

from __future__ import annotations

from torchrl_ext.devices.card import Card


class Npu(Card):
    kind = "npu"
    collective_backend = "hccl"
    supports_float64 = False
    visibility_variable = "ASCEND_RT_VISIBLE_DEVICES"

    @classmethod
    def _why_absent(cls) -> str:
        if cls._module() is None:
            return "torch_npu is not loaded; install Ascend's CANN toolkit, then the npu extra."
        return f"Check the driver (npu-smi info) and {cls.visibility_variable}."
