"""The trained policies of several agents, for a plain loop."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchrl_ext.deployment.trained_policy import TrainedPolicy
from torchrl_ext.deployment.trained_run import TrainedRun
from torchrl_ext.devices import Device
from torchrl_ext.envs.conversion import pick, take
from torchrl_ext.envs.multi_agent.roster import ACTION_MASK, AGENT_ID
from torchrl_ext.envs.state import restored
from torchrl_ext.errors import UsageError, nearest


class TrainedTeam:
    """What `load_policy` returns for several agents. Use `__call__` and `reset` as for one.

    It takes and gives dicts by agent, as PettingZoo does. Give it only the agents that have to act:
    a recurrent policy keeps a hidden state for each, which moves on at each of its calls.

    Examples:
        >>> from mpe2 import simple_spread_v4
        >>> from torchrl_ext import load_policy, train
        >>> spread = {"env.name": "pettingzoo:mpe2.simple_spread_v4", "env.num_envs": 2}
        >>> summary = train("ppo", {**spread, "total_frames": 256, "eval.episodes": 1})
        >>> policy, env = load_policy(summary["run_dir"]), simple_spread_v4.parallel_env()
        >>> observations, infos = env.reset(seed=0)
        >>> sorted(policy(observations))
        ['agent_0', 'agent_1', 'agent_2']
    """

    def __init__(self, run: TrainedRun, device: Device) -> None:
        self._groups = [_Group(run, name, device) for name in run.state["policies"]]
        self._group_of = {name: group for group in self._groups for name in group.places}

    def __call__(
        self, observations: Mapping[Any, Any], *, sample: bool = False, action_masks: Any = None
    ) -> dict[Any, Any]:
        """The action of each agent that is given an observation.

        Args:
            observations: By agent, as the env gives them. Each may be a batch, as in VMAS.
            sample: Draw the actions as training does, from torch's generator.
            action_masks: By agent, if the env has its masks in its infos. The infos will do.

        Raises:
            UsageError: An agent is unknown, its observation does not fit, or its mask is missing.
        """
        if not (isinstance(observations, Mapping) and isinstance(action_masks, Mapping | None)):
            raise UsageError(
                "This policy is for several agents, and takes dicts by agent, as in "
                f"policy({{{next(iter(self._group_of))!r}: observation}})."
            )
        masks, actions = action_masks or {}, dict[Any, Any]()
        owners = {agent: self._group(agent) for agent in observations}
        for group in dict.fromkeys(owners.values()):
            own = (agent for agent, owner in owners.items() if owner is group)
            given = {x: group.read(x, observations[x], masks.get(x)) for x in own}
            actions |= group.act(given, sample)
        return {agent: actions[agent] for agent in observations}

    def reset(self, done: Any = None) -> None:
        """Forget the hidden states: all, or those for which `done` is true, by agent or by env."""
        by_agent = done if isinstance(done, Mapping) else dict.fromkeys(self._group_of, done)
        for agent, own in by_agent.items():
            self._group(agent).forget(agent, own)

    def _group(self, agent: Any) -> _Group:
        if str(agent) not in self._group_of:
            raise UsageError(
                f"This policy has no agent {agent!r}.{nearest(str(agent), self._group_of)} It "
                f"takes a dict by agent, of {', '.join(self._group_of)}."
            )
        return self._group_of[str(agent)]


class _Group(TrainedPolicy):
    """Runs its agents as one batch. Its own hidden state is that of the agent last looked at."""

    def __init__(self, run: TrainedRun, name: str, device: Device) -> None:
        super().__init__(*run.deployed(device, name), run.epsilon(name), device)
        saved, self._names = run.state["policies"][name], self._agent.acting_names
        self.places = {agent: place for place, agent in enumerate(saved["agents"])}
        self._paths = {n: x for n, x in restored(saved["paths"]).items() if n in self._names}
        self._states: dict[str, Tensor | None] = {}

    def read(self, agent: Any, observation: Any, mask: Any) -> dict[str, Any]:
        """The entries that the actor takes, by name."""
        given = {name: pick(observation, path) for name, path in self._paths.items()}
        raw = self._agent.observations.raw
        sizes = (np.shape(x)[: np.ndim(x) - raw[name].ndim] for name, x in given.items())
        batch = next(sizes, ())
        if ACTION_MASK in self._names and ACTION_MASK not in given:
            given[ACTION_MASK] = _mask(agent, mask, (*batch, *raw[ACTION_MASK].shape))
        elif mask is not None and not isinstance(mask, Mapping):
            raise UsageError("This policy reads no mask from the infos. Leave action_masks out.")
        if AGENT_ID in self._names and AGENT_ID not in given:
            given[AGENT_ID] = np.full(batch, self.places[str(agent)])
        return given

    def act(self, given: dict[Any, dict[str, Any]], sample: bool) -> dict[Any, Any]:
        batches = {agent: self._batch(entries) for agent, entries in given.items()}
        tensors = {n: torch.cat([x[n].float() for x, _ in batches.values()]) for n in self._names}
        states = []
        for agent, (_, count) in batches.items():
            self._hidden_state = self._states.get(str(agent))
            states.append(self._state(count or 1))
        state = None if states[0] is None else torch.cat(states)  # type: ignore[arg-type]
        action, state = self._act(next(iter(given.values())), tensors, state, sample)
        actions, start = {}, 0
        for agent, (_, count) in batches.items():
            rows = slice(start, start + (count or 1))
            actions[agent] = (
                take(action, rows) if count else self._policy.single(take(action, start))
            )
            self._states[str(agent)], start = None if state is None else state[rows], rows.stop
        return actions

    def forget(self, agent: Any, done: Any) -> None:
        self._hidden_state = self._states.get(str(agent))
        self.reset(done)
        self._states[str(agent)] = self._hidden_state


def _mask(agent: Any, given: Any, shape: tuple[int, ...]) -> Any:
    """From a mask, or from an info. As in training, an info without one allows every action."""
    if given is None:
        raise UsageError(
            "This policy was trained with the action masks of the env's infos, and has none for "
            f"{agent}. Call it as policy(observations, action_masks=infos)."
        )
    mask = given.get(ACTION_MASK) if isinstance(given, Mapping) else given
    if isinstance(mask, tuple):  # One for each entry of a MultiDiscrete.
        return np.concatenate(mask, -1)
    return np.ones(shape) if mask is None else mask
