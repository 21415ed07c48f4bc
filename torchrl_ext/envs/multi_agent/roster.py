"""The groups of an env's agents, and each group's data as those of a batch of single agents."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from gymnasium import spaces
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.envs import EnvBase

from torchrl_ext.devices import CPU, Device
from torchrl_ext.envs.adapter import SpacesEnv
from torchrl_ext.envs.spaces import Key, Path
from torchrl_ext.envs.unwrapping import innermost, transforms_of
from torchrl_ext.errors import UsageError

AGENT_ID, ACTION_MASK = "agent_id", "action_mask"
# What an env says of each agent, if they do not all act at every step of an episode.
IS_ACTING, IS_FIRST, IS_DONE, IS_TERMINATED = "is_acting", "is_first", "is_done", "is_terminated"
_OF_THE_ENV = {IS_FIRST: "is_init", IS_DONE: "done", IS_TERMINATED: "terminated"}


class Teaming(NamedTuple):
    """The `env` keys for several agents. `pool` is 0 without self-play."""

    groups: Mapping[str, list[str]] = {}
    agent_id: bool = False
    global_state: bool | str = False
    pool: int = 0


class Column(NamedTuple):
    """An observation in the env's TensorDict.

    Attributes:
        space: That of one agent, or of the global state.
        path: Where it lies in the observation that the env itself gives an agent. None if it is
            no part of that.
    """

    key: Key
    space: Any
    path: Path | None = None


class Members(NamedTuple):
    """Where a group's data lie. Each tensor is [envs, agents, ...].

    Attributes:
        observations: By dotted name.
        actions: The key of each of the action space's entries, in their order.
        flags: The keys of `IS_ACTING` and the like, or nothing.
    """

    agents: list[str]
    observations: dict[str, Column]
    action_space: Any
    actions: list[Key]
    reward: Key
    flags: dict[str, Key]


class GroupEnv(SpacesEnv):
    """Has the specs of a batch of one group's agents, and no simulator."""

    def _step(self, *_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError("It only describes a group of agents.")

    _reset = _set_seed = _step


class Group:
    """Agents that share a policy. To that, each agent of each env is a *row* of one batch.

    Args:
        name: The group's.
        members: Its agents.
        shared: What the critic sees of the whole env, by name.
        agent_id: Whether each agent observes its place in the group.

    Attributes:
        actions: For each key of a row's action, that of the env's.
    """

    def __init__(
        self, name: str, members: Members, shared: dict[str, Column], agent_id: bool
    ) -> None:
        self.name, self.agents, self.size = name, members.agents, len(members.agents)
        self.has_flags, self._flags = bool(members.flags), members.flags
        self._reward = members.reward
        own = members.observations
        if len(own) == 1:  # As for a single agent.
            own = {"observation": next(iter(own.values()))}
        self.paths = {name: each.path for name, each in own.items() if each.path is not None}
        parts = {name: each.space for name, each in (own | shared).items()}
        if agent_id and AGENT_ID in parts:
            raise UsageError(f"{name} observes an {AGENT_ID} already. Leave env.agent_id out.")
        if agent_id:
            parts[AGENT_ID] = spaces.Discrete(self.size)
        self._spaces = spaces.Dict(list(parts.items())), members.action_space
        like = self.env(1)
        keys = {entry.name: entry.key for entry in like.observation_entries}
        self._own = {keys[name]: each.key for name, each in own.items()}
        self._shared = {keys[name]: each.key for name, each in shared.items()}
        specs = {key: like.observation_spec[key] for key in keys.values()}
        self._forms = {key: (tuple(spec.shape[1:]), spec.dtype) for key, spec in specs.items()}
        self.actions = dict(zip((e.key for e in like.action_entries), members.actions, strict=True))

    def env(self, rows: int, device: Device = CPU) -> GroupEnv:
        return GroupEnv(rows, device, *self._spaces)

    def sources(self, keys: Iterable[Key]) -> list[Key]:
        """The env's keys that `observe` reads for these."""
        known = self._own | self._shared
        return [known[key] for key in keys if key in known]

    def observe(self, data: TensorDictBase, keys: Iterable[Key]) -> dict[Key, Tensor]:
        """From data of [envs] or [envs, steps], the observations of [rows] or [rows, steps]."""
        found = {}
        for key in keys:
            if key in self._own:
                values = data.get(self._own[key])
            elif key in self._shared:
                values = self._for_each(data, data.get(self._shared[key]))
            else:
                places = torch.arange(self.size, device=data.get(self.anchor).device)
                values = places.expand(*data.shape, self.size)
            shape, dtype = self._forms[key]
            found[key] = self.rows(data, values.reshape(*data.shape, self.size, *shape)).to(dtype)
        return found

    @property
    def anchor(self) -> Key:
        """The key of an observation that each step has."""
        return next(iter(self._own.values()))

    def rewards(self, data: TensorDictBase) -> Tensor:
        """After a step, as [*data.shape, agents]."""
        return data.get(self._reward).reshape(*data.shape, self.size).float()

    def flag(self, data: TensorDictBase, name: str) -> Tensor:
        """As rows. `IS_ACTING` needs a group that `has_flags`."""
        if self.has_flags:
            return self.rows(data, data.get(self._flags[name]) != 0)
        values = data.get(_OF_THE_ENV[name]).reshape(data.shape)
        return self.rows(data, self._for_each(data, values))

    def rows(self, data: TensorDictBase, values: Tensor) -> Tensor:
        """From [*data.shape, agents, ...]."""
        return values.movedim(data.ndim, 1).flatten(0, 1)

    def _for_each(self, data: TensorDictBase, values: Tensor) -> Tensor:
        return values.unsqueeze(data.ndim).expand(
            *data.shape, self.size, *values.shape[data.ndim :]
        )


class Roster:
    """An env's groups.

    Args:
        groups: The members of each, by its name.
        state: The env's global state, if it has one and that is asked for.
        teaming: The user's choices.
        takes_turns: Whether one agent acts at a step.

    Attributes:
        agents: Those of all groups, group after group.
    """

    def __init__(
        self,
        groups: dict[str, Members],
        state: Column | None,
        teaming: Teaming,
        takes_turns: bool = False,
    ) -> None:
        self.pool, self.takes_turns = teaming.pool, takes_turns
        self.agents = [agent for each in groups.values() for agent in each.agents]
        if self.pool and len(self.agents) != 2:
            raise UsageError(
                f"env.self_play is for a game of two players, and this env has {len(self.agents)}. "
                "Leave it out: each agent then plays the present policy of its group."
            )
        shared = _global_state(groups, state, teaming.global_state)
        self.groups = {
            name: Group(name, each, shared, teaming.agent_id) for name, each in groups.items()
        }

    def rewards(self, data: TensorDictBase) -> Tensor:
        """After a step, as [*data.shape, agents]."""
        return torch.cat([group.rewards(data) for group in self.groups.values()], -1)

    def by_group(self, values: Tensor) -> dict[str, Tensor]:
        """Splits a last dimension that counts all agents."""
        parts = values.split([group.size for group in self.groups.values()], -1)
        return dict(zip(self.groups, parts, strict=True))


class HasRoster:
    """An env's observation space, or one of its transforms."""

    roster: Roster


def roster_of(env: EnvBase) -> Roster | None:
    """None for an env of one agent."""
    holders = (*transforms_of(env), *vars(innermost(env)).get("spaces", ()))
    return next((each.roster for each in holders if isinstance(each, HasRoster)), None)


def stacked(space: Any, count: int) -> spaces.Space:
    """The space of so many arrays of this one."""
    shape = (count, *space.shape)
    if isinstance(space, spaces.Box):
        low, high = (np.broadcast_to(bound, shape) for bound in (space.low, space.high))
        return spaces.Box(low, high, shape, space.dtype.type)
    if isinstance(space, spaces.MultiBinary):
        return spaces.MultiBinary(shape)
    counts = space.n if isinstance(space, spaces.Discrete) else space.nvec
    counts, start = (np.broadcast_to(each, shape) for each in (counts, space.start))
    return spaces.MultiDiscrete(counts, space.dtype, start=start)


def _global_state(
    groups: dict[str, Members], state: Column | None, wanted: bool | str
) -> dict[str, Column]:
    """The actor sees no observation whose name begins with "critic."."""
    if not wanted:
        return {}
    if state is not None and wanted != "observations":
        return {"critic.state": state}
    if wanted == "state":
        raise UsageError("This env has no global state. Set env.global_state=observations.")
    found = {}
    for group, members in groups.items():
        for name, (key, space, _) in members.observations.items():
            if ACTION_MASK in name.split("."):
                continue
            if space.dtype == np.uint8 and len(space.shape) >= 2:
                raise UsageError(
                    f"env.global_state cannot join the agents' images ({group}.{name}) into one "
                    "input. Give the env a state(), or leave env.global_state out."
                )
            joined = stacked(space, len(members.agents))
            if not isinstance(joined, spaces.MultiDiscrete):
                joined = spaces.Box(-math.inf, math.inf, (math.prod(joined.shape or ()),))
            found[f"critic.{group}.{name}"] = Column(key, joined)
    return found
