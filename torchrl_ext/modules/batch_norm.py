"""Keeps the statistics of BatchNorm layers in the user's networks up to date.

Networks always run in eval mode, so that an update sees the policy that acted. So those statistics
move between iterations, as those of the observations do.
"""

from __future__ import annotations

from typing import Any

import torch
from tensordict import TensorDictBase
from torch import nn

from torchrl_ext.distributed.collectives import adopt_rank_zero
from torchrl_ext.distributed.ranks import Ranks

MOST_FRAMES = 4096


def running_norms(network: nn.Module) -> list[Any]:
    return [each for each in network.modules() if getattr(each, "track_running_stats", False)]


@torch.no_grad()
def refresh(agent: Any, batch: TensorDictBase, ranks: Ranks) -> None:
    """Pass a batch through the actor and the critic, with only those layers in train mode."""
    if batch.numel() < 2:
        return
    layers, stride = running_norms(agent), -(-batch.numel() // MOST_FRAMES)
    raw = agent.observations.read(batch)
    inputs = agent.preprocess({name: value.flatten(0, 1)[::stride] for name, value in raw.items()})
    try:
        for layer in layers:
            layer.training = True
        for network in (agent.actor, agent.critic):
            network(inputs, None)
    finally:
        for layer in layers:
            layer.training = False
    statistics = [tensor for each in layers for tensor in (each.running_mean, each.running_var)]
    adopt_rank_zero(ranks, list(map(ranks.average_, statistics)))
