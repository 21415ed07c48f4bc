"""CrossQ (Bhatt et al., 2024): SAC with batch renormalisation in place of target networks."""

from __future__ import annotations

from typing import Any, ClassVar

import torch
from tensordict.nn import TensorDictModule
from torch import Tensor
from torchrl.envs import EnvBase
from torchrl.objectives import CrossQLoss

from torchrl_ext.algorithms.off_policy.sac import SAC
from torchrl_ext.config.model import ModelConfig
from torchrl_ext.config.off_policy import CrossQConfig
from torchrl_ext.modules.actions import bounded_specs
from torchrl_ext.modules.agent import Agent
from torchrl_ext.modules.heads import Head
from torchrl_ext.modules.heads.continuous import SquashedHead
from torchrl_ext.modules.inputs import Inputs
from torchrl_ext.modules.layers import batch_statistics
from torchrl_ext.modules.networks import Network


class CrossQ(SAC):
    """One graph holds the critics' `policy_delay` steps and the actor's step after them.

    A network uses batch statistics only in its own step. The critics then take the frames and their
    next states as one batch.
    """

    parts: ClassVar = {
        "critic": ("qvalue_network_params",),
        "actor": ("actor_network_params", "log_alpha"),
    }
    betas = (0.5, 0.999)
    has_targets = False
    clone_defaults = None  # Batch statistics would change what the clone's layers compute.

    @classmethod
    def make_head(cls, env: EnvBase, config: Any, model: ModelConfig) -> Head:
        return SquashedHead(bounded_specs(env, "crossq", model.action_range is not None), model)

    @classmethod
    def make_agent(
        cls, env: EnvBase, config: CrossQConfig, model: ModelConfig, inputs: Inputs | None = None
    ) -> Agent:
        agent = super().make_agent(env, config, model, inputs)
        agent.actor.add_batch_renorm(config.renorm_warm_up)
        return agent

    @classmethod
    def make_critics(cls, agent: Any, config: CrossQConfig, model: ModelConfig) -> list[Network]:
        critics = super().make_critics(agent, config, model)
        for critic in critics:
            critic.add_batch_renorm(config.renorm_warm_up)
        return critics

    def make_loss(self, critics: list[TensorDictModule]) -> Any:
        return CrossQLoss(self.squashed_actor(), critics, **self.loss_options())

    @property
    def group(self) -> int:
        return self.config.policy_delay

    def statistics(self) -> dict[str, Tensor]:
        held = {"actor": self.loss.actor_network_params, "critic": self.loss.qvalue_network_params}
        return {
            ".".join([part, *key[-2:]]): tensor
            for part, tensors in held.items()
            for key, tensor in tensors.items(True, True)
            if not tensor.requires_grad
        }

    def learn(self) -> Tensor:
        loss = self.loss
        with torch.enable_grad():
            for _ in range(self.group):
                data = self.draw()
                with batch_statistics(loss.qvalue_network):
                    value_loss, more = loss.qvalue_loss(data)
                self.report_errors(data.update(more))
                critic = self.descend("critic", value_loss, [value_loss])
            with batch_statistics(loss.actor_network):
                policy_loss, more = loss.actor_loss(data)
            total = policy_loss + loss.alpha_loss(more["log_prob"], data)
            measured = [policy_loss, -more["log_prob"].mean(), loss.log_alpha.exp()]
            actor = self.descend("actor", total, measured, data)
        return torch.cat([critic, actor])
