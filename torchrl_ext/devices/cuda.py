"""NVIDIA cards, and AMD cards under ROCm."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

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

    def _capture_into(self, graph: Any, work: Callable[[], None]) -> None:
        pool = torch.cuda.graph_pool_handle()
        graph.capture_begin(pool, **THIS_THREAD_ONLY)
        try:
            work()
        finally:
            try:
                graph.capture_end()
            except RuntimeError:
                self._release_refused(pool)
                raise

    def _release_refused(self, pool: Any) -> None:
        """Free the memory of a capture that the driver has refused, where torch does not.

        Before 2.14 it keeps the pool for good. 2.11 even takes the capture to go on, and so never
        again gives any memory back to the driver.
        """
        if torch.__version__ < "2.14":
            with suppress(RuntimeError):  # A newer torch has done it.
                torch._C._cuda_endAllocateToPool(self.torch.index, pool)
            torch._C._cuda_releasePool(self.torch.index, pool)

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
