"""PettingZoo's two interfaces, parallel and turn-based, as one."""

from __future__ import annotations

import copy
import math
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from torchrl_ext.errors import UsageError


class Report(NamedTuple):
    """What one agent learns from a reset or a step. An agent that has just left may see nothing."""

    agent: Any
    observation: Any
    reward: Any
    terminated: bool
    truncated: bool
    info: Any


def is_pettingzoo(env: Any) -> bool:
    """By its surface, as its wrappers and the users' own classes do not all share a base."""
    return hasattr(env, "possible_agents") or any(
        kind.__module__.startswith("pettingzoo.") for kind in type(env).__mro__
    )


class Game:
    """Reports on each agent that has to act next, or whose episode has ended.

    A report has all that the agent has earned since its last.
    """

    takes_turns: bool

    def __init__(self, env: Any) -> None:
        self.env = env

    def reset(self, seed: int | None) -> list[Report]:
        raise NotImplementedError

    def step(self, actions: Mapping[Any, Any]) -> list[Report]:
        """It is given an action for every possible agent."""
        raise NotImplementedError

    def waiting(self) -> Iterator[Report]:
        """The agents that wait for their turn, with what they have earned so far."""
        return iter(())


class ParallelGame(Game):
    """Some envs pay agents that have left, as with a team's reward at the end.

    Once this one has done so, the last report of an agent that leaves is held back until it returns
    or the episode ends, and takes in those rewards. So they count for its last action.
    """

    takes_turns = False
    _pays_late = False

    def reset(self, seed: int | None) -> list[Report]:
        result = self.env.reset(seed=seed)
        if not (isinstance(result, tuple) and len(result) == 2):
            raise _outdated("reset returns no (observations, infos)")
        self._acting: list[Any] = []
        self._left: set[Any] = set()
        self._held: dict[Any, Report] = {}
        return self._reports(result[0], {}, {}, {}, result[1])

    def step(self, actions: Mapping[Any, Any]) -> list[Report]:
        result = self.env.step({agent: actions[agent] for agent in self.env.agents})
        if len(result) != 5:
            raise _outdated(f"step returns {len(result)} values")
        return self._reports(*result)

    def waiting(self) -> Iterator[Report]:
        return iter(self._held.values())

    def _reports(self, *results: Any) -> list[Report]:
        """An agent that is dropped from `agents` without a flag has terminated."""
        observations, rewards, terminations, truncations, infos = results
        listed, reports = dict.fromkeys(self.env.agents), []
        for agent in dict.fromkeys([*self._acting, *listed, *rewards]):
            truncated = bool(truncations.get(agent))
            terminated = bool(terminations.get(agent)) or not (agent in listed or truncated)
            seen, info = observations.get(agent), (infos or {}).get(agent)
            reports.append(Report(agent, seen, rewards.get(agent, 0), terminated, truncated, info))
        before = set(self._acting)
        self._acting = [each.agent for each in reports if not (each.terminated or each.truncated)]
        acting = set(self._acting)
        gone = self._left - before - acting
        self._left |= before - acting
        self._pays_late |= any(np.any(each.reward) for each in reports if each.agent in gone)
        return self._hold_back(reports, before - acting) if self._pays_late else reports

    def _hold_back(self, reports: list[Report], leaving: set[Any]) -> list[Report]:
        due = []
        for report in reports:
            held = self._held.get(report.agent)
            if report.agent in leaving:
                self._held[report.agent] = copy.deepcopy(report)  # The env may reuse its arrays.
            elif held is None:
                due.append(report)
            elif report.agent in self._acting:
                due += [self._held.pop(report.agent), report]
            else:
                self._held[report.agent] = held._replace(reward=held.reward + report.reward)
        if not self._acting:
            due, self._held = [*due, *self._held.values()], {}
        return due


class TurnBasedGame(Game):
    """A step is one agent's move. The steps with which agents leave are not counted."""

    takes_turns = True

    def reset(self, seed: int | None) -> list[Report]:
        self.env.reset(seed=seed)
        self._paid: dict[Any, Any] = defaultdict(
            float
        )  # By `rewards`, since each one's last report.
        return self._reports(is_reset=True)

    def step(self, actions: Mapping[Any, Any]) -> list[Report]:
        self.env.step(actions[self.env.agent_selection])
        for agent, reward in getattr(self.env, "rewards", {}).items():
            self._paid[agent] += reward
        return self._reports()

    def waiting(self) -> Iterator[Report]:
        env = self.env
        for agent in env.agents:
            if agent != env.agent_selection:
                earned, flags = env._cumulative_rewards[agent], (env.terminations, env.truncations)
                terminated, truncated = (bool(each[agent]) for each in flags)
                seen, info = env.observe(agent), env.infos[agent]
                yield Report(agent, seen, earned, terminated, truncated, info)

    def _compare(self, agent: Any, reward: Any) -> None:
        """An env gives each reward twice. If the two differ, one of them is a fault of the env."""
        paid = self._paid.pop(agent, 0)
        if np.size(reward) == 1 and not math.isclose(
            np.sum(paid), np.sum(reward), rel_tol=1e-4, abs_tol=1e-4
        ):
            warnings.warn(
                "torchrl_ext: the reward of this env's last() is not the sum of its `rewards` "
                "for the moves since the agent's last. Training takes that of last(). If that is "
                "wrong, zero _cumulative_rewards[agent] at its move, and accumulate once a move.",
                stacklevel=1,
            )

    def _reports(self, is_reset: bool = False) -> list[Report]:
        env, reports, left = self.env, [], set()
        while env.agents:
            agent = env.agent_selection
            seen, reward, terminated, truncated, info = env.last()
            if not is_reset:
                self._compare(agent, reward)
            reports.append(Report(agent, seen, reward, bool(terminated), bool(truncated), info))
            if not (terminated or truncated):
                break
            if agent in left:
                raise UsageError(
                    f"{agent} has ended, and is still selected after step(None). There, the env "
                    "has to remove it from its agents, as self._was_dead_step(action) does."
                )
            left.add(agent)
            env.step(None)
        return reports


def game_of(env: Any) -> Game:
    return TurnBasedGame(env) if hasattr(env, "agent_iter") else ParallelGame(env)


def _outdated(symptom: str) -> UsageError:
    return UsageError(
        f"This env follows an old PettingZoo API: its {symptom}. In the present one, reset returns "
        "(observations, infos), and step (observations, rewards, terminations, truncations, infos)."
    )
