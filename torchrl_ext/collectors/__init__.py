"""A drop-in for TorchRL's `Collector`."""

from torchrl_ext.collectors.collector import SyncDataCollector
from torchrl_ext.collectors.plan import Plan

__all__ = ["Plan", "SyncDataCollector"]
