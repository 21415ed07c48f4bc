"""A fused drop-in collector for TorchRL, and training from a laptop to many ranks."""

from typing import TYPE_CHECKING

from torchrl_ext.errors import RunError, UsageError
from torchrl_ext.lazy import exports

if TYPE_CHECKING:
    from torchrl_ext.algorithms.custom.algorithm import Algorithm
    from torchrl_ext.algorithms.custom.buffer import ReplayBuffer
    from torchrl_ext.api import load_policy, train, tune
    from torchrl_ext.collectors import SyncDataCollector, rollout
    from torchrl_ext.deployment.trained_policy import TrainedPolicy
    from torchrl_ext.deployment.trained_team import TrainedTeam
    from torchrl_ext.devices import Device, resolve_device
    from torchrl_ext.envs import compile_env, make_env, wrap_env
    from torchrl_ext.fusion import Plan
    from torchrl_ext.jit import FusedFunction, fuse
    from torchrl_ext.modules.own_actor import Actor
    from torchrl_ext.training.callbacks import Iteration

__all__ = [
    "Actor",
    "Algorithm",
    "Device",
    "FusedFunction",
    "Iteration",
    "Plan",
    "ReplayBuffer",
    "RunError",
    "SyncDataCollector",
    "TrainedPolicy",
    "TrainedTeam",
    "UsageError",
    "compile_env",
    "fuse",
    "load_policy",
    "make_env",
    "resolve_device",
    "rollout",
    "train",
    "tune",
    "wrap_env",
]

__getattr__ = exports(
    __name__,
    {
        "Actor": "modules.own_actor",
        "Algorithm": "algorithms.custom.algorithm",
        "ReplayBuffer": "algorithms.custom.buffer",
        "Iteration": "training.callbacks",
        "TrainedPolicy": "deployment.trained_policy",
        "TrainedTeam": "deployment.trained_team",
        "load_policy": "api",
        "Device": "devices",
        "FusedFunction": "jit",
        "Plan": "fusion",
        "SyncDataCollector": "collectors",
        "compile_env": "envs",
        "fuse": "jit",
        "make_env": "envs",
        "resolve_device": "devices",
        "rollout": "collectors",
        "train": "api",
        "tune": "api",
        "wrap_env": "envs",
    },
)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
