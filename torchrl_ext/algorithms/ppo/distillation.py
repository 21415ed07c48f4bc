"""A student learns a teacher's actions on its own rollouts, as in DAgger (Ross et al., 2011)."""

from __future__ import annotations

from typing import Any

from tensordict import TensorDictBase
from torch import Tensor
from torchrl.envs import EnvBase

from torchrl_ext.algorithms.minibatches import Data
from torchrl_ext.algorithms.ppo.algorithm import PPO
from torchrl_ext.config.distill import DistillConfig
from torchrl_ext.config.model import ModelConfig
from torchrl_ext.config.saved import read_saved
from torchrl_ext.distributed.ranks import Ranks
from torchrl_ext.errors import UsageError
from torchrl_ext.modules.agent import ActorCritic, Agent, Policy
from torchrl_ext.modules.networks import unused
from torchrl_ext.modules.weights import load_weights


class Distillation(PPO):
    """PPO with another loss for the actor. Its critic learns as ever, so that PPO can go on."""

    metrics = ("imitation_loss", "value_loss")

    def __init__(
        self, env: EnvBase, config: DistillConfig, model: ModelConfig, ranks: Ranks, **options: Any
    ) -> None:
        self._source, self._origin = config.loaded, config.teacher
        super().__init__(env, config.as_ppo(), model, ranks, **options)

    @staticmethod
    def make_agent(env: EnvBase, config: Any, model: ModelConfig) -> ActorCritic:
        return ActorCritic(env, model)

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "teacher": self._source}

    def _make_policy(self, env: EnvBase) -> Policy:
        from torchrl_ext.algorithms import algorithm_class  # That table lists this class too.

        config = read_saved(self._source["config"], "the teacher")
        try:
            teacher = algorithm_class(config.algo.name).make_agent(env, config.algo, config.model)
        except UsageError as error:
            raise UsageError(
                f"The teacher {self._origin} cannot act in this env. {error}"
            ) from None
        load_weights(teacher, self._source["agent"], f"The teacher {self._origin} does not fit")
        return Taught(self.agent, teacher.to(self.ranks.device.torch).requires_grad_(False), env)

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
