"""The algorithms, by the value of `algo.name`."""

from __future__ import annotations

from typing import Any

from torchrl.envs import EnvBase

from torchrl_ext.algorithms.base import AlgorithmBase
from torchrl_ext.algorithms.cloning.algorithm import Cloning
from torchrl_ext.algorithms.custom.extended import extended
from torchrl_ext.algorithms.custom.trainer import Custom, CustomWithActor
from torchrl_ext.algorithms.multi_agent.algorithm import MultiAgent
from torchrl_ext.algorithms.off_policy.crossq import CrossQ
from torchrl_ext.algorithms.off_policy.dqn import DQN
from torchrl_ext.algorithms.off_policy.sac import SAC
from torchrl_ext.algorithms.off_policy.td3 import TD3
from torchrl_ext.algorithms.ppo.algorithm import PPO
from torchrl_ext.algorithms.ppo.distillation import Distillation
from torchrl_ext.envs.multi_agent.roster import roster_of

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
    """For an `algo` section. No code of the user's is imported for this."""
    if algo.name in ALGORITHMS:
        return ALGORITHMS[algo.name]
    if hasattr(algo, "extends"):
        return extended(ALGORITHMS[algo.extends])  # type: ignore[arg-type]
    return CustomWithActor if hasattr(algo, "own_actor") else Custom


def algorithm_for(algo: Any, env: EnvBase) -> type[AlgorithmBase]:
    """The one that builds the agent for this env, and trains it."""
    return algorithm_class(algo) if roster_of(env) is None else MultiAgent
