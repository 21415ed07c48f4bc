"""Calls the env's `step` and `reset`, with an action from columns and results into columns."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np
from gymnasium import spaces

from torchrl_ext.envs.compiled.graph import build
from torchrl_ext.envs.compiled.graph.nodes import BOOL, FLOAT
from torchrl_ext.envs.compiled.graph.program import Column, Key
from torchrl_ext.envs.compiled.python import flow
from torchrl_ext.envs.compiled.python.dispatch import call
from torchrl_ext.envs.compiled.python.heap import fresh, known, lift
from torchrl_ext.envs.compiled.python.loops import with_items
from torchrl_ext.envs.compiled.python.objects import Array, Dict
from torchrl_ext.envs.compiled.python.values import storage
from torchrl_ext.envs.compiled.rules import casts
from torchrl_ext.envs.compiled.rules.draws import Seed
from torchrl_ext.envs.compiled.rules.written import boundary as written
from torchrl_ext.envs.compiled.state.layout import Writes
from torchrl_ext.envs.conversion import inexact_bounds
from torchrl_ext.envs.extras import ACTION_MASKS, OWN_REWARD
from torchrl_ext.envs.gym.masks import mask_method
from torchrl_ext.envs.gym.single import GymnasiumEnv
from torchrl_ext.envs.spaces import as_key, children

OUTCOME: dict[Key, Column] = {
    ("reward",): Column((1,), FLOAT),
    **{(name,): Column((1,), BOOL) for name in ("terminated", "truncated", "done")},
}


class Boundary:
    """It has the specs of an adapter around the one real env.

    Attributes:
        actions, observed: The columns of each.
    """

    def __init__(self, adapter: GymnasiumEnv) -> None:
        self._adapter = adapter
        self.actions = _columns(adapter.full_action_spec)
        self.observed = _columns(adapter.full_observation_spec)

    def step(self) -> Writes:
        result = call(call(getattr, self._env(), "step"), self._action(self._adapter.spaces[1], ()))
        observation, reward, terminated, truncated, info = _unpacked(result, 5)
        flags = [call(written.column, x, (1,), BOOL) for x in (terminated, truncated)]
        rewards = call(written.column, call(written.column, reward, (1,), float), (1,), FLOAT)
        outcome = dict(zip(OUTCOME, (rewards, *flags, call(operator.or_, *flags)), strict=True))
        return _writes(outcome | self._observations(observation, info, flags[0]))

    def start(self) -> Writes:
        """The first reset, which gets a seed as it does from `make_env`."""
        return self.reset(Seed())

    def reset(self, seed: Seed | None = None) -> Writes:
        result = call(call(getattr, self._env(), "reset"), seed=seed)
        observation, info = _unpacked(result, 2)
        return _writes(self._observations(observation, info, None))

    def _env(self) -> Any:
        return lift(self._adapter.envs[0])

    def _action(self, space: Any, path: tuple[Any, ...]) -> Any:
        if (parts := children(space)) is not None:
            table = Dict(dict)
            table.cells = {name: self._action(part, (*path, name)) for name, part in parts}
            return table if isinstance(space, spaces.Dict) else tuple(table.cells.values())
        entry = next(each for each in self._adapter.action_entries if each.path == path)
        shape, dtype = self.actions[entry.key]
        given = Array.of(build.read(entry.key, 0, math.prod(shape), dtype), dtype, shape)
        options = fresh((entry.start, tuple(inexact_bounds(space))))
        return call(
            written.decoded, given, space.dtype, *options, isinstance(space, spaces.Discrete)
        )

    def _observations(self, observation: Any, info: Any, terminated: Any) -> dict[Key, Any]:
        adapter, found = self._adapter, {}
        for entry in adapter.observation_entries:
            part = observation
            for name in entry.path:
                part = call(operator.getitem, part, name)
            found[entry.key] = call(
                written.column, part, *self.observed[entry.key], fresh(entry.start)
            )
        for name, shape in adapter.info_shapes.items():
            values, is_there = call(written.info_entry, info, name, tuple(name.split(".")), shape)
            found["info", name], found["has_info", name] = values, is_there
        if (masks := adapter.extras.get(ACTION_MASKS)) is not None:
            method = lift(mask_method(adapter.envs[0]))
            found[ACTION_MASKS,] = call(written.action_mask, method, terminated, masks.size)
        if (rewards := adapter.extras.get(OWN_REWARD)) is not None:
            reward = call(written.own_reward, lift(rewards.taps[0]))  # type: ignore[attr-defined]
            found[OWN_REWARD,] = call(np.float32, 0.0 if terminated is None else reward)
        return found


def _columns(spec: Any) -> dict[Key, Column]:
    return {
        as_key(key): Column(tuple(x.shape[1:]), np.dtype(str(x.dtype).removeprefix("torch.")))
        for key, x in spec.items(True, True)
    }


def _unpacked(result: Any, count: int) -> tuple[Any, ...]:
    def checked(items: tuple[Any, ...]) -> tuple[Any, ...]:
        return items if len(items) == count else flow.throw(ValueError, f"not {count} results")

    return with_items(result, checked)


def _writes(values: dict[Key, Any]) -> Writes:
    writes = []
    for key, value in values.items():
        merged = casts.by_value(flow.each(lambda each: casts.as_array(known(each)), value))
        writes.append((key, 0, build.cast(merged.read(), storage(merged.dtype))))
    return writes
