"""Ascend cards. torch loads torch_npu by itself, and `torch.npu` exists only after that."""

from __future__ import annotations

from torchrl_ext.devices.accelerator import THIS_THREAD_ONLY, Accelerator


class Npu(Accelerator):
    kind = "npu"
    collective_backend = "hccl"
    collective_advice = "Check the cards with npu-smi info, and set HCCL_IF_IP across nodes."
    ray_resource = "NPU"
    supports_float64 = False
    visibility_variable = "ASCEND_RT_VISIBLE_DEVICES"
    graph_class = "NPUGraph"
    capture_options = THIS_THREAD_ONLY

    @classmethod
    def why_absent(cls) -> str:
        if cls._module() is None:
            return "torch_npu is not loaded; install Ascend's CANN toolkit, then the npu extra."
        return f"Check the driver (npu-smi info) and {cls.visibility_variable}."
