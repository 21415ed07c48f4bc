"""Calls a Gymnasium env's `compute_reward` and `compute_terminated` on many goals."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from torchrl_ext.envs.spaces import Entry
from torchrl_ext.envs.state import layers
from torchrl_ext.errors import UsageError

ACHIEVED, DESIRED = "achieved_goal", "desired_goal"


def judge(
    simulator: Any, entries: Sequence[Entry], method: str, achieved: Any, desired: Any
) -> np.ndarray | None:
    """One number for each pair of goals. None if the simulator lacks the method.

    Args:
        simulator: An env in its wrappers. The outermost that has the method answers.
        entries: Its observations.
        method: The name of one that takes (achieved_goal, desired_goal, info).
        achieved: [pairs, ...], as a batch holds them.
        desired: Likewise.
    """
    owner = next((layer for layer in layers(simulator) if hasattr(layer, method)), None)
    if owner is None:
        return None
    function, by_name = getattr(owner, method), {entry.name: entry for entry in entries}
    achieved = _as_given(achieved, by_name.get(ACHIEVED))
    desired = _as_given(desired, by_name.get(DESIRED))
    try:
        return _for_each(function, achieved, desired)
    except NotImplementedError:  # As in the base class of Gymnasium-Robotics.
        return None
    except Exception as error:
        raise failed(method, error) from error


def failed(method: str, error: Exception) -> UsageError:
    return UsageError(
        f"algo.hindsight calls the env's {method}(achieved_goal, desired_goal, info) with an "
        f"empty info, for one number for each pair of goals. That raised {error!r}. Move what it "
        "needs into achieved_goal."
    )


def _as_given(goals: np.ndarray, entry: Entry | None) -> np.ndarray:
    """A copy in the dtype of their space, counted from its start."""
    if entry is None:
        return goals.copy()
    return (goals if entry.start is None else goals + entry.start).astype(entry.space.dtype)


def _for_each(function: Callable[..., Any], achieved: Any, desired: Any) -> np.ndarray:
    """In one call if that works. Many functions take a batch without an error, and mix its rows."""

    def singly(rows: Any) -> np.ndarray:
        results = [function(achieved[i].copy(), desired[i].copy(), {}) for i in rows]
        return np.array(results, np.float32).reshape(len(rows))

    count = len(achieved)
    if count > max(achieved.shape[1:], default=1):  # Or a result for each coordinate might fit.
        with suppress(Exception):
            together = np.asarray(function(achieved.copy(), desired.copy(), {}), np.float32)
            together = together.reshape(count)
            samples = np.array([0, count - 1, together.argmin(), together.argmax()])
            if np.allclose(together[samples], singly(samples)):
                return together
    return singly(range(count))
