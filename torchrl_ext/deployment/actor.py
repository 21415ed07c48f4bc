"""The actor between an env's raw observations and the actions that it takes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor, nn
from torchrl.envs import EnvBase

from torchrl_ext.envs.conversion import ActionEncoder, assemble, from_env, pick
from torchrl_ext.envs.extras import ACTION_MASKS
from torchrl_ext.envs.spaces import Entry, as_key, children, leaves_of
from torchrl_ext.modules.agent import Agent
from torchrl_ext.modules.inputs import observed_by


class DeployedPolicy(nn.Module):
    """It converts as the env's adapter does, and exports to what needs only torch.

    The arguments of `forward` name the inputs of exported policies, so they must not be renamed.

    Attributes:
        entries: Where each observation that it reads lies in what the env gives, by name.
        mask_size: The entries of the env's `action_masks()`, if it reads that too. Or else 0.
    """

    def __init__(self, agent: Agent, env: EnvBase, epsilon: float = 0.0) -> None:
        super().__init__()
        self._epsilon = epsilon  # The probability that a sample is uniformly random.
        self.observations, self.actor, self.head = agent.observations, agent.actor, agent.head
        observed = observed_by(env)
        self.entries = {
            name: observed[name].entry or Entry((), tuple(name.split(".")), None)
            for name in agent.acting_names
            if name != ACTION_MASKS
        }
        masked = ACTION_MASKS in agent.acting_names
        self.mask_size = len(self.observations.raw[ACTION_MASKS]) if masked else 0
        self._spaces: Any = getattr(env, "spaces", None)
        own = [entry.key for entry in getattr(env, "action_entries", ())]
        adapted = own == list(map(as_key, agent.action_keys))
        self._encode = ActionEncoder(env.spaces[1], env.action_entries) if adapted else None

    def forward(
        self, observation: Any, memory: Tensor | None = None, action_masks: Tensor | None = None
    ) -> Any:
        action, hidden_state = self.act(self.read(observation), memory, action_masks=action_masks)
        action = self.encoded(action)
        return action if hidden_state is None else (action, hidden_state)

    def read(self, observation: Any) -> dict[str, Any]:
        """By name, from the env's own dicts and tuples, a dict by dotted name, or an only array."""
        nested = isinstance(observation, Mapping | tuple) or hasattr(observation, "keys")
        if len(self.entries) == 1 and not (nested and any(e.path for e in self.entries.values())):
            return dict.fromkeys(self.entries, observation)
        dotted = observation.keys() if hasattr(observation, "keys") else ()
        return {
            name: observation[name] if name in dotted else pick(observation, entry.path)
            for name, entry in self.entries.items()
        }

    def act(
        self,
        given: Mapping[str, Tensor],
        hidden_state: Tensor | None,
        sample: bool = False,
        action_masks: Tensor | None = None,
    ) -> tuple[dict[Any, Tensor], Tensor | None]:
        """For a batch in any dtypes: each part of the action by its key, and the next state."""
        raw = {name: from_env(self.entries[name], x).to(torch.float32) for name, x in given.items()}
        if action_masks is not None:
            raw[ACTION_MASKS] = action_masks.to(torch.float32)
        outputs, hidden_state = self.actor(self.observations(raw), hidden_state)
        if self.observations.inputs.mask:
            outputs = self.head.masked(outputs, self.observations.allowed(raw))
        drawn = self.head.sample(outputs) if sample else self.head.mode(outputs)
        if sample and self._epsilon:
            is_random = torch.rand_like(outputs[:, :1]) < self._epsilon
            drawn = torch.where(is_random, self.head.uniform(outputs), drawn)
        return self.head.action(drawn), hidden_state

    def encoded(self, parts: dict[Any, Any]) -> Any:
        """What the env takes. For a TorchRL env with several actions, that is a dict by key."""
        if self._encode is not None:
            return self._encode(parts.get("action", parts))
        if len(parts) == 1:
            return next(iter(parts.values()))
        return {".".join(as_key(key)): x for key, x in parts.items()}

    def single(self, action: Any) -> Any:
        """One env's action, in the types that its space has."""
        return action if self._encode is None else self._encode.single(action)

    def example(self) -> Any:
        """A batch of two, in the structure that an exported policy takes."""
        raw = self.observations.raw
        tensors = {name: torch.stack([raw[name]] * 2) for name in self.entries}
        tensors = {name: x.float() if x.is_floating_point() else x for name, x in tensors.items()}
        if self._spaces is None or not _has_tuple(self._spaces[0]):
            return tensors if len(tensors) > 1 else next(iter(tensors.values()))
        by_path = {self.entries[name].path: tensor for name, tensor in tensors.items()}
        leaves = dict(leaves_of(self._spaces[0], ()))

        def part(path: Any) -> Tensor | None:
            shape = leaves[path].shape  # None for what has no fixed shape.
            return by_path.get(path, None if shape is None else torch.zeros(2, *shape))

        return assemble(self._spaces[0], part)


def _has_tuple(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Tuple) or any(_has_tuple(x) for _, x in children(space) or ())
