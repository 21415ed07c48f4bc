"""Double deep Q-learning (van Hasselt et al., 2016)."""

from __future__ import annotations

from typing import Any, ClassVar

import torch
from tensordict.nn import TensorDictModule
from torch import Tensor
from torchrl.envs import EnvBase
from torchrl.modules import QValueActor
from torchrl.objectives import DQNLoss

from torchrl_ext.algorithms.off_policy.algorithm import OffPolicy
from torchrl_ext.config.model import ModelConfig
from torchrl_ext.config.off_policy import DQNConfig
from torchrl_ext.modules.actions import joint_specs
from torchrl_ext.modules.heads import Head
from torchrl_ext.modules.heads.discrete import GreedyHead


class DQN(OffPolicy):
    """The agent's actor is the Q-network."""

    metrics = ("value_loss",)
    critics = 0
    parts: ClassVar = {"all": ("value_network_params",)}

    @classmethod
    def make_head(cls, env: EnvBase, config: DQNConfig, model: ModelConfig) -> Head:
        return GreedyHead(joint_specs(env, "dqn"))

    def make_loss(self, critics: list[TensorDictModule]) -> Any:
        values = self.keyed_options("action_value")
        return DQNLoss(
            QValueActor(values, in_keys=values.in_keys, action_space="categorical"),
            loss_function="smooth_l1" if self.config.value_loss == "huber" else "l2",
            double_dqn=True,
            action_space="categorical",
        )

    @classmethod
    def epsilon(cls, config: DQNConfig, frames: int, head_start: int | None) -> float:
        if super().epsilon(config, frames, head_start):
            return 1.0
        progress = (frames + (head_start or 0)) / config.epsilon_frames
        return 1 - (1 - config.epsilon_end) * min(1, progress)

    @classmethod
    def saved_epsilon(cls, config: DQNConfig, state: dict[str, Any]) -> float:
        return cls.epsilon(config, state["frames"], state.get("head_start"))

    def head_start(self, state: dict[str, Any], given: frozenset[str]) -> int:
        """The whole schedule, unless one is given.

        The source's own goes on where it was, as it comes with a config file that serves both runs.
        """
        length = self.config.epsilon_frames
        if "algo.epsilon_frames" not in given:
            return length
        if state.get("epsilon_frames") == length:
            return state["frames"] + (state["head_start"] or 0)
        return 0

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"epsilon_frames": self.config.epsilon_frames}

    def learn_for(self, frames: int, progress: float, has_frames: bool) -> dict[str, Any]:
        metrics = super().learn_for(frames, progress, has_frames)
        return {**metrics, "epsilon": float(self.policy.epsilon)}

    def learn(self) -> Tensor:
        with torch.enable_grad():
            data = self.draw()
            loss = self.loss(data)["loss"]
            self.report_errors(data, squared=True)
            metrics = self.descend("all", loss, [loss], data)
        due = self.optimizers["all"].steps % self.config.target_every == 0
        self.move_targets(self.config.tau * due)
        return metrics
