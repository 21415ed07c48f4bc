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

from torchrl_ext.algorithms.off_policy.algorithm import OffPolicy
from torchrl_ext.config.model import ModelConfig
from torchrl_ext.config.off_policy import SACConfig
from torchrl_ext.modules.actions import bounded_specs
from torchrl_ext.modules.heads import Head
from torchrl_ext.modules.heads.continuous import SquashedHead


class SAC(OffPolicy):
    """The three losses reach separate weights, so one backward pass and one Adam serve them all."""

    metrics = ("value_loss", "policy_loss", "entropy", "alpha")
    parts: ClassVar = {"all": ("qvalue_network_params", "actor_network_params", "log_alpha")}

    @classmethod
    def make_head(cls, env: EnvBase, config: SACConfig, model: ModelConfig) -> Head:
        specs = bounded_specs(env, "sac", model.action_range is not None)
        return SquashedHead(specs, model)

    def make_loss(self, critics: list[TensorDictModule]) -> Any:
        head: Any = self.agent.head
        target = self.config.target_entropy
        moments = self.keyed(self.agent.actor, ["loc", "scale"], head.moments)
        loss = SACLoss(
            ProbabilisticActor(moments, ["loc", "scale"], distribution_class=TanhNormal),
            critics,
            loss_function="l2",
            alpha_init=self.config.alpha_init,
            target_entropy=-head.size if target is None else target,
            deactivate_vmap=True,
        )
        _ = loss.target_entropy  # It becomes a buffer when it is first read.
        return loss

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
