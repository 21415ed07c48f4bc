"""Collects for an algorithm of the user's."""

from __future__ import annotations

import torch
from tensordict import TensorDictBase

from torchrl_ext.algorithms.custom.frames import HIDDEN_STATE, PLACE
from torchrl_ext.modules.agent import ActorCritic, Agent, Policy, with_action


class Recorder(Policy):
    """It also writes the hidden states before and after each step, so that any frame can be read.

    The user's `Actor` has no log probability or value to write.
    """

    def __init__(self, agent: Agent, num_envs: int) -> None:
        super().__init__(agent, num_envs)
        if not isinstance(agent, ActorCritic):
            self.out_keys = [*agent.action_keys, agent.keys["sample"]]
        for role in self.hidden_states:
            self.out_keys = [*self.out_keys, HIDDEN_STATE[role], _after(role)]

    def forward(self, data: TensorDictBase) -> TensorDictBase:
        agent = self.agent
        for role, state in self.hidden_states.items():
            data.set(HIDDEN_STATE[role], state.masked_fill(data.get("is_init"), 0))
        if isinstance(agent, ActorCritic):
            super().forward(data)
        else:
            raw = agent.observations.read(data, agent.acting_names)
            outputs = self._run("actor", agent.preprocess(raw), data)
            sample = agent.head.sample(agent.masked(outputs, raw))
            with_action(data, agent.head, sample).set(agent.keys["sample"], sample)
        for role, state in self.hidden_states.items():
            data.set(_after(role), state)
        return data


def completed(batch: TensorDictBase, agent: Agent) -> TensorDictBase:
    """A shallow copy of the batch, whose "next" can be read as frames too."""
    batch = batch.copy()
    for name, after in agent.observations.read_next(batch).items():
        batch.set(("next", agent.observations.keys[name]), after)
    for role, key in HIDDEN_STATE.items():
        state = batch.pop(_after(role), None)
        if state is not None:
            batch.set(("next", key), state)
            envs, steps = batch.shape
            places = torch.arange(envs * (steps + 1), device=state.device)
            batch.set(PLACE, places.view(envs, -1)[:, :steps].clone())
    return batch


def _after(role: str) -> str:
    return f"{role}_state_after"
