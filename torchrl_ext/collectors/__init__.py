"""A drop-in for TorchRL's `Collector`, and one for `env.rollout`."""

from torchrl_ext.collectors.collector import SyncDataCollector
from torchrl_ext.collectors.rollouts.function import rollout

__all__ = ["SyncDataCollector", "rollout"]
