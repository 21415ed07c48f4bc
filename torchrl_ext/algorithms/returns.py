"""Discounted sums over [envs, steps], none of which crosses the end of an episode."""

from __future__ import annotations

import torch
from torch import Tensor

from torchrl_ext.scan import scan


def advantages(
    reward: Tensor,
    value: Tensor,
    next_value: Tensor,
    terminated: Tensor,
    done: Tensor,
    gamma: float,
    gae_lambda: float,
) -> Tensor:
    """Generalised advantage estimates. A time limit bootstraps from `next_value`."""
    errors = reward + gamma * next_value.masked_fill(terminated, 0) - value
    return scan(errors.flip(-1), (~done).flip(-1) * (gamma * gae_lambda)).flip(-1)


def running_sums(reward: Tensor, done: Tensor, carried: Tensor, gamma: float = 1.0) -> Tensor:
    """The discounted sum of each episode's rewards so far. Updates `carried` for the next batch."""
    reward = torch.cat([reward[..., :1] + gamma * carried.unsqueeze(-1), reward[..., 1:]], -1)
    sums = scan(reward, (~done).roll(1, -1).expand_as(reward) * gamma)
    carried.copy_(sums[..., -1].masked_fill(done[..., -1], 0))
    return sums
