"""Plays with random actions, and compares all that the env returns with its spaces."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator
from typing import Any

import gymnasium

from torchrl_ext.envs.gym.single import GymnasiumEnv
from torchrl_ext.envs.spaces import Entry
from torchrl_ext.envs.spec_check import check_specs
from torchrl_ext.envs.unwrapping import innermost
from torchrl_ext.training.env_check import values
from torchrl_ext.training.env_check.findings import Finding, Level, describe_error
from torchrl_ext.training.env_check.player import Outcome, Player, Subject, dotted
from torchrl_ext.training.env_check.values import Misfit

STEPS, SECONDS = 500, 10.0  # It stops at whichever comes first.
MANY_EPISODES = 20


class RandomPlay:
    """The checks "spaces" and "episodes".

    Attributes:
        has_crashed: Whether the env raised an exception, so that no further check can run.
    """

    def __init__(self, player: Player, subject: Subject) -> None:
        self._player, self._subject = player, subject
        self._found: dict[tuple[str, str], Finding] = {}
        self._steps = 0
        self._ends: list[list[int]] = [[] for _ in range(player.num_envs)]
        self.has_crashed = False
        env, base = player.env, innermost(player.env)
        self._specs: dict[str, Any] = {}
        self._entries: dict[str, Entry] = {}
        if isinstance(base, GymnasiumEnv):  # The adapter casts, so this looks beneath it.
            base.envs = [_Watched(each, base.observation_entries, self) for each in base.envs]
        if base is not env or not isinstance(base, GymnasiumEnv):
            for spec in (env.full_observation_spec, env.full_reward_spec):
                self._specs |= {dotted(key): leaf for key, leaf in spec.items(True, True)}
            self._entries = {dotted(x.key): x for x in vars(env).get("observation_entries", ())}

    def run(self) -> Iterator[Finding]:
        try:
            self._play()
        except Exception as error:
            self.has_crashed = True
            yield from self._found.values()
            yield Finding("running", Level.FAILED, f"{self._when()}: {describe_error(error)}")
            return
        yield from self._found.values()
        if not self._found:
            text = f"All values fit, in {self._steps} random steps of {self._player.num_envs} envs."
            yield Finding("spaces", Level.OK, text)
        yield self._episodes()

    def note(self, misfits: Iterable[Misfit], is_reset: bool = False) -> None:
        when = "In a reset" if is_reset else self._when()
        for what, kind, text, level in misfits:
            self._found.setdefault((what, kind), Finding("spaces", level, f"{when}, {what} {text}"))

    def _when(self) -> str:
        return f"In step {self._steps}" if self._steps else "In the first reset"

    def _play(self) -> None:
        player, subject = self._player, self._subject
        check_specs(player.env)
        self.note(self._misfits(player.start(subject.config.seed)))
        deadline = time.monotonic() + SECONDS
        while self._steps < STEPS and time.monotonic() < deadline:
            self._steps += 1
            if player.actions.allows_nothing(player.carry).any():
                text = "allows no action. Allow at least one, or end the episode before."
                self.note([Misfit("the action mask", "empty", text)])
            self.note(self._misfits(player.step()))
            if player.ended.any():
                self.note(self._misfits(player.observed()), is_reset=True)
                subject.ends_apart |= not player.ended.all()
            for row in player.ended.nonzero().flatten().tolist():
                self._ends[row].append(self._steps)
        subject.steps = max(5, self._steps // 5)

    def _misfits(self, outcome: Outcome) -> Iterator[Misfit]:
        for name, spec in self._specs.items():
            if name in outcome and spec is not None:
                yield from values.of_tensor(name, outcome[name], spec, self._entries.get(name))

    def _episodes(self) -> Finding:
        ends = [each for each in self._ends if each]
        if not ends:
            text = (
                f"None ended in {self._steps} steps. If the env has no time limit, give it one, "
                "as with env.kwargs.max_episode_steps for a Gymnasium env."
            )
            return Finding("episodes", Level.INFO, text)
        count = sum(map(len, ends))
        # The steps after each env's first episode are as many as its later episodes.
        end_at_once = all(self._steps - each[0] == len(each) - 1 for each in ends)
        began_longer = all(each[0] > 1 for each in ends)
        if end_at_once and began_longer and count - len(ends) >= MANY_EPISODES:
            text = (
                "After an env's first episode, each one ends in its first step. Make the reset "
                "restore all that ends an episode, such as the step counter."
            )
            return Finding("episodes", Level.FAILED, text)
        length = sum(each[-1] for each in ends) / count
        return Finding(
            "episodes", Level.OK, f"{count:,} ended, after {length:.1f} steps on average."
        )


class _Watched(gymnasium.Wrapper):
    """Passes everything on as it is. The adapter names results of the wrong length."""

    def __init__(self, env: Any, entries: list[Entry], play: RandomPlay) -> None:
        super().__init__(env)
        self._entries, self._play = entries, play

    def reset(self, **arguments: Any) -> Any:
        result = self.env.reset(**arguments)
        if isinstance(result, tuple | list) and len(result) == 2 and isinstance(result[1], dict):
            self._play.note(self._misfits(result[0]), is_reset=True)
        return result

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        if not isinstance(result, tuple | list):
            raise TypeError(
                f"step returns {result!r}, not (observation, reward, terminated, truncated, info)."
            )
        if len(result) == 5:
            self._play.note(self._misfits(result[0]))
            self._play.note(values.of_gymnasium_step(*result[1:4]))
        return result

    def _misfits(self, observation: Any) -> Iterator[Misfit]:
        return values.of_gymnasium_observation(observation, self.observation_space, self._entries)
