"""The algorithms, by the value of `algo.name`."""

from __future__ import annotations

from typing import Any

from torchrl_ext.algorithms.base import AlgorithmBase
from torchrl_ext.algorithms.cloning import Cloning
from torchrl_ext.algorithms.custom import Algorithm
from torchrl_ext.algorithms.off_policy.crossq import CrossQ
from torchrl_ext.algorithms.off_policy.dqn import DQN
from torchrl_ext.algorithms.off_policy.sac import SAC
from torchrl_ext.algorithms.off_policy.td3 import TD3
from torchrl_ext.algorithms.ppo.algorithm import PPO
from torchrl_ext.algorithms.ppo.distillation import Distillation

ALGORITHMS: dict[str, type[AlgorithmBase]] = {
    "ppo": PPO,
    "sac": SAC,
    "crossq": CrossQ,
    "td3": TD3,
    "dqn": DQN,
    "distill": Distillation,
    "bc": Cloning,
}


def algorithm_class(algo: Any) -> type[AlgorithmBase]:
    """For one of the user's, their base class: their code is imported only by `for_run`."""
    return ALGORITHMS.get(algo.name, Algorithm)
