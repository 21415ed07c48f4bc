"""Small copies between the host and a device, for which the host does not wait."""

from __future__ import annotations

import torch
from torch import Tensor

from torchrl_ext.devices import Device


def upload_(target: Tensor, values: Tensor, device: Device) -> None:
    """Queue a copy of the host's values. They are converted on the host, as float64 has to be."""
    if device.can_pin:
        target.copy_(_pinned_like(target, device).copy_(values), non_blocking=True)
    else:
        target.copy_(values.to(target.dtype))


class Download:
    """A copy to the host that begins now. It costs no wait if the host has since read a value."""

    def __init__(self, source: Tensor, device: Device) -> None:
        self._arrived = device.event() if device.can_pin and not source.is_cpu else None
        self._values = source
        if self._arrived is not None:
            self._values = _pinned_like(source, device).copy_(source, non_blocking=True)
            self._arrived.record()

    def result(self) -> Tensor:
        if self._arrived is not None and not self._arrived.query():
            self._arrived.synchronize()
        return self._values.cpu()


def _pinned_like(tensor: Tensor, device: Device) -> Tensor:
    """torch keeps pinned blocks, and gives one out again only once its copy has finished."""
    with device.activate():
        return torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True, device="cpu")
