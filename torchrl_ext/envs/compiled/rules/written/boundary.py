"""What `make_env`'s adapter does around a step and a reset, written for the compiler to read."""

from __future__ import annotations

from typing import Any

import numpy as np


def decoded(given: Any, dtype: Any, start: Any, bounds: Any, is_discrete: bool) -> Any:
    """One array of an action, in the dtype of its space."""
    values = np.asarray(given if start is None else given + start).astype(dtype)
    for rounded, exact in bounds:
        values = np.where(given == rounded, exact, values)
    return values[()] if is_discrete else values


def column(values: Any, shape: tuple[int, ...], dtype: Any, start: Any = None) -> Any:
    """An observation, a reward or a flag. The adapter raises whatever this does."""
    values = np.asarray(values)
    if values.shape != shape and not (values.size == 1 and np.prod(shape) == 1):
        raise ValueError
    if start is not None:
        values = values - start
    if values.dtype.kind == "f" and np.dtype(dtype).kind in "iu" and np.any(values % 1 != 0):
        raise ValueError
    return np.asarray(values).astype(dtype).reshape(shape)


def info_entry(info: Any, name: str, parts: tuple[str, ...], shape: Any) -> tuple[Any, Any]:
    """Its values, and whether it has any."""
    nothing = np.zeros(shape or (1,), np.float32), False
    if info is None:
        return nothing
    for part in (name,) if name in info else parts:
        if not isinstance(info, dict) or part not in info:
            return nothing
        info = info[part]
    if info is None or (shape is None and isinstance(info, (str, dict))):
        return nothing
    values = np.asarray(info, np.float32)
    is_finite = np.isfinite(info if isinstance(info, (int, float)) else values)
    if shape is None:
        count = int(np.sum(is_finite))
        mean = np.sum(np.where(is_finite, values, 0)) / max(count, 1)
        return np.reshape(mean, 1), count > 0
    return (values.reshape(shape or (1,)), True) if np.all(is_finite) else nothing


def action_mask(method: Any, terminated: Any, size: int) -> Any:
    return np.ones(size, bool) if terminated else np.reshape(method(), size) != 0


def own_reward(tap: Any) -> Any:
    reward, tap.tapped_reward = tap.tapped_reward, 0.0
    return reward


def age(limits: Any, share: float) -> None:
    for limit in limits:
        limit._elapsed_steps = int(share * limit._max_episode_steps)


def load(is_meant: bool, function: Any, args: Any) -> None:
    if is_meant:
        function(*args)
