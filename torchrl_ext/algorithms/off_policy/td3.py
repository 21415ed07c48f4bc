"""Twin delayed deep deterministic policy gradient (Fujimoto et al., 2018)."""

from __future__ import annotations

from typing import Any, ClassVar

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule
from torch import Tensor
from torchrl.envs import EnvBase
from torchrl.objectives import TD3Loss

from torchrl_ext.algorithms.off_policy.algorithm import OffPolicy
from torchrl_ext.algorithms.replay.priorities import WEIGHT
from torchrl_ext.config.model import ModelConfig
from torchrl_ext.config.off_policy import TD3Config
from torchrl_ext.modules.actions import bounded_specs
from torchrl_ext.modules.heads import Head
from torchrl_ext.modules.heads.continuous import TanhHead


class TD3(OffPolicy):
    """One graph holds the critics' `policy_delay` steps and the actor's step after them."""

    metrics = ("value_loss", "q_value", "policy_loss")
    parts: ClassVar = {"critic": ("qvalue_network_params",), "actor": ("actor_network_params",)}
    # Its targets move only with each step of the actor, so its critics need longer.
    clone_defaults: ClassVar = {"algo.critic_warm_up": 10_000}

    @classmethod
    def make_head(cls, env: EnvBase, config: TD3Config, model: ModelConfig) -> Head:
        specs = bounded_specs(env, "td3", model.action_range is not None)
        return TanhHead(specs, model, config.exploration_noise)

    def make_loss(self, critics: list[TensorDictModule]) -> Any:
        # Of the next state, the loss gives its critics only what its actor takes.
        inputs = self.agent.observations.inputs
        passed_on = [self._key(name) for name in inputs.critic if name not in inputs.actor]
        return TD3Loss(
            self.keyed(self.agent.actor, ["action"], lambda x, *_: x.tanh(), passed_on),
            critics,
            bounds=(-1.0, 1.0),
            policy_noise=self.config.target_noise,
            noise_clip=self.config.target_noise_clip,
            loss_function="l2",
            deactivate_vmap=True,
        )

    @property
    def group(self) -> int:
        return self.config.policy_delay

    def learn(self) -> Tensor:
        with torch.enable_grad():
            for _ in range(self.group):
                data = self.draw()
                loss, values = self._value_loss(data)
                self.report_errors(data, squared=self.support is None)
                critic = self.descend("critic", loss, [loss, values.mean()])
            loss, _ = self.loss.actor_loss(data)
            actor = self.descend("actor", loss, [loss], data)
        self.move_targets(self.config.tau)
        return torch.cat([critic, actor])

    def _value_loss(self, data: TensorDictBase) -> tuple[Tensor, Tensor]:
        """The critics' loss, and their values."""
        loss, config = self.loss, self.config
        if self.support is None:
            value_loss, more = loss.value_loss(data)
            if WEIGHT in data:
                data["td_error"] = more["td_error"].amax(0)
            return value_loss, more["pred_value"]
        with torch.no_grad(), loss.target_actor_network_params.to_module(loss.actor_network):
            action = loss.actor_network(data["next"].copy())["action"]
        limit = config.target_noise_clip
        noise = (config.target_noise * torch.randn_like(action)).clamp(-limit, limit)
        return self.support.loss(loss, data, (action + noise).clamp(-1, 1), 0.0)
