"""Reads `action_masks()`, the method by which an env tells MaskablePPO its legal actions."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv

from torchrl_ext.envs.conversion import as_array
from torchrl_ext.envs.extras import Extra
from torchrl_ext.envs.spaces import Entry
from torchrl_ext.envs.state import layers
from torchrl_ext.errors import UsageError

METHOD = "action_masks"
LAYOUT = (
    "one entry for each option: n for Discrete(n), sum(nvec) for MultiDiscrete, and two for each "
    "bit of a MultiBinary"
)

Ask = Callable[[list[int]], Iterable[Any]]  # Gives the masks of the envs at these indices.


class Masks(Extra):
    """An env that has terminated is not asked, as MaskablePPO never asks it. It allows all.

    Args:
        size: The entries of one env's mask.
        ask: Calls the envs' methods.
        same_step: Whether an env that ends has been reset by the time that its step returns.
    """

    def __init__(self, size: int, ask: Ask, same_step: bool) -> None:
        super().__init__(size, torch.bool)
        self._ask, self._same_step = ask, same_step
        self._finals: dict[int, np.ndarray] = {}

    def keep_final(self, index: int) -> None:
        """Inside a step, for an env that is truncated and is about to be reset."""
        (self._finals[index],) = map(self._checked, self._ask([index]))

    def after_step(self, column: np.ndarray, terminated: Any, truncated: Any) -> None:
        column[:] = True
        self.after_reset(column, ~(terminated | truncated) if self._same_step else ~terminated)
        while self._finals:
            index, mask = self._finals.popitem()
            column[index] = mask

    def after_reset(self, column: np.ndarray, rows: np.ndarray) -> None:
        indices = np.flatnonzero(rows).tolist()
        for index, mask in zip(indices, self._ask(indices), strict=True):
            column[index] = self._checked(mask)

    def _checked(self, given: Any) -> np.ndarray:
        mask = as_array(given, "a mask from action_masks()")
        if mask.size != self.size:
            raise UsageError(
                f"The env's action_masks() gives {mask.size} entries, and its actions have "
                f"{self.size} options in all. Return {LAYOUT}. To train without a mask, set "
                "model.action_mask=null."
            )
        return mask.reshape(-1) != 0


def find_masks(actions: list[Entry], ask: Ask | None, same_step: bool = False) -> Masks | None:
    """None unless the envs have the method, and discrete actions."""
    size = sum(_options(entry.space) for entry in actions)
    return Masks(size, ask, same_step) if ask is not None and size else None


def ask_singles(envs: list[Any]) -> Ask | None:
    methods: list[Any] = list(map(mask_method, envs))
    if not any(methods):
        return None
    if not all(methods):
        raise UsageError("Only some of the envs have action_masks(). Give it to all, or to none.")
    return lambda indices: (methods[i]() for i in indices)


def ask_vector(env: Any) -> Ask | None:
    """The vector env's own method, which gives a row for each env, or else that of each env."""
    base = env.unwrapped
    if (method := mask_method(env)) is not None:
        return partial(_ask_for_rows, method, env.num_envs)
    if isinstance(base, AsyncVectorEnv):
        return partial(_ask_workers, base) if any(base.call("has_wrapper_attr", METHOD)) else None
    return ask_singles(getattr(base, "envs", []))


def _ask_for_rows(method: Callable[[], Any], count: int, indices: list[int]) -> list[Any]:
    masks = as_array(method(), "masks from action_masks()")
    if masks.shape[:1] != (count,):
        raise UsageError(
            f"The vector env's action_masks() gives the shape {masks.shape}. Return a row for each "
            f"of its {count} envs."
        )
    return list(masks[indices])


def _ask_workers(env: Any, indices: list[int]) -> list[Any]:
    """As `env.call`, which would ask every env."""
    for i in indices:
        env.parent_pipes[i].send(("_call", (METHOD, (), {})))
    replies = {i: env.parent_pipes[i].recv() for i in indices}
    env._raise_if_errors([i not in replies or replies[i][1] for i in range(env.num_envs)])
    return [mask for mask, _ in replies.values()]


def mask_method(env: Any) -> Callable[[], Any] | None:
    """That of the outermost layer which has one. A property may not work before a reset."""
    for layer in layers(env):
        is_property = isinstance(inspect.getattr_static(layer, METHOD, None), property)
        if not is_property and callable(getattr(layer, METHOD, None)):
            return getattr(layer, METHOD)
    return None


def _options(space: Any) -> int:
    if isinstance(space, spaces.Discrete):
        return int(space.n)
    if isinstance(space, spaces.MultiDiscrete):
        return int(space.nvec.sum())
    return 2 * int(np.prod(space.shape)) if isinstance(space, spaces.MultiBinary) else 0
