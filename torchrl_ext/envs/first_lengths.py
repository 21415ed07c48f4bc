"""Starts the first episodes part-way, so that the envs do not all time out at once."""

from __future__ import annotations

import torch
from torchrl.envs import EnvBase

from torchrl_ext.envs.unwrapping import innermost
from torchrl_ext.errors import UsageError


def randomize_first_lengths(env: EnvBase) -> None:
    """After a reset. An env's `age_episodes` takes the share of the limit that each has used up."""
    env = innermost(env)
    if not hasattr(type(env), "age_episodes"):
        raise no_time_limit(env)
    env.age_episodes(torch.rand(env.batch_size))


def no_time_limit(env: object) -> UsageError:
    return UsageError(
        f"env.random_first_lengths finds no time limit that it can move in {type(env).__name__}. "
        "Set it to false, or give a Gymnasium env env.kwargs.max_episode_steps."
    )
