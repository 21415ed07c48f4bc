"""An algorithm of the user's, as the trainer asks for one."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, ClassVar

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.envs import EnvBase

from torchrl_ext.algorithms.base import AlgorithmBase, RunContext
from torchrl_ext.algorithms.custom.driver import Driver, users_class
from torchrl_ext.algorithms.custom.policy import Recorder, completed
from torchrl_ext.algorithms.replay.buffer import Buffer
from torchrl_ext.config.custom import custom_config, take_saved
from torchrl_ext.config.model import ModelConfig
from torchrl_ext.envs.from_config import with_episode_starts
from torchrl_ext.errors import UsageError
from torchrl_ext.functions import split_constants
from torchrl_ext.fusion import Plan
from torchrl_ext.modules import batch_norm
from torchrl_ext.modules.agent import Agent
from torchrl_ext.modules.inputs import Inputs
from torchrl_ext.modules.own_actor import Actor, OwnAgent


class Custom(AlgorithmBase):
    """With PPO's actor and critic. Its policy loads without the user's code."""

    clone_defaults: ClassVar[dict[str, Any] | None] = {}

    @classmethod
    def weights_kind(cls, config: Any) -> str:
        """The class's name, as its file may have moved."""
        return split_constants(config.name)[0].rpartition(":")[2]

    def begin_run(self, run: RunContext) -> None:
        self.driver = Driver(self.config, self.agent, self.ranks, run)
        self.policy = Recorder(self.agent, run.env.batch_size[0])

    def collector_policy(self, env: EnvBase) -> Recorder:
        return self.policy

    def learn_from(self, batch: TensorDictBase, progress: float) -> dict[str, Any]:
        self.driver.own.progress = progress
        raw = self.agent.observations.read(batch)
        metrics, steps = self.driver.update(completed(batch, self.agent))
        with torch.no_grad():
            self.agent.observations.update(raw, self.ranks)
            self._settle(batch)
        self.driver.refuse_divergence()
        return {"updates": steps, **metrics}

    def update_plan(self) -> Plan:
        return self.driver.plan

    def count_trained_weights(self) -> int:
        further = (each.numel() for each in self.driver.parameters())
        return super().count_trained_weights() + sum(further)

    def state_dict(self) -> dict[str, Any]:
        return self.driver.own.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.driver.own.load_state_dict(state)

    def finite_part(self, state: dict[str, Any]) -> Any:
        """Its attributes may be anything. Its weights are checked after each update."""
        return None

    def load_initial_state(self, state: dict[str, Any], given: frozenset[str]) -> None:
        self.driver.load_initial_state(state)

    def rank_state_dict(self) -> dict[str, Tensor]:
        return self.driver.rank_state_dict() | self.policy.hidden_states

    def replay_buffers(self) -> dict[str, Buffer]:
        return self.driver.buffers

    def _settle(self, batch: TensorDictBase) -> None:
        """Ready the networks for the next rollout."""
        if batch_norm.running_norms(self.agent):
            batch_norm.refresh(self.agent, batch, self.ranks)


class CustomWithActor(Custom):
    """With the user's `Actor`, which may be recurrent."""

    clone_defaults = None

    @classmethod
    def prepare_env(cls, env: EnvBase, model: ModelConfig) -> EnvBase:
        return with_episode_starts(env)

    @classmethod
    def make_agent(
        cls, env: EnvBase, config: Any, model: ModelConfig, inputs: Inputs | None = None
    ) -> Agent:
        if torch.get_default_device().type == "meta":  # Memory is counted without the user's code.
            return super().make_agent(env, config, replace(model, hidden=[]))
        kind = getattr(users_class(config.name), "Actor", None)
        if not (isinstance(kind, type) and issubclass(kind, Actor)):
            raise UsageError(f"This run was trained with the Actor of {config.name}. Restore that.")
        keys = custom_config(config.name)
        take_saved(keys, vars(config))
        return OwnAgent(env, model, inputs, kind, keys)

    def _settle(self, batch: TensorDictBase) -> None:
        self.agent.actor.eval()
