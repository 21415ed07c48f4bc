"""From a rollout to PPO's minibatches: scaled rewards, advantages, and an order."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from torchrl_ext.algorithms.base import RunContext
from torchrl_ext.algorithms.minibatches import Data, Minibatches
from torchrl_ext.config.ppo import PPOConfig
from torchrl_ext.distributed.ranks import Ranks
from torchrl_ext.modules.agent import Policy
from torchrl_ext.modules.normalizer import EPSILON, Normalizer
from torchrl_ext.modules.observations import final_or_last


class Preparation(ABC):
    """Prepares each batch. This is what `CpuPreparation` and `AcceleratorPreparation` share.

    Attributes:
        minibatches: What `begin` fills.
        return_scale: The statistics of the discounted return.
        carried: Each env's discounted return so far, and its hidden states before the rollout.
    """

    def __init__(self, policy: Policy, config: PPOConfig, ranks: Ranks, run: RunContext) -> None:
        (num_envs,) = run.env.batch_size
        self._policy, self._config, self._ranks = policy, config, ranks
        self._agent: Any = policy.agent
        self.minibatches = Minibatches()
        self.return_scale = Normalizer(()).to(ranks.device.torch)
        self.carried = {"return": torch.zeros(num_envs, device=ranks.device.torch)}
        self.carried |= self._agent.initial_hidden_states(num_envs)

    @abstractmethod
    def begin(self, batch: TensorDictBase) -> None:
        """Fill `minibatches`."""

    @abstractmethod
    def finish(self, batch: TensorDictBase, metrics: Tensor) -> list[float]:
        """After the updates, add the batch to the statistics of the observations.

        Returns:
            The metrics, and then how much of the returns the critic explains.
        """

    def _read(self, batch: TensorDictBase) -> tuple[Data, Data]:
        """What updates need of a batch, and what only the advantages do."""
        observations, after = self._agent.observations, batch.get("next")
        data: Data = {("observation", k): v for k, v in observations.read(batch).items()}
        for name in ("sample", "log_prob", "value"):
            data[name] = batch.get(self._agent.keys[name])
        data |= {name: batch.get(key) for name, key in self._policy.labels.items()}
        finals = observations.read(after, self._agent.critic.names)
        outcomes: Data = {("final", name): value for name, value in finals.items()}
        for name in ("reward", "done", "terminated"):
            outcomes[name] = after.get(name).reshape(batch.shape)
        if self._policy.hidden_states:
            data["starts"] = batch.get("is_init").reshape(batch.shape)
            outcomes["critic_hidden_state"] = batch.get(self._agent.keys["critic_hidden_state"])
            for role, hidden_state in self._policy.hidden_states.items():
                data[role] = self.carried[role].clone()
                self.carried[role].copy_(hidden_state)
        return data, outcomes

    def _rows(self, data: Data) -> Data:
        """A row is a frame, or for a recurrent policy the whole rollout of an env."""
        return data if "starts" in data else {k: v.flatten(0, 1) for k, v in data.items()}

    def _final_values(self, frames: Data, rows: Tensor | slice) -> Tensor:
        """The critic's values of the observations that follow some frames."""
        agent, final = self._agent, {}

        def pick(key: Any) -> Tensor:
            values = frames[key].flatten(0, 1)
            return values[rows] if isinstance(rows, slice) else values.index_select(0, rows)

        for name in agent.critic.names:
            final[name] = final_or_last(pick(("final", name)), pick(("observation", name)))
        hidden_state = pick("critic_hidden_state") if "starts" in frames else None
        with agent.autocast():
            values, _ = agent.critic(agent.preprocess(final), hidden_state)
        return values.flatten()


def explained_variance(of_advantages: float, of_targets: float) -> float:
    return 1 - of_advantages / (of_targets + EPSILON)
