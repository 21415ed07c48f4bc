"""A fused drop-in collector for TorchRL, and training from a laptop to many ranks."""

from typing import TYPE_CHECKING

from torchrl_ext.lazy import exports

if TYPE_CHECKING:
    from torchrl_ext.collectors import SyncDataCollector
    from torchrl_ext.devices import Device, resolve_device
    from torchrl_ext.envs import make_env
    from torchrl_ext.training import train

__all__ = ["Device", "SyncDataCollector", "make_env", "resolve_device", "train"]

__getattr__ = exports(
    __name__,
    {
        "Device": "devices",
        "SyncDataCollector": "collectors",
        "make_env": "envs",
        "resolve_device": "devices",
        "train": "training",
    },
)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
