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
        "Try NCCL_P2P_DISABLE=1 NCCL_SHM_DISABLE=1, then also NCCL_IB_DISABLE=1 NCCL_ALGO=Ring. "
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

    def collective_remedy(self, neighbours: list[str]) -> dict[str, str]:
        peers = (
            index
            for index in range(self.device_count())
            if index != self.torch.index and type(self)(index).identity() in neighbours
        )
        linked = all(self._module().can_device_access_peer(self.torch.index, i) for i in peers)
        return {} if linked else {"NCCL_P2P_DISABLE": "1", "NCCL_SHM_DISABLE": "1"}
