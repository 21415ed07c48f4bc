"""One handle per device. No other package names a backend."""

from torchrl_ext.devices.base import Device
from torchrl_ext.devices.resolve import resolve_device

__all__ = ["Device", "resolve_device"]
