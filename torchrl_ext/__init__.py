"""A fused drop-in collector for TorchRL, and training from a laptop to many ranks."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torchrl_ext.collectors import SyncDataCollector
    from torchrl_ext.devices import Device, resolve_device
    from torchrl_ext.envs import make_env
    from torchrl_ext.training import train

__all__ = ["Device", "SyncDataCollector", "make_env", "resolve_device", "train"]

# Names load on first use, so that the command line answers without importing torch.
_HOMES = {
    "Device": "devices",
    "SyncDataCollector": "collectors",
    "make_env": "envs",
    "resolve_device": "devices",
    "train": "training",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
