"""Soft actor-critic, with a learnt weight of the entropy (Haarnoja et al., 2018)."""

from __future__ import annotations

import math
from typing import Any, ClassVar

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule
from torch import Tensor
from torchrl.envs import EnvBase
from torchrl.modules import ProbabilisticActor, TanhNormal
from torchrl.objectives import SACLoss

from torchrl_ext.algorithms.off_policy import discrete_sac
from torchrl_ext.algorithms.off_policy.algorithm import OffPolicy
from torchrl_ext.config.model import ModelConfig
from torchrl_ext.config.off_policy import SACConfig
from torchrl_ext.modules.actions import bounded_specs
from torchrl_ext.modules.heads import Head
from torchrl_ext.modules.heads.continuous import SquashedHead
from torchrl_ext.modules.networks import Network


class SAC(OffPolicy):
    """The three losses reach separate weights, so one backward pass and one Adam serve them all."""

    metrics = ("value_loss", "policy_loss", "entropy", "alpha")
    parts: ClassVar = {"all": ("qvalue_network_params", "actor_network_params", "log_alpha")}
    # The usual first weight of the entropy would turn a clone's actions into noise.
    clone_defaults: ClassVar[dict[str, Any] | None] = {"algo.alpha_init": 0.01}

    @classmethod
    def make_head(cls, env: EnvBase, config: SACConfig, model: ModelConfig) -> Head:
        if discrete_sac.suits(env):
            return discrete_sac.make_head(env, config, model)
        return SquashedHead(bounded_specs(env, "sac", model.action_range is not None), model)

    @classmethod
    def make_critics(cls, agent: Any, config: Any, model: ModelConfig) -> list[Network]:
        if not agent.head.counts:
            return super().make_critics(agent, config, model)
        return [
            Network("critic", agent.observations, agent.head.inputs, 1.0, model)
            for _ in range(cls.critics)
        ]

    def keyed_critic(self, critic: Network) -> TensorDictModule:
        if self.agent.head.counts:
            return self.keyed(critic, ["action_value"])
        return super().keyed_critic(critic)

    def make_loss(self, critics: list[TensorDictModule]) -> Any:
        if self.agent.head.counts:
            logits = self.keyed_options("logits")
            return discrete_sac.MaskedLoss(logits, critics, self.agent.head, self.config)
        loss = SACLoss(self.squashed_actor(), critics, **self.loss_options())
        _ = loss.target_entropy  # It becomes a buffer when it is first read.
        return loss

    def squashed_actor(self) -> ProbabilisticActor:
        moments = self.keyed(self.agent.actor, ["loc", "scale"], self.agent.head.moments)
        return ProbabilisticActor(moments, ["loc", "scale"], distribution_class=TanhNormal)

    def loss_options(self) -> dict[str, Any]:
        target = self.config.target_entropy
        return {
            "loss_function": "l2",
            "alpha_init": self.config.alpha_init,
            "target_entropy": -self.agent.head.size if target is None else target,
            "deactivate_vmap": True,
        }

    def load_initial_state(self, state: dict[str, Any], given: frozenset[str]) -> None:
        super().load_initial_state(state, given)
        if "algo.alpha_init" in given:
            self.loss.log_alpha.data.fill_(math.log(self.config.alpha_init))

    def learn(self) -> Tensor:
        with torch.enable_grad():
            data = self.draw()
            terms = self.loss(data)
            if self.support is not None:
                terms["loss_qvalue"] = self.support.loss(self.loss, data, *self._following(data))[0]
            self.report_errors(data)
            total = terms["loss_qvalue"] + terms["loss_actor"] + terms["loss_alpha"]
            measured = [terms[name] for name in ("loss_qvalue", "loss_actor", "entropy", "alpha")]
            metrics = self.descend("all", total, measured, data)
        self.move_targets(self.config.tau)
        return metrics

    @torch.no_grad()
    def _following(self, data: TensorDictBase) -> tuple[Tensor, Tensor]:
        """An action for each next state, and the bonus for its entropy."""
        loss = self.loss
        with loss.actor_network_params.to_module(loss.actor_network):
            distribution = loss.actor_network.get_dist(data["next"].copy())
        action = distribution.rsample()
        return action, -loss.log_alpha.exp() * distribution.log_prob(action).unsqueeze(-1)
