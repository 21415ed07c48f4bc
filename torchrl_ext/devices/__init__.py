"""One handle per device. No other package names a backend."""

from typing import TYPE_CHECKING

from torchrl_ext.lazy import exports

if TYPE_CHECKING:
    from torchrl_ext.devices.base import Device
    from torchrl_ext.devices.cpu import CPU
    from torchrl_ext.devices.resolve import resolve_device

__all__ = ["CPU", "Device", "resolve_device"]

__getattr__ = exports(__name__, {"CPU": "cpu", "Device": "base", "resolve_device": "resolve"})
