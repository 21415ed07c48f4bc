"""Observations that only the trainer asks an env for, and that no network sees."""

from __future__ import annotations

from typing import Any

import torch
from torchrl.data import Categorical, TensorSpec, Unbounded
from torchrl.envs import EnvBase

from torchrl_ext.envs.unwrapping import nested_envs

# No env would give an observation one of these names.
ACTION_MASKS = "action_masks()"  # What the env's method of that name returns.
OWN_REWARD = "torchrl_ext_reward"  # The reward before any wrapper scales or clips it.
OWN_DONE = "torchrl_ext_done"  # The end of a whole game, where a wrapper ends each life.
EXTRAS = (ACTION_MASKS, OWN_REWARD, OWN_DONE)


class Extra:
    """Fills in an adapter's column of `size` values for each env."""

    def __init__(self, size: int, dtype: torch.dtype) -> None:
        self.size, self.dtype = size, dtype

    def spec(self, num_envs: int, device: torch.device) -> TensorSpec:
        if self.dtype is torch.bool:
            return Categorical(2, (num_envs, self.size), device, self.dtype)
        return Unbounded((num_envs, self.size), device, self.dtype)

    def after_step(self, column: Any, terminated: Any, truncated: Any) -> None:
        """Every env has stepped."""

    def after_reset(self, column: Any, rows: Any) -> None:
        """The envs in this boolean mask have begun an episode."""

    def before_seeding(self) -> None:
        """The envs' next resets will have seeds, and so have to begin anew."""


def refresh_specs(env: EnvBase) -> None:
    """After an extra has come or gone. Each `TransformedEnv` keeps the specs that it has made."""
    for each in nested_envs(env)[:-1]:
        each.empty_cache()


def out_of_reach(scaler: str, where: str) -> str:
    return (
        f"episode_return and eval_return are of scaled rewards, as {scaler} lies {where}, where "
        "the env's own cannot be read. Apply it last, to the whole batch of envs."
    )


def left_out(shaper: str, scaler: str) -> str:
    return (
        f"episode_return and eval_return are of the rewards before {scaler} scales them, and so "
        f"leave out what {shaper} does after it. For that to count, apply it first."
    )


def one_life(cause: str) -> str:
    return (
        f"{cause} ends an episode when a life is lost, so episode_return and eval_return are of "
        "one life, and not of a whole game. Evaluate without it for a game's score."
    )
