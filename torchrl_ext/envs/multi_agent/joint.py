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
from torchrl_ext.envs.conversion import as_array, fitted
from torchrl_ext.envs.gym.single import GymnasiumEnv
from torchrl_ext.envs.multi_agent.arrays import FLAGS, REWARD, GroupArrays, has_entry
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
)
from torchrl_ext.envs.spaces import action_entries, observation_entries
from torchrl_ext.errors import UsageError


class JointSpace(spaces.Dict, HasRoster):
    """Takes the roster to wherever the spaces go, such as from a worker to its learner."""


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
    """It resets the env once, as its spaces, its state and masks in its infos may need that.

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
        first = self._game.reset(int(np.random.randint(2**31)))  # Some need a seed the first time.
        agents = _agents_by_name(env)
        own = {name: (env.observation_space(a), env.action_space(a)) for name, a in agents.items()}
        for word in leave_out:
            if not any(has_entry(observed, word) for observed, _ in own.values()):
                raise UsageError(f"leave_out names {word!r}, which no agent observes.")
        masks = any(each.info and ACTION_MASK in each.info for each in first)
        self._groups = {
            group: GroupArrays([agents[name] for name in names], env, leave_out, masks)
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

    def place_of(self, agent: Any) -> tuple[str, GroupArrays, int]:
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
        # After a termination no value is needed, and some envs have no state any more.
        if self._has_state and not all(each.terminated for each in reports):
            self._observed["state"] = self._state()
        return goes_on

    def _state(self) -> Any:
        try:
            return self.env.state()
        except Exception as error:
            error.add_note("The env's state() failed. env.global_state=observations does without.")
            raise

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
    own = getattr(getattr(env, "unwrapped", env), "state", lambda: None)
    if not (hasattr(env, "state") and callable(own)):  # Some keep their own data under that name.
        return None
    try:
        state = env.state()
    except NotImplementedError:
        return None
    if state is None:
        return None
    state = as_array(state, "a state()")
    if state.dtype == np.uint8:
        return spaces.Box(0, 255, state.shape, np.uint8)
    return spaces.Box(-np.inf, np.inf, state.shape)
