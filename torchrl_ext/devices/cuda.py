"""NVIDIA cards, and AMD cards under ROCm."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from torchrl_ext.devices import guests
from torchrl_ext.devices.card import THIS_THREAD_ONLY, Card


class Cuda(Card):
    kind = "cuda"
    collective_backend = "nccl"
    collective_advice = (
        "Try NCCL_P2P_DISABLE=1 NCCL_SHM_DISABLE=1, then also NCCL_IB_DISABLE=1 NCCL_ALGO=Ring. "
        "Across nodes, name the interface in NCCL_SOCKET_IFNAME. NCCL_DEBUG=INFO shows more."
    )
    visibility_variable = "CUDA_VISIBLE_DEVICES"
    graph_class = "CUDAGraph"
    capture_options = THIS_THREAD_ONLY
    hosts_guests = True

    @contextmanager
    def activate(self) -> Iterator[None]:
        with super().activate(), guests.follow(self):
            yield

    @classmethod
    def _why_absent(cls) -> str:
        if not torch.backends.cuda.is_built():
            return f"torch {torch.__version__} was built without CUDA; install a CUDA build."
        return f"Check the driver (nvidia-smi) and {cls.visibility_variable}."

    def _supports_bfloat16(self) -> bool:
        with self.activate():
            return self._module().is_bf16_supported(including_emulation=False)

    def _identity(self) -> str:
        # Under cgroups each rank's only card has index 0, so indices cannot tell cards apart.
        return str(self._module().get_device_properties(self.torch.index).uuid)

    def _collective_remedy(self, neighbours: list[str]) -> dict[str, str]:
        peers = (
            index
            for index in range(self._count())
            if index != self.torch.index and type(self)(index)._identity() in neighbours
        )
        linked = all(self._module().can_device_access_peer(self.torch.index, i) for i in peers)
        return {} if linked else {"NCCL_P2P_DISABLE": "1", "NCCL_SHM_DISABLE": "1"}
