"""The user's own network and way of acting, as an agent like the built-in ones."""

from __future__ import annotations

import inspect
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torchrl.envs import EnvBase

from torchrl_ext.config.model import ModelConfig
from torchrl_ext.errors import UsageError
from torchrl_ext.modules.actions import Actions
from torchrl_ext.modules.agent import Agent
from torchrl_ext.modules.heads import Head, make_head
from torchrl_ext.modules.inputs import Inputs
from torchrl_ext.modules.own_state import Changes


class Sizes(NamedTuple):
    """What networks need to know of the env.

    Attributes:
        actor_inputs: The width of the actor's observations, side by side.
        critic_inputs: The width of those that critics see.
        shapes: The shape of each encoded observation, by name.
        continuous: How many continuous actions there are.
        discrete: How many options each discrete action has.
        hidden: The value of `model.hidden`.
    """

    actor_inputs: int
    critic_inputs: int
    shapes: dict[str, tuple[int, ...]]
    continuous: int
    discrete: list[int]
    hidden: list[int]


class Actor(nn.Module):
    """An algorithm's own network and way of acting. Define `setup`, `forward` and `act`.

    It is all that a trained policy needs. Checkpoints hold its weights, its tensors, and any other
    data that has changed since `setup`, such as a probability of exploring.

    Attributes:
        config: The values of the algorithm's keys. In training, it is the algorithm's own `config`.
        sizes: Those of the env.
        hidden_state_size: Set it to be recurrent. Then `forward` takes and returns that state too.

    Examples:
        >>> import torch
        >>> from torchrl_ext import Actor
        >>> class Greedy(Actor):
        ...     def setup(self):
        ...         self.layer = torch.nn.Linear(self.sizes.actor_inputs, self.sizes.discrete[0])
        ...     def forward(self, observation):
        ...         return self.layer(observation)
        ...     def act(self, outputs, explore):
        ...         return (outputs + explore * torch.randn_like(outputs)).argmax(-1)
    """

    is_actor_of_an_algorithm = True  # For the config, which imports no torch.
    hidden_state_size = 0

    def __init__(self, config: Any, sizes: Sizes) -> None:
        super().__init__()
        self.config, self.sizes = config, sizes
        self.setup()

    def setup(self) -> None:
        """Make the layers. It is also called whenever a trained policy is loaded."""

    def forward(self, observation: Tensor) -> Any:
        """From [frames, sizes.actor_inputs] to one tensor of [frames, outputs]."""
        raise UsageError(f"{type(self).__name__} needs a method forward(self, observation).")

    def act(self, outputs: Tensor, explore: bool) -> Tensor:
        """Each frame's continuous actions, from -1 to 1, and then its discrete ones, from 0.

        If the env masks actions, there is a third argument: `allowed`, a bool for each option.
        """
        raise UsageError(f"{type(self).__name__} needs a method act(self, outputs, explore).")


def sizes_of(agent: Agent, model: ModelConfig) -> Sizes:
    inputs, shapes = agent.observations.inputs, agent.observations.shapes
    actor, critic = (sum(math.prod(shapes[n]) for n in x) for x in (inputs.actor, inputs.critic))
    continuous = max(getattr(each, "size", 0) for each in agent.head.modules())
    discrete = list(agent.head.counts)
    return Sizes(actor, critic, dict(shapes), continuous, discrete, list(model.hidden))


def side_by_side(inputs: Mapping[str, Tensor], names: list[str]) -> Tensor:
    parts = [inputs[name].unsqueeze(-1).flatten(1) for name in names]
    return parts[0] if len(parts) == 1 else torch.cat(parts, 1)


class OwnAgent(Agent):
    """It has no critic. `kind` is the user's `Actor`, and `keys` the `algo` section."""

    head: OwnHead

    def __init__(
        self, env: EnvBase, model: ModelConfig, inputs: Inputs | None, kind: type[Actor], keys: Any
    ) -> None:
        self._make_own = lambda: kind(keys, sizes_of(self, model))
        super().__init__(env, model, OwnHead(make_head(env, model)), inputs)
        del self._make_own

    def initial_hidden_states(self, count: int) -> dict[str, Tensor]:
        states = super().initial_hidden_states(count)
        states.pop("critic", None)
        return states

    def _make_actor(self, config: ModelConfig) -> Any:
        own = self._make_own().eval()
        if next(own.parameters(), None) is None:
            raise UsageError(f"{type(own).__name__} has no weights. Make its layers in setup().")
        network = OwnNetwork(own, self.observations.inputs.actor)
        self.head.take(own, _example_outputs(own), bool(self.observations.inputs.mask))
        return network


class OwnNetwork(nn.Module):
    """Calls an `Actor` as a `Network` is called."""

    encoders = None

    def __init__(self, own: Actor, names: list[str]) -> None:
        super().__init__()
        self.body, self.names, self.hidden_state_size = own, names, own.hidden_state_size
        self._changes = Changes(own)

    def forward(
        self, inputs: Mapping[str, Tensor], hidden_state: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        observation = side_by_side(inputs, self.names)
        if hidden_state is None:
            return self.body(observation).float(), None
        outputs, hidden_state = self.body(observation, hidden_state)
        return outputs.float(), hidden_state.float()

    def get_extra_state(self) -> dict[str, Any]:
        return self._changes.save(self.body)

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self._changes.load(self.body, state)

    def state_dict(self, *args: Any, prefix: str = "", **options: Any) -> Any:
        state = super().state_dict(*args, prefix=prefix, **options)
        self._changes.leave_out_reshaped(self.body, state, f"{prefix}body.")
        return state


class OwnHead(Head):
    """The `Actor` draws the samples. PPO's head turns them into the env's actions."""

    def __init__(self, space: Head) -> None:
        super().__init__()
        for module in space.modules():
            for name, _ in list(module.named_parameters(recurse=False)):
                delattr(module, name)
        self.space, self.counts = space, space.counts

    def take(self, own: Actor, outputs: Tensor, has_mask: bool) -> None:
        """Act through this, once it has done so on these outputs."""
        self._act, self.inputs, self._has_mask = own.act, outputs.shape[1], has_mask
        self._name, sizes = type(own).__name__, own.sizes
        self._columns = sizes.continuous + len(sizes.discrete)
        self._dtype = torch.float32 if sizes.continuous else torch.int64
        if has_mask and "allowed" not in inspect.signature(own.act).parameters:
            raise UsageError(
                f"This env masks its actions, so {self._name} needs a method act(self, outputs, "
                "explore, allowed). Or set model.action_mask=null."
            )
        self.mode(outputs)

    def describe(self) -> str:
        return f"as {self._name}.act chooses them"

    def masked(self, outputs: Tensor, allowed: Tensor) -> Tensor:
        """An action with no option, as often at an episode's end, counts as having all."""
        parts = [x | ~x.any(-1, keepdim=True) for x in allowed.split(list(self.counts), -1)]
        return torch.cat([outputs, *(part.float() for part in parts)], -1)

    def sample(self, outputs: Tensor) -> Tensor:
        return self._chosen(outputs, True)

    def mode(self, outputs: Tensor) -> Tensor:
        return self._chosen(outputs, False)

    def action(self, sample: Tensor) -> Actions:
        return self.space.action(sample)

    def sample_of(self, actions: Actions) -> Tensor:
        return self.space.sample_of(actions)

    def _chosen(self, outputs: Tensor, explore: bool) -> Tensor:
        count, more = outputs.shape[0], {}
        if self._has_mask:
            outputs, allowed = outputs[:, : self.inputs], outputs[:, self.inputs :]
            if not allowed.shape[1]:
                allowed = outputs.new_ones(count, sum(self.counts))
            more["allowed"] = allowed != 0
        sample = self._act(outputs, explore, **more)
        if torch.is_tensor(sample) and sample.ndim == 1:
            sample = sample.unsqueeze(1)
        if not torch.is_tensor(sample) or sample.shape != (count, self._columns):
            raise UsageError(
                f"{self._name}.act has to return a tensor of [frames, {self._columns}], with a "
                f"column for each action. For {count} frames it gave {_shown(sample)}."
            )
        if sample.is_floating_point() and self._dtype is torch.int64:
            raise UsageError(
                f"This env's actions are discrete, and {self._name}.act gave {sample.dtype}. "
                "Return the number of each option, as argmax does."
            )
        return sample.to(self._dtype)


@torch.no_grad()
def _example_outputs(own: Actor) -> Tensor:
    name, size = type(own).__name__, own.hidden_state_size
    observation = torch.zeros(2, own.sizes.actor_inputs)
    outputs = result = own(observation, torch.zeros(2, size)) if size else own(observation)
    if size:
        outputs, state = result if isinstance(result, tuple) and len(result) == 2 else (None, None)
        if not torch.is_tensor(state) or state.shape != (2, size):
            raise UsageError(
                f"{name} has a hidden_state_size, so its forward has to return the outputs and "
                f"the next hidden state, as [frames, {size}]."
            )
    if not torch.is_tensor(outputs) or outputs.ndim != 2 or len(outputs) != 2:
        raise UsageError(
            f"{name}.forward has to return one tensor of [frames, outputs]; join several with "
            f"torch.cat. For 2 frames it gave {_shown(outputs)}."
        )
    return outputs.float()


def _shown(value: Any) -> str:
    return str(list(value.shape)) if torch.is_tensor(value) else f"a {type(value).__name__}"
