"""Double deep Q-learning (van Hasselt et al., 2016)."""

from __future__ import annotations

import math
from typing import Any, ClassVar

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule
from torch import Tensor
from torchrl.envs import EnvBase
from torchrl.modules import QValueActor
from torchrl.objectives import DQNLoss

from torchrl_ext.algorithms.off_policy.algorithm import OffPolicy
from torchrl_ext.config.model import ModelConfig
from torchrl_ext.config.off_policy import DQNConfig
from torchrl_ext.errors import UsageError
from torchrl_ext.modules.actions import action_specs, choices
from torchrl_ext.modules.heads import Head
from torchrl_ext.modules.heads.discrete import GreedyHead

MOST_COMBINATIONS = 4096


class DQN(OffPolicy):
    """The agent's actor is the Q-network."""

    metrics = ("value_loss",)
    critics = 0
    parts: ClassVar = {"all": ("value_network_params",)}

    @classmethod
    def make_head(cls, env: EnvBase, config: DQNConfig, model: ModelConfig) -> Head:
        specs = action_specs(env)
        each = [choices(spec, MOST_COMBINATIONS) for spec in specs.values()]
        counts = [count for part in each for count in part]
        if not all(each) or (counts[1:] and math.prod(counts) > MOST_COMBINATIONS):
            kinds = ", ".join(
                f"{type(s).__name__} of shape {list(s.shape[1:])}" for s in specs.values()
            )
            raise UsageError(
                f"dqn needs one discrete action, or several with at most {MOST_COMBINATIONS:,} "
                f"combinations, and this env's is {kinds}. "
                f"Use ppo{'' if counts else ', sac or td3'}."
            )
        return GreedyHead(specs)

    def make_loss(self, critics: list[TensorDictModule]) -> Any:
        agent = self.agent
        mask = (agent.head.masked, ["allowed"]) if agent.observations.inputs.mask else ()
        values = self.keyed(agent.actor, ["action_value"], *mask)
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

    def learn_from(self, batch: TensorDictBase, progress: float) -> dict[str, Any]:
        return {**super().learn_from(batch, progress), "epsilon": float(self.policy.epsilon)}

    def learn(self) -> Tensor:
        with torch.enable_grad():
            data = self.draw()
            loss = self.loss(data)["loss"]
            metrics = self.descend("all", loss, [loss], data)
        due = self.optimizers["all"].steps % self.config.target_every == 0
        self.move_targets(self.config.tau * due)
        return metrics
