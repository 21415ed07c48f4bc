"""A student learns a teacher's actions on its own rollouts, as in DAgger (Ross et al., 2011)."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, ClassVar

from tensordict import TensorDictBase
from torch import Tensor
from torchrl.envs import EnvBase

from torchrl_ext.algorithms.base import RunContext
from torchrl_ext.algorithms.memory import (
    Need,
)
from torchrl_ext.algorithms.minibatches import Data
from torchrl_ext.algorithms.ppo.algorithm import PPO
from torchrl_ext.config.model import ModelConfig
from torchrl_ext.modules.agent import ActorCritic, Agent, Policy
from torchrl_ext.modules.inputs import Inputs
from torchrl_ext.modules.networks import unused


class Distillation(PPO):
    """PPO with another loss for the actor. Its critic learns as ever, so that PPO can go on."""

    metrics = ("imitation_loss", "value_loss")
    source_keys = ("teacher",)
    clone_defaults: ClassVar = {}
    policy: Taught

    @classmethod
    def make_agent(
        cls, env: EnvBase, config: Any, model: ModelConfig, inputs: Inputs | None = None
    ) -> ActorCritic:
        return super().make_agent(env, config.as_ppo(), model, inputs)

    @classmethod
    def memory_needs(cls, agent: Agent, config: Any, *sizes: Any, **named: Any) -> Iterator[Need]:
        return super().memory_needs(agent, config.as_ppo(), *sizes, **named)

    @classmethod
    def weights_kind(cls, config: Any) -> str:
        return super().weights_kind(config.as_ppo())

    def begin_run(self, run: RunContext) -> None:
        self.config = self.config.as_ppo()
        super().begin_run(run)

    def rank_state_dict(self) -> dict[str, Tensor]:
        state = self.policy.teacher_state
        return super().rank_state_dict() | ({} if state is None else {"teacher": state})

    def _make_policy(self, run: RunContext) -> Policy:
        return Taught(self.agent, run.sources["teacher"], run.env)

    def _policy_terms(self, outputs: Tensor, frames: Data, real: int) -> dict[str, Tensor]:
        loss = self.agent.head.distance(outputs, frames["label"])
        return {"loss": loss, "imitation_loss": loss}


class Taught(Policy):
    """The student acts. Beside it the teacher watches, and writes what it would have done."""

    def __init__(self, student: Agent, teacher: Agent, env: EnvBase) -> None:
        super().__init__(student, env.batch_size[0])
        self.teacher = teacher
        self.teacher_state = teacher.initial_hidden_states(env.batch_size[0]).get("actor")
        self.labels = {"label": unused("label", {*env.observation_spec.keys()})}
        seen = [teacher.observations.keys[name] for name in teacher.acting_names]
        self.in_keys = list(dict.fromkeys([*self.in_keys, *seen]))
        self.observed_keys = list(dict.fromkeys([*self.observed_keys, *seen]))
        self.out_keys = [*self.out_keys, self.labels["label"]]

    def forward(self, data: TensorDictBase) -> TensorDictBase:
        teacher, state = self.teacher, self.teacher_state
        raw = teacher.observations.read(data, teacher.acting_names)
        state = None if state is None else state.masked_fill(data.get("is_init"), 0)
        outputs, self.teacher_state = teacher.actor(teacher.observations(raw), state)
        actions = teacher.head.action(teacher.head.mode(teacher.masked(outputs, raw)))
        return super().forward(data).set(self.labels["label"], self.agent.head.sample_of(actions))
