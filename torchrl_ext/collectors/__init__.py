"""A drop-in for TorchRL's `Collector`."""

from torchrl_ext.collectors.collector import SyncDataCollector

__all__ = ["SyncDataCollector"]
