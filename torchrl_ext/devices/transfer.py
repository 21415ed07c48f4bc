"""Moves several tensors between the host and a device as one copy."""

from __future__ import annotations

import torch
from torch import Tensor

from torchrl_ext.devices.base import Device

ALIGNMENT = 16


class Transfer:
    """Copies each source to its target, whenever it is called. All go the same way.

    The tensors are packed into a pinned buffer that is reused. The host waits only on an event
    of the device's current stream: for a download to arrive, or before it refills the buffer.
    Packing and unpacking take one launch each, if all tensors are dense and of one dtype.
    """

    def __init__(self, device: Device, targets: list[Tensor], sources: list[Tensor]) -> None:
        self._targets, self._sources = targets, sources
        self._uploads = sources[0].is_cpu
        self._pinned = device.can_pin
        self._event = device.event()
        remote = targets if self._uploads else sources  # Any conversion happens on the host.
        starts, size = [], 0
        for tensor in remote:
            starts.append(size)
            size += -(-tensor.nbytes // ALIGNMENT) * ALIGNMENT
        with device.activate():
            self._host = torch.empty(size, dtype=torch.uint8, pin_memory=self._pinned, device="cpu")
        self._remote = torch.empty(size, dtype=torch.uint8, device=device.torch)
        self._host_parts, self._remote_parts = (
            [
                packed[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
                for start, tensor in zip(starts, remote, strict=True)
            ]
            for packed in (self._host, self._remote)
        )

    def __call__(self) -> None:
        if self._uploads:
            self._upload()
        else:
            self._download()

    def _upload(self) -> None:
        if self._pinned and not self._event.query():
            self._event.synchronize()
        torch._foreach_copy_(self._host_parts, self._sources)
        self._remote.copy_(self._host, non_blocking=self._pinned)
        if self._pinned:
            self._event.record()
        torch._foreach_copy_(self._targets, self._remote_parts)

    def _download(self) -> None:
        torch._foreach_copy_(self._remote_parts, self._sources)
        self._host.copy_(self._remote, non_blocking=self._pinned)
        if self._pinned:
            self._event.record()
            self._event.synchronize()
        torch._foreach_copy_(self._targets, self._host_parts)
