"""PettingZoo's two interfaces, parallel and turn-based, as one."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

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
    takes_turns = False

    def reset(self, seed: int | None) -> list[Report]:
        result = self.env.reset(seed=seed)
        if not (isinstance(result, tuple) and len(result) == 2):
            raise _outdated("reset returns no (observations, infos)")
        self._acting: list[Any] = []
        return self._reports(result[0], {}, {}, {}, result[1])

    def step(self, actions: Mapping[Any, Any]) -> list[Report]:
        result = self.env.step({agent: actions[agent] for agent in self.env.agents})
        if len(result) != 5:
            raise _outdated(f"step returns {len(result)} values")
        return self._reports(*result)

    def _reports(self, *results: Any) -> list[Report]:
        """An agent that is dropped from `agents` without a flag has terminated."""
        observations, rewards, terminations, truncations, infos = results
        listed, reports = dict.fromkeys(self.env.agents), []
        for agent in dict.fromkeys([*self._acting, *listed, *rewards]):
            truncated = bool(truncations.get(agent))
            terminated = bool(terminations.get(agent)) or not (agent in listed or truncated)
            seen, info = observations.get(agent), (infos or {}).get(agent)
            reports.append(Report(agent, seen, rewards.get(agent, 0), terminated, truncated, info))
        self._acting = [each.agent for each in reports if not (each.terminated or each.truncated)]
        return reports


class TurnBasedGame(Game):
    """A step is one agent's move. The steps with which agents leave are not counted."""

    takes_turns = True

    def reset(self, seed: int | None) -> list[Report]:
        self.env.reset(seed=seed)
        return self._reports()

    def step(self, actions: Mapping[Any, Any]) -> list[Report]:
        self.env.step(actions[self.env.agent_selection])
        return self._reports()

    def waiting(self) -> Iterator[Report]:
        env = self.env
        for agent in env.agents:
            if agent != env.agent_selection:
                earned, flags = env._cumulative_rewards[agent], (env.terminations, env.truncations)
                terminated, truncated = (bool(each[agent]) for each in flags)
                seen, info = env.observe(agent), env.infos[agent]
                yield Report(agent, seen, earned, terminated, truncated, info)

    def _reports(self) -> list[Report]:
        env, reports, left = self.env, [], set()
        while env.agents:
            agent = env.agent_selection
            seen, reward, terminated, truncated, info = env.last()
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
