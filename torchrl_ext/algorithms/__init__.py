"""The algorithms, and what the training loop asks of one."""

from __future__ import annotations

from typing import Any, Protocol

from tensordict import TensorDictBase
from torch import nn

from torchrl_ext.algorithms.custom import Hosted
from torchrl_ext.algorithms.off_policy.dqn import DQN
from torchrl_ext.algorithms.off_policy.replay import Replay
from torchrl_ext.algorithms.off_policy.sac import SAC
from torchrl_ext.algorithms.off_policy.td3 import TD3
from torchrl_ext.algorithms.ppo.algorithm import PPO
from torchrl_ext.algorithms.ppo.distillation import Distillation
from torchrl_ext.fusion import Plan
from torchrl_ext.modules.agent import Agent


class Trainable(Protocol):
    """Built as `cls(env, config, model, ranks, total_updates=, fuse=, autocast=)`."""

    agent: Agent
    policy: nn.Module  # For the collector.
    replay: Replay | None  # The frames that this rank keeps to learn from again.

    @property
    def plan(self) -> Plan:
        """How its update runs."""

    @staticmethod
    def make_agent(env: Any, config: Any, model: Any) -> Agent:
        """An untrained agent, into which a checkpoint's "agent" fits."""

    def update(self, batch: TensorDictBase, progress: float) -> dict[str, Any]:
        """Learn from a batch. Returns metrics that are the same on every rank, or None."""

    def state_dict(self) -> dict[str, Any]:
        """What all ranks hold alike."""

    def load_state_dict(self, state: dict[str, Any]) -> None: ...

    def rank_state(self) -> dict[str, Any]:
        """The tensors that belong to this rank's envs. Loading writes into them."""

    def load_weights(self, state: dict[str, Any]) -> None:
        """To start a new run: take what another run's `state_dict` has learnt beside its agent."""

    def count_weights(self) -> int: ...


# The class for each value of `algo.name`.
ALGORITHMS: dict[str, Any] = {
    "ppo": PPO,
    "sac": SAC,
    "td3": TD3,
    "dqn": DQN,
    "distill": Distillation,
}


def algorithm_class(name: str) -> Any:
    return ALGORITHMS.get(name, Hosted)
