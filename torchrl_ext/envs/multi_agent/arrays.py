"""The arrays in which a PettingZoo env's agents of one group are observed together."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from torchrl_ext.envs.conversion import ActionEncoder, as_array, assemble, fitted, pick
from torchrl_ext.envs.multi_agent.games import Report
from torchrl_ext.envs.multi_agent.roster import (
    ACTION_MASK,
    IS_ACTING,
    IS_DONE,
    IS_FIRST,
    IS_TERMINATED,
    stacked,
)
from torchrl_ext.envs.spaces import Entry, action_entries, leaves_of, observation_entries
from torchrl_ext.errors import UsageError

FLAGS = (IS_ACTING, IS_FIRST, IS_DONE, IS_TERMINATED)
REWARD = "last_reward"  # TorchRL would take an entry that is called "reward" for the env's.


class GroupArrays:
    """What the agents of one group have last observed, and how their actions are taken apart."""

    def __init__(self, agents: list[Any], env: Any, leave_out: Sequence[str], masks: bool) -> None:
        observed, acted = env.observation_space(agents[0]), env.action_space(agents[0])
        self.agents, self.action_space, count = agents, acted, len(agents)
        own = [word for word in leave_out if has_entry(observed, word)]
        self.entries = {e.name or "observation": e for e in observation_entries(observed, own)}
        self._actions = action_entries(acted)
        self._encoder = ActionEncoder(acted, self._actions)
        self.parts = {name: entry.space for name, entry in self.entries.items()}
        options = sum(map(_options, self._actions))
        self.is_masked = any(ACTION_MASK in name.split(".") for name in self.entries)
        self.reads_mask = masks and options > 0 and not self.is_masked
        if self.reads_mask:
            self.parts[ACTION_MASK] = spaces.MultiBinary(options)
        seen = spaces.Dict([(name, stacked(part, count)) for name, part in self.parts.items()])
        flags = [(name, spaces.MultiBinary(count)) for name in FLAGS]
        reward = spaces.Box(-np.inf, np.inf, (count,), np.float64)
        self.space = spaces.Dict([("observation", seen), (REWARD, reward), *flags])
        parts = [(str(i), stacked(entry.space, count)) for i, entry in enumerate(self._actions)]
        self.joint_actions = spaces.Dict(parts)
        self._blank = {name: _blank(space) for name, space in seen.items()}
        self.seen = {name: blank.copy() for name, blank in self._blank.items()}
        self.values: dict[str, Any] = {name: np.zeros(count, np.int8) for name in FLAGS}
        self.values |= {"observation": self.seen, REWARD: np.zeros(count)}

    def begin_step(self, is_reset: bool) -> None:
        """An agent's last observation is shown once. From then on it is blank."""
        ended = self.values[IS_DONE] != 0
        if is_reset or ended.any():
            rows = slice(None) if is_reset else ended
            for name, blank in self._blank.items():
                self.seen[name][rows] = blank[rows]
        for name in (*FLAGS, REWARD):
            self.values[name].fill(0)

    def see(self, place: int, report: Report) -> None:
        agent, mask = report.agent, report.info.get(ACTION_MASK) if report.info else None
        for name, entry in self.entries.items():
            what = f"{agent} an observation{f' {name!r}' if entry.path else ''}"
            given = pick(report.observation, entry.path)
            if isinstance(given, Mapping):
                raise UsageError(
                    f"The env gave {what} that is a dict of {list(given)}, and its space is "
                    f"{entry.space}. Make that a gymnasium.spaces.Dict of those entries."
                )
            values, column = as_array(given, what), self.seen[name]
            if values.dtype.kind == "f" and column.dtype.kind != "f" and (values % 1 != 0).any():
                raise UsageError(
                    f"The env gave {what} with fractions. Give its space a float dtype."
                )
            column[place] = fitted(values, entry.shape, 0, what)
        if self.reads_mask:
            column, what = self.seen[ACTION_MASK], f"{agent} an action mask"
            if isinstance(mask, tuple):  # One for each entry of a MultiDiscrete.
                mask = np.concatenate([np.ravel(part) for part in mask])
            allowed = 1 if mask is None else as_array(mask, what).ravel() != 0
            column[place] = allowed if mask is None else fitted(allowed, column.shape[1:], 0, what)
        elif mask is not None and not self.is_masked and any(map(_options, self._actions)):
            raise UsageError(
                f"The info of {agent} has an {ACTION_MASK} now, and no agent's had one after the "
                "reset. Give one there too."
            )

    def action(self, joint: Mapping[str, Any], place: int) -> Any:
        parts = {entry.path: joint[str(i)][place] for i, entry in enumerate(self._actions)}
        return self._encoder.single(assemble(self.action_space, parts.__getitem__))


def has_entry(space: spaces.Space, word: str) -> bool:
    names = (".".join(map(str, path)) for path, _ in leaves_of(space, ()))
    return any(f"{name}.".startswith(f"{word}.") for name in names)


def _options(entry: Entry) -> int:
    """The entries that a mask has for this part of an action."""
    space = entry.space
    if isinstance(space, spaces.MultiBinary):
        return 2 * int(np.prod(space.shape))
    return int(np.sum(getattr(space, "nvec", getattr(space, "n", 0))))


def _blank(space: Any) -> np.ndarray:
    """Floats keep all their digits until the adapter stores them."""
    blank = np.zeros(space.shape, np.float32 if space.dtype.kind == "f" else space.dtype)
    return blank + space.start if isinstance(space, spaces.MultiDiscrete) else blank
