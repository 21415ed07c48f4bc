"""A PettingZoo env as one Gymnasium env, which observes and acts for all agents at once.

So it is batched, divided among workers, filmed and saved as any other. Its reward is the mean over
all possible agents. Each agent's own reward and flags are among its observations.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from torchrl_ext.devices import Device
from torchrl_ext.envs import infos
from torchrl_ext.envs.conversion import ActionEncoder, as_array, assemble, fitted, pick
from torchrl_ext.envs.gym.single import GymnasiumEnv
from torchrl_ext.envs.multi_agent.games import Report, game_of
from torchrl_ext.envs.multi_agent.grouping import group_agents
from torchrl_ext.envs.multi_agent.roster import (
    ACTION_MASK,
    IS_ACTING,
    IS_DONE,
    IS_FIRST,
    IS_TERMINATED,
    Column,
    HasRoster,
    Members,
    Roster,
    Teaming,
    stacked,
)
from torchrl_ext.envs.spaces import Entry, action_entries, leaves_of, observation_entries
from torchrl_ext.errors import UsageError

FLAGS = (IS_ACTING, IS_FIRST, IS_DONE, IS_TERMINATED)
REWARD = "last_reward"  # TorchRL would take an entry that is called "reward" for the env's.


class JointSpace(spaces.Dict, HasRoster):
    """Takes the roster to wherever the spaces go, such as from a worker to its learner."""


class _Arrays:
    """What the agents of one group have last observed, and how their actions are taken apart."""

    def __init__(self, agents: list[Any], env: Any, leave_out: Sequence[str], masks: bool) -> None:
        observed, acted = env.observation_space(agents[0]), env.action_space(agents[0])
        self.agents, self.action_space, count = agents, acted, len(agents)
        own = [word for word in leave_out if _has_entry(observed, word)]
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
            values, column = as_array(pick(report.observation, entry.path), what), self.seen[name]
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


class _Actions(Mapping[Any, Any]):
    """Each agent's action, which is taken apart only if it is asked for."""

    def __init__(self, owner: JointEnv, joint: Mapping[str, Any]) -> None:
        self._owner, self._joint = owner, joint

    def __getitem__(self, agent: Any) -> Any:
        name, arrays, place = self._owner.place_of(agent)
        return arrays.action(self._joint[name], place)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._owner.env.possible_agents)

    def __len__(self) -> int:
        return len(self._owner.env.possible_agents)


class JointEnv(gymnasium.Env[Any, Any]):
    """It resets the env once, to find out whether that has a state and masks in its infos.

    Args:
        env: A parallel or a turn-based one.
        teaming: The user's choices.
        info_keys: Entries of the agents' infos, of which its own info has the means.
        leave_out: Dotted names of entries of the agents' observations to drop.
        max_steps: Truncates all agents after so many steps.
    """

    observation_space: JointSpace

    def __init__(
        self,
        env: Any,
        teaming: Teaming,
        info_keys: infos.InfoKeys = (),
        leave_out: Sequence[str] = (),
        max_steps: int | None = None,
    ) -> None:
        self.env, self._game, self._max_steps = env, game_of(env), max_steps
        self.metadata, self._info_shapes = (
            getattr(env, "metadata", {}),
            infos.info_shapes(info_keys),
        )
        agents = _agents_by_name(env)
        own = {name: (env.observation_space(a), env.action_space(a)) for name, a in agents.items()}
        for word in leave_out:
            if not any(_has_entry(observed, word) for observed, _ in own.values()):
                raise UsageError(f"leave_out names {word!r}, which no agent observes.")
        masks = any(each.info and ACTION_MASK in each.info for each in self._game.reset(None))
        self._groups = {
            group: _Arrays([agents[name] for name in names], env, leave_out, masks)
            for group, names in group_agents(own, teaming.groups).items()
        }
        self._places = {
            agent: (group, arrays, place)
            for group, arrays in self._groups.items()
            for place, agent in enumerate(arrays.agents)
        }
        state = _state_space(env) if teaming.global_state in (True, "state") else None
        self._has_state = state is not None
        self._sees_all = bool(teaming.global_state) and state is None
        parts = [(name, arrays.space) for name, arrays in self._groups.items()]
        self.observation_space = JointSpace(parts if state is None else [*parts, ("state", state)])
        self.action_space = spaces.Dict([(n, x.joint_actions) for n, x in self._groups.items()])
        self._observed: dict[str, Any] = {name: x.values for name, x in self._groups.items()}
        self._teaming, self._state_space = teaming, state

    def roster(self) -> Roster:
        keys = {entry.path: entry.key for entry in observation_entries(self.observation_space)}
        actions, groups = action_entries(self.action_space), {}
        for group, arrays in self._groups.items():
            paths = {name: entry.path for name, entry in arrays.entries.items()}
            observations = {
                name: Column(keys[group, "observation", name], space, paths.get(name))
                for name, space in arrays.parts.items()
            }
            groups[group] = Members(
                list(map(str, arrays.agents)),
                observations,
                arrays.action_space,
                [entry.key for entry in actions if entry.path[0] == group],
                keys[group, REWARD],
                {name: keys[group, name] for name in FLAGS},
            )
        state = Column(keys["state",], self._state_space) if self._has_state else None
        return Roster(groups, state, self._teaming, self._game.takes_turns)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        self._steps, self._alive = 0, set[Any]()
        reports = [each._replace(reward=0) for each in self._game.reset(seed)]
        if not self._show(reports, is_reset=True):
            raise UsageError("After the env's reset no agent has to act. List some in its agents.")
        return self._observed, self._info(reports)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        reports, self._steps = self._game.step(_Actions(self, action)), self._steps + 1
        if self._steps == self._max_steps:
            everyone = [*reports, *self._game.waiting()]
            reports = [each._replace(truncated=not each.terminated) for each in everyone]
        goes_on = self._show(reports, is_reset=False)
        total = sum(arrays.values[REWARD].sum() for arrays in self._groups.values())
        truncated = not goes_on and any(each.truncated for each in reports)
        reward, terminated = float(total) / len(self._places), not (goes_on or truncated)
        return self._observed, reward, terminated, truncated, self._info(reports)

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        self.env.close()

    def inner_layers(self) -> Iterator[Any]:
        """PettingZoo's wrappers from the outside in, and then its env."""
        layer = self.env
        while hasattr(layer, "possible_agents"):
            yield layer
            layer = vars(layer).get("env", vars(layer).get("aec_env"))

    def place_of(self, agent: Any) -> tuple[str, _Arrays, int]:
        if agent not in self._places:
            raise UsageError(f"The env has an agent {agent!r} that its possible_agents lack.")
        return self._places[agent]

    def _show(self, reports: list[Report], is_reset: bool) -> bool:
        """Fill in the observation. Says whether any agent has to act."""
        goes_on = False
        for arrays in self._groups.values():
            arrays.begin_step(is_reset)
        if self._sees_all:
            for report in self._game.waiting():
                _, arrays, place = self.place_of(report.agent)
                if report.observation is not None:
                    arrays.see(place, report)
        for report in reports:
            agent, (_, arrays, place) = report.agent, self.place_of(report.agent)
            values, has_ended = arrays.values, report.terminated or report.truncated
            reward = as_array(report.reward, f"{agent} a reward")
            values[REWARD][place] += fitted(reward, (), 0, f"{agent} a reward")
            if report.observation is not None:
                arrays.see(place, report)
            elif not has_ended:
                raise UsageError(f"{agent} has to act, and the env gave it no observation.")
            if has_ended:
                values[IS_DONE][place], values[IS_TERMINATED][place] = 1, report.terminated
                self._alive.discard(agent)
            else:
                values[IS_ACTING][place], values[IS_FIRST][place] = 1, agent not in self._alive
                self._alive.add(agent)
                goes_on = True
        if self._has_state:
            self._observed["state"] = self.env.state()
        return goes_on

    def _info(self, reports: list[Report]) -> dict[str, Any]:
        means = {}
        for name, shape in self._info_shapes.items():
            found = (infos.look_up(each.info, name) for each in reports if each.info)
            values = (infos.read_one(name, each[0], shape) for each in found if each is not None)
            if given := [np.reshape(each, shape or ()) for each in values if each is not None]:
                means[name] = np.mean(given, 0)
        return means


def batch_jointly(
    envs: list[Any],
    teaming: Teaming,
    max_steps: int | None,
    device: Device,
    info_keys: infos.InfoKeys,
    leave_out: Sequence[str],
) -> GymnasiumEnv:
    joint = [JointEnv(env, teaming, info_keys, leave_out, max_steps) for env in envs]
    joint[0].observation_space.roster = joint[0].roster()
    return GymnasiumEnv(joint, device, info_keys)


def _agents_by_name(env: Any) -> dict[str, Any]:
    if not len(possible := getattr(env, "possible_agents", ())):
        raise UsageError(
            "This PettingZoo env has no possible_agents. List there every agent that can appear."
        )
    agents = {str(agent): agent for agent in possible}
    if len(agents) < len(possible):
        raise UsageError(f"Two of the env's possible_agents have the same name: {possible}.")
    if not all(
        callable(getattr(env, name, None)) for name in ("observation_space", "action_space")
    ):
        raise UsageError(
            "A PettingZoo env needs the methods observation_space(agent) and action_space(agent)."
        )
    return agents


def _state_space(env: Any) -> spaces.Space | None:
    try:
        state = env.state() if hasattr(env, "state") else None
    except NotImplementedError:
        return None
    if state is None:
        return None
    state = as_array(state, "a state()")
    if state.dtype == np.uint8:
        return spaces.Box(0, 255, state.shape, np.uint8)
    return spaces.Box(-np.inf, np.inf, state.shape)


def _has_entry(space: spaces.Space, word: str) -> bool:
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
