"""Reads the reward beneath wrappers that scale it, and the end of a game beneath its lives."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium import vector, wrappers

from torchrl_ext.envs.adapter import Adapter
from torchrl_ext.envs.extras import (
    OWN_DONE,
    OWN_REWARD,
    Extra,
    left_out,
    one_life,
    out_of_reach,
)
from torchrl_ext.envs.state import layers

# By name, as Stable-Baselines3 and CleanRL have copies of their own.
SCALERS = ("NormalizeReward", "ClipReward", "ClipRewardEnv")
LIVES = "EpisodicLifeEnv"
# Around a scaler, these count as part of the scaling, like the clipping in CleanRL.
_FUNCTIONS = (wrappers.TransformReward, wrappers.vector.TransformReward)
_SHAPERS = (gymnasium.RewardWrapper, vector.VectorRewardWrapper)


def track(adapter: Adapter, envs: list[Any], around: Any = None) -> list[str]:
    """As `Adapter.track_own_returns`.

    Args:
        adapter: Gets the extras.
        envs: Its single envs, if they lie in this process. Items may be replaced.
        around: Its vector env, if any.
    """
    if OWN_REWARD in adapter.extras or OWN_DONE in adapter.extras:
        return []
    outer = [] if around is None else list(layers(around))
    stacks = [[*outer, *layers(env)] for env in envs] or [outer]
    problems = [problem for stack in stacks for problem in _problems(stack)]
    has_lives = any(_innermost(layers(env), LIVES) for env in envs)
    if has_lives:
        adapter.set_extra(OWN_DONE, _Games(envs))
    if any(_innermost(layers(env), *SCALERS) for env in envs):
        adapter.set_extra(OWN_REWARD, _Rewards(_taps(envs, *SCALERS), has_lives))
    elif (scaler := _innermost(outer, *SCALERS)) is not None:
        scaler.env = tap = _VectorTap(scaler.env)
        adapter.set_extra(OWN_REWARD, _VectorRewards(tap))
    return list(dict.fromkeys(problems))


def unreachable(printed: str, where: str) -> list[str]:
    """For an env that shows only how it prints, as "<ClipReward<TimeLimit<...>>>"."""
    names = re.findall(r"<(\w+)(?=[<,])", printed)
    problems = [out_of_reach(name, where) for name in names if name in SCALERS][-1:]
    return [*problems, one_life(f"{LIVES} {where}")] if LIVES in names else problems


def _problems(stack: list[Any]) -> Iterable[str]:
    if (scaler := _innermost(stack, *SCALERS)) is not None:
        for layer in stack[: stack.index(scaler)]:
            is_scaling = isinstance(layer, _FUNCTIONS) or _innermost([layer], *SCALERS)
            if isinstance(layer, _SHAPERS) and not is_scaling:
                yield left_out(type(layer).__name__, type(scaler).__name__)
    if any(vars(layer).get("terminal_on_life_loss") for layer in stack):
        yield one_life("terminal_on_life_loss")  # Its reset begins a new game.


def _innermost(stack: Iterable[Any], *names: str) -> Any:
    found = [x for x in stack if any(kind.__name__ in names for kind in type(x).__mro__)]
    return found[-1] if found else None


class _Tap(gymnasium.Wrapper):
    """Sums up its steps, as a wrapper around it may take several for one of its own."""

    tapped_reward, tapped_end = 0.0, False

    def step(self, action: Any) -> Any:
        _, reward, terminated, truncated, _ = result = self.env.step(action)
        self.tapped_reward += np.asarray(reward).item()
        self.tapped_end |= bool(terminated or truncated)
        return result


def _taps(envs: list[Any], *names: str) -> list[_Tap]:
    """One beneath each env's innermost wrapper of these names, or else around the env."""
    taps = []
    for i, env in enumerate(envs):
        wrapper = _innermost(layers(env), *names)
        if wrapper is None:
            envs[i] = tap = _Tap(env)
        else:
            wrapper.env = tap = _Tap(wrapper.env)
        taps.append(tap)
    return taps


class _Rewards(Extra):
    def __init__(self, taps: list[_Tap], has_lives: bool) -> None:
        super().__init__(1, torch.float32)
        self.taps, self._has_lives = taps, has_lives

    def after_step(self, column: np.ndarray, terminated: Any, truncated: Any) -> None:
        for i, tap in enumerate(self.taps):
            column[i], tap.tapped_reward = tap.tapped_reward, 0.0

    def after_reset(self, column: np.ndarray, rows: np.ndarray) -> None:
        """Steps that a wrapper takes in a reset count only between two lives of a game."""
        if not self._has_lives:
            for i in np.flatnonzero(rows):
                self.taps[i].tapped_reward = 0.0

    def before_seeding(self) -> None:
        for tap in self.taps:
            tap.tapped_reward = 0.0


class _Games(Extra):
    def __init__(self, envs: list[Any]) -> None:
        super().__init__(1, torch.bool)
        self._wrappers = [_innermost(layers(env), LIVES) for env in envs]
        self._taps = _taps(envs, LIVES)

    def after_step(self, column: np.ndarray, terminated: Any, truncated: Any) -> None:
        for i, tap in enumerate(self._taps):
            column[i], tap.tapped_end = tap.tapped_end, False

    def before_seeding(self) -> None:
        """The wrapper would go on with the game that an earlier evaluation left unfinished."""
        for wrapper in filter(None, self._wrappers):
            wrapper.was_real_done = True
        for tap in self._taps:
            tap.tapped_end = False


class _VectorTap(vector.VectorWrapper):
    def step(self, actions: Any) -> Any:
        result = self.env.step(actions)
        self.tapped_rewards = np.array(result[1])  # ClipReward writes into its argument.
        return result


class _VectorRewards(Extra):
    def __init__(self, tap: _VectorTap) -> None:
        super().__init__(1, torch.float32)
        self._tap = tap

    def after_step(self, column: np.ndarray, terminated: Any, truncated: Any) -> None:
        column[:] = self._tap.tapped_rewards.reshape(-1, 1)
