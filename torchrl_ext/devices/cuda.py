"""NVIDIA cards, and AMD cards under ROCm."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from torchrl_ext.devices import interop
from torchrl_ext.devices.accelerator import THIS_THREAD_ONLY, Accelerator


class Cuda(Accelerator):
    kind = "cuda"
    collective_backend = "nccl"
    collective_advice = (
        "Try NCCL_P2P_DISABLE=1, then also NCCL_SHM_DISABLE=1, then also NCCL_IB_DISABLE=1 "
        "NCCL_ALGO=Ring. "
        "Across nodes, name the interface in NCCL_SOCKET_IFNAME. NCCL_DEBUG=INFO shows more."
    )
    visibility_variable = "CUDA_VISIBLE_DEVICES"
    graph_class = "CUDAGraph"
    capture_options = THIS_THREAD_ONLY
    runs_warp_and_jax = True

    @contextmanager
    def activate(self) -> Iterator[None]:
        with super().activate(), interop.follow(self):
            yield

    @classmethod
    def why_absent(cls) -> str:
        if not torch.backends.cuda.is_built():
            return f"torch {torch.__version__} was built without CUDA; install a CUDA build."
        return f"Check the driver (nvidia-smi) and {cls.visibility_variable}."

    def supports_bfloat16(self) -> bool:
        with self.activate():
            return self._module().is_bf16_supported(including_emulation=False)

    def identity(self) -> str:
        # Under cgroups each rank's only card has index 0, so indices cannot tell cards apart.
        return str(self._module().get_device_properties(self.torch.index).uuid)

    @classmethod
    def tf32_enabled(cls) -> bool:
        return torch.backends.cuda.matmul.fp32_precision == "tf32"

    @contextmanager
    def _tf32(self) -> Iterator[None]:
        # The old switch also sets the new one. If only the new one is set, reading the old raises.
        matmul = torch.backends.cuda.matmul
        before, matmul.allow_tf32 = matmul.fp32_precision, True
        try:
            yield
        finally:
            matmul.allow_tf32 = False
            matmul.fp32_precision = before

    def collective_remedy(self, neighbours: list[str]) -> dict[str, str]:
        visible = {type(self)(index).identity(): index for index in range(self.device_count())}
        own = self.identity()
        linked = (
            self._module().can_device_access_peer(self.torch.index, visible[peer])
            if peer in visible
            else _driver_reports_link(own, peer)
            for peer in neighbours
            if peer != own
        )
        # NCCL then goes through shared memory, which is still far quicker than its sockets.
        return {} if all(linked) else {"NCCL_P2P_DISABLE": "1"}


def _driver_reports_link(own: str, peer: str) -> bool:
    """Whether a card that this process is not shown, as under Ray, has peer-to-peer access.

    NVML sees every card of the machine. Where it cannot tell, NCCL is left to decide.
    """
    try:
        import pynvml
    except ImportError:
        return True
    try:
        pynvml.nvmlInit()
        try:
            cards = [pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}") for uuid in (own, peer)]
            status = pynvml.nvmlDeviceGetP2PStatus(*cards, pynvml.NVML_P2P_CAPS_INDEX_WRITE)
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError:
        return True
    return status in (pynvml.NVML_P2P_STATUS_OK, pynvml.NVML_P2P_STATUS_UNKNOWN)
