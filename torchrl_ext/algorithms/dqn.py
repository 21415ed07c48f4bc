"""Double deep Q-learning (van Hasselt et al., 2016)."""

from __future__ import annotations

from typing import Any, ClassVar

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.envs import EnvBase
from torchrl.modules import QValueActor
from torchrl.objectives import DQNLoss

from torchrl_ext.algorithms.off_policy import OffPolicy
from torchrl_ext.config.model import ModelConfig
from torchrl_ext.config.off_policy import DQNConfig
from torchrl_ext.errors import UsageError
from torchrl_ext.modules.agent import Agent
from torchrl_ext.modules.heads import GreedyHead, action_spec, choices


class DQN(OffPolicy):
    """The agent's actor is the Q-network."""

    metrics = ("value_loss",)
    parts: ClassVar = {"all": ("value_network_params",)}

    @staticmethod
    def make_agent(env: EnvBase, config: DQNConfig, model: ModelConfig) -> Agent:
        if len(counts := choices(spec := action_spec(env))) != 1:
            raise UsageError(
                f"dqn needs one discrete action, and this env's is {type(spec).__name__} of shape "
                f"{list(spec.shape[1:])}. Use ppo{'' if counts else ', sac or td3'}."
            )
        return Agent(env, model, GreedyHead(spec, counts))

    def make_loss(self, model: ModelConfig) -> Any:
        values = self.keyed(self.agent.actor, ["action_value"])
        return DQNLoss(
            QValueActor(values, in_keys=values.in_keys, action_space="categorical"),
            loss_function="smooth_l1" if self.config.value_loss == "huber" else "l2",
            double_dqn=True,
            action_space="categorical",
        )

    def epsilon(self, frames: int) -> float:
        return 1 - (1 - self.config.epsilon_end) * min(1, frames / self.config.epsilon_frames)

    def update(self, batch: TensorDictBase, progress: float) -> dict[str, Any]:
        return {**super().update(batch, progress), "epsilon": float(self.policy.epsilon)}

    def learn(self) -> Tensor:
        with torch.enable_grad():
            loss = self.loss(self.draw())["loss"]
            metrics = self.descend("all", loss, [loss])
        due = self.optimizers["all"].steps % self.config.target_every == 0
        self.move_targets(self.config.tau * due)
        return metrics
