"""A fused drop-in collector for TorchRL, and training from a laptop to many ranks."""

from typing import TYPE_CHECKING

from torchrl_ext.lazy import exports

if TYPE_CHECKING:
    from torchrl_ext.cluster import train, tune
    from torchrl_ext.collectors import SyncDataCollector
    from torchrl_ext.devices import Device, resolve_device
    from torchrl_ext.envs import make_env, wrap_env

__all__ = ["Device", "SyncDataCollector", "make_env", "resolve_device", "train", "tune", "wrap_env"]

__getattr__ = exports(
    __name__,
    {
        "Device": "devices",
        "SyncDataCollector": "collectors",
        "make_env": "envs",
        "resolve_device": "devices",
        "train": "cluster",
        "tune": "cluster",
        "wrap_env": "envs",
    },
)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
