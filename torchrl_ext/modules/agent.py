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
from torchrl_ext.errors import UsageError
from torchrl_ext.modules.heads import Head, make_head
from torchrl_ext.modules.inputs import Inputs, choose_inputs, observed_by
from torchrl_ext.modules.networks import Network, unused
from torchrl_ext.modules.observations import Observations

RECORDED = ("sample", "log_prob", "value", "critic_hidden_state")


class Agent(nn.Module):
    """All that is needed to act: preprocessing, the actor, and its head.

    Args:
        env: Has the specs.
        config: The `model` keys.
        head: The distribution of actions.
        inputs: A saved policy's inputs. By default the config chooses them.

    Attributes:
        autocast: Gives the context in which the networks run.
        keys: Where a policy writes each of `RECORDED`, so that no observation is overwritten.
        acting_names: The observations that it takes to act: the actor's, and any mask.
    """

    has_critic = True

    def __init__(
        self, env: EnvBase, config: ModelConfig, head: Head, inputs: Inputs | None = None
    ) -> None:
        super().__init__()
        self.head = head
        observed = observed_by(env)
        inputs = inputs or choose_inputs(observed, config, discrete=bool(head.counts))
        self.observations = Observations(observed, inputs, config.shared_cnn)
        self.actor = self._make_actor(config)
        self.autocast: Callable[[], AbstractContextManager[Any]] = nullcontext
        self.action_keys = list(env.full_action_spec.keys(True, True))
        taken = {
            *env.observation_spec.keys(),
            *env.input_spec["full_state_spec"].keys(),
            *env.full_action_spec.keys(),
        }
        self.keys = {name: unused(name, taken) for name in RECORDED}
        self.acting_names = list(dict.fromkeys([*inputs.actor, *inputs.mask]))
        size = sum(self.observations.raw[name].numel() for name in inputs.mask)
        if size not in (0, sum(head.counts)):
            raise UsageError(
                f"The action mask {inputs.mask[0]!r} has {size} entries, and the "
                f"discrete actions have {sum(head.counts)} options in all. Give it one entry for "
                "each, or set model.action_mask=null if it is no mask."
            )

    def masked(self, outputs: Tensor, raw: Mapping[str, Tensor]) -> Tensor:
        """The actor's outputs, without the options that these observations rule out."""
        if not self.observations.inputs.mask:
            return outputs
        return self.head.masked(outputs, self.observations.allowed(raw))

    def describe(self, weights: int) -> list[str]:
        """What each network sees, how actions are drawn, and how many weights are trained."""
        observations, with_cnn = self.observations, self.actor.encoders is not None
        inputs, actions = observations.inputs, self.head.describe()
        roles = {"actor": inputs.actor, "critic": inputs.critic}
        lines = [
            f"{role} sees: {'; '.join(observations.describe(name, with_cnn) for name in names)}"
            for role, names in roles.items()
            if role == "actor" or self.has_critic
        ]
        if inputs.mask:
            actions += f", masked by {', '.join(inputs.mask)}"
        return [*lines, f"actions: {actions}", f"weights: {weights:,}"]

    def preprocess(self, raw: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The networks' inputs for raw observations. For an image, that includes a shared CNN."""
        with self.autocast():
            return self.observations(raw)

    def initial_hidden_states(self, count: int) -> dict[str, Tensor]:
        """The hidden state at the start of an episode, by role; empty if there is none."""
        size, device = self.actor.hidden_state_size, next(self.parameters()).device
        roles = ("actor", "critic") if size else ()
        return {role: torch.zeros(count, size, device=device) for role in roles}

    def _make_actor(self, config: ModelConfig) -> Network:
        return Network("actor", self.observations, self.head.inputs, 0.01, config)


class ActorCritic(Agent):
    """An agent with a separate network, the critic, for the value of a state."""

    def __init__(self, env: EnvBase, config: ModelConfig, inputs: Inputs | None = None) -> None:
        super().__init__(env, config, make_head(env, config), inputs)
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
        self.labels: dict[str, str] = {}  # Where it writes anything else for the update, by name.
        self.names = agent.acting_names if deterministic else agent.observations.names
        self.in_keys = [agent.observations.keys[name] for name in self.names]
        self.observed_keys = list(agent.observations.keys.values())
        self.out_keys = list(agent.action_keys)
        if not deterministic:
            recorded = RECORDED if self.hidden_states else RECORDED[:-1]
            self.out_keys = [*agent.action_keys, *(agent.keys[name] for name in recorded)]

    def forward(self, data: TensorDictBase) -> TensorDictBase:
        agent, head, keys = self.agent, self.agent.head, self.agent.keys
        raw = agent.observations.read(data, self.names)
        inputs = agent.preprocess(raw)
        outputs = agent.masked(self._run("actor", inputs, data), raw)
        if self.deterministic:
            return with_action(data, head, self._choose(outputs))
        sample = head.sample(outputs)
        with_action(data, head, sample)
        data.set(keys["sample"], sample).set(keys["log_prob"], head.log_prob(outputs, sample))
        data.set(keys["value"], self._run("critic", inputs, data).squeeze(-1))
        if self.hidden_states:
            data.set(keys["critic_hidden_state"], self.hidden_states["critic"])
        return data

    def _choose(self, outputs: Tensor) -> Tensor:
        return self.agent.head.mode(outputs)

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
        self.in_keys = [agent.observations.keys[name] for name in agent.acting_names]
        self.observed_keys = list(agent.observations.keys.values())
        self.out_keys = [*agent.action_keys, agent.keys["sample"]]

    def forward(self, data: TensorDictBase) -> TensorDictBase:
        agent, head = self.agent, self.agent.head
        raw = agent.observations.read(data, agent.acting_names)
        inputs = agent.observations(raw)
        with agent.autocast():
            outputs, _ = agent.actor(inputs, None)
        outputs = agent.masked(outputs, raw)
        random = torch.rand_like(outputs[:, :1]) < self.epsilon
        sample = torch.where(random, head.uniform(outputs), head.sample(outputs))
        return with_action(data, head, sample).set(agent.keys["sample"], sample)


def with_action(data: TensorDictBase, head: Head, sample: Tensor) -> TensorDictBase:
    for key, action in head.action(sample).items():
        data.set(key, action)
    return data
