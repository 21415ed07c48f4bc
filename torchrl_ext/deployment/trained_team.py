"""The trained policies of several agents, for a plain loop."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from torchrl_ext.deployment.trained_policy import TrainedPolicy
from torchrl_ext.deployment.trained_run import TrainedRun
from torchrl_ext.devices import Device
from torchrl_ext.envs.conversion import pick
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
        self._players: dict[str, _Player] = {}
        for group, saved in run.state["policies"].items():
            agent, env = run.deployed(device, group)
            for place, name in enumerate(saved["agents"]):
                policy = TrainedPolicy(agent, env, run.epsilon(group), device)
                self._players[name] = _Player(policy, agent, restored(saved["paths"]), place)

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
                f"policy({{{next(iter(self._players))!r}: observation}})."
            )
        masks = action_masks or {}
        return {
            agent: self._player(agent).act(agent, seen, masks.get(agent), sample)
            for agent, seen in observations.items()
        }

    def reset(self, done: Any = None) -> None:
        """Forget the hidden states: all, or those for which `done` is true, by agent or by env."""
        by_agent = done if isinstance(done, Mapping) else dict.fromkeys(self._players, done)
        for agent, own in by_agent.items():
            self._player(agent).policy.reset(own)

    def _player(self, agent: Any) -> _Player:
        if str(agent) not in self._players:
            raise UsageError(
                f"This policy has no agent {agent!r}.{nearest(str(agent), self._players)} It takes "
                f"a dict by agent, of {', '.join(self._players)}."
            )
        return self._players[str(agent)]


class _Player:
    """One agent: its policy, and where the observations of that lie in what the env gives."""

    def __init__(
        self, policy: TrainedPolicy, agent: Any, paths: dict[str, Any], place: int
    ) -> None:
        self.policy, self._place, self._names = policy, place, agent.acting_names
        self._paths = {name: path for name, path in paths.items() if name in self._names}
        self._ndim = {name: agent.observations.raw[name].ndim for name in self._names}

    def act(self, agent: Any, observation: Any, mask: Any, sample: bool) -> Any:
        given = {name: pick(observation, path) for name, path in self._paths.items()}
        if ACTION_MASK in self._names and ACTION_MASK not in given:
            given[ACTION_MASK] = _mask(agent, mask)
        elif mask is not None and not isinstance(mask, Mapping):
            raise UsageError("This policy reads no mask from the infos. Leave action_masks out.")
        if AGENT_ID in self._names and AGENT_ID not in given:
            shapes = [np.shape(x)[: np.ndim(x) - self._ndim[name]] for name, x in given.items()]
            given[AGENT_ID] = np.full(next(iter(shapes), ()), self._place)
        return self.policy(given, sample=sample)


def _mask(agent: Any, given: Any) -> Any:
    """From a mask, or from an info. One for each entry of a MultiDiscrete comes as a tuple."""
    mask = given.get(ACTION_MASK) if isinstance(given, Mapping) else given
    if mask is None:
        raise UsageError(
            "This policy was trained with the action masks of the env's infos, and has none for "
            f"{agent}. Call it as policy(observations, action_masks=infos)."
        )
    return np.concatenate(mask, -1) if isinstance(mask, tuple) else mask
