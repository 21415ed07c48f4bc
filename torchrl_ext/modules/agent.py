"""An actor and a critic for an env, and the forms in which the actor is used."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn
from torchrl.envs import EnvBase

from torchrl_ext.config.model import ModelConfig
from torchrl_ext.modules.heads import Head, make_head
from torchrl_ext.modules.networks import Network
from torchrl_ext.modules.observations import Observations


class Agent(nn.Module):
    """All that is needed to act: preprocessing, the actor, and its head.

    Attributes:
        autocast: Gives the context in which the networks run.
    """

    def __init__(self, env: EnvBase, config: ModelConfig, head: Head) -> None:
        super().__init__()
        self.head = head
        self.observations = Observations(env, config)
        self.actor = Network("actor", self.observations, head.inputs, 0.01, config)
        self.autocast: Callable[[], AbstractContextManager[Any]] = nullcontext

    def preprocess(self, raw: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The networks' inputs for raw observations. For an image, that includes a shared CNN."""
        with self.autocast():
            return self.observations(raw)

    def initial_hidden_states(self, count: int) -> dict[str, Tensor]:
        """The hidden state at the start of an episode, by role; empty if there is none."""
        size, device = self.actor.hidden_state_size, next(self.parameters()).device
        return {
            role: torch.zeros(count, size, device=device) for role in ("actor", "critic") if size
        }


class ActorCritic(Agent):
    """An agent with a separate network, the critic, for the value of a state."""

    def __init__(self, env: EnvBase, config: ModelConfig) -> None:
        super().__init__(env, config, make_head(env, config.log_std_init))
        self.critic = Network("critic", self.observations, 1, 1.0, config)


class Policy(TensorDictModuleBase):
    """The actor, for a collector. It keeps the hidden state of its envs itself.

    Unless it is deterministic, it also writes the `sample` that the action came from, its
    `log_prob`, the critic's `value` and, if it is recurrent, the `critic_hidden_state` after
    the step.
    """

    def __init__(self, agent: Agent, num_envs: int, deterministic: bool = False) -> None:
        super().__init__()
        self.agent, self.deterministic = agent, deterministic
        self.hidden_states = agent.initial_hidden_states(num_envs)
        self.names = agent.actor.names if deterministic else agent.observations.names
        self.in_keys = [agent.observations.keys[name] for name in self.names]
        extra = ["sample", "log_prob", "value", *["critic_hidden_state"] * bool(self.hidden_states)]
        self.out_keys = ["action"] if deterministic else ["action", *extra]

    def forward(self, data: TensorDictBase) -> TensorDictBase:
        head = self.agent.head
        inputs = self.agent.preprocess(self.agent.observations.read(data, self.names))
        outputs = self._run("actor", inputs, data)
        if self.deterministic:
            return data.set("action", head.action(head.mode(outputs)))
        sample = head.sample(outputs)
        data.set("action", head.action(sample))
        data.set("sample", sample).set("log_prob", head.log_prob(outputs, sample))
        data.set("value", self._run("critic", inputs, data).squeeze(-1))
        if self.hidden_states:
            data.set("critic_hidden_state", self.hidden_states["critic"])
        return data

    def _run(self, role: str, inputs: dict[str, Tensor], data: TensorDictBase) -> Tensor:
        hidden_state = self.hidden_states.get(role)
        if hidden_state is not None:
            hidden_state = hidden_state.masked_fill(data.get("is_init"), 0)
        with self.agent.autocast():
            outputs, hidden_state = getattr(self.agent, role)(inputs, hidden_state)
        if hidden_state is not None:
            self.hidden_states[role] = hidden_state
        return outputs


class Explorer(TensorDictModuleBase):
    """The actor, for learning off-policy. It also writes the `sample` that the action came from.

    Attributes:
        epsilon: The probability of a uniformly random action instead.
    """

    def __init__(self, agent: Agent) -> None:
        super().__init__()
        self.agent = agent
        self.epsilon = next(agent.parameters()).new_ones(())
        self.in_keys = [agent.observations.keys[name] for name in agent.actor.names]
        self.out_keys = ["action", "sample"]

    def forward(self, data: TensorDictBase) -> TensorDictBase:
        agent, head = self.agent, self.agent.head
        inputs = agent.observations(agent.observations.read(data, agent.actor.names))
        with agent.autocast():
            outputs, _ = agent.actor(inputs, None)
        random = torch.rand_like(outputs[:, :1]) < self.epsilon
        sample = torch.where(random, head.uniform(outputs), head.sample(outputs))
        return data.set("action", head.action(sample)).set("sample", sample)


class DeployedPolicy(nn.Module):
    """The deterministic actor over raw observations, with nothing that needs this package.

    The arguments of `forward` name the inputs of exported policies, so they must not be renamed.

    Args:
        agent: The trained agent.
        first_action: Added to discrete actions, for a space that does not count from 0.
    """

    first_action: Tensor | None

    def __init__(self, agent: Agent, first_action: Tensor | None) -> None:
        super().__init__()
        self.observations, self.actor, self.head = agent.observations, agent.actor, agent.head
        self.register_buffer("first_action", first_action)

    def forward(
        self, observation: Tensor | Mapping[str, Tensor], memory: Tensor | None = None
    ) -> Any:
        raw = {self.actor.names[0]: observation} if isinstance(observation, Tensor) else observation
        outputs, hidden_state = self.actor(self.observations(raw), memory)
        action = self.head.action(self.head.mode(outputs))
        action = action if self.first_action is None else action + self.first_action
        return action if hidden_state is None else (action, hidden_state)
