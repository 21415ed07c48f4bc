"""Stochastic MLP policies, made of TorchRL's stock modules."""

from __future__ import annotations

import torch
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import nn
from torchrl.modules import MLP, ProbabilisticActor, TanhNormal

HIDDEN = [64, 64]
WIDE_HIDDEN = [512, 256, 128]


def mlp(inputs: int, outputs: int, hidden: list[int]) -> nn.Module:
    return MLP(inputs, outputs, num_cells=hidden, activation_class=nn.Tanh)


def discrete_policy(obs_size: int = 4, actions: int = 2) -> ProbabilisticActor:
    return ProbabilisticActor(
        TensorDictModule(mlp(obs_size, actions, HIDDEN), ["observation"], ["logits"]),
        in_keys=["logits"],
        distribution_class=torch.distributions.Categorical,
        return_log_prob=True,
    )


def continuous_policy(
    obs_size: int = 3, actions: int = 1, hidden: list[int] = HIDDEN
) -> ProbabilisticActor:
    network = nn.Sequential(mlp(obs_size, 2 * actions, hidden), NormalParamExtractor())
    return ProbabilisticActor(
        TensorDictModule(network, ["observation"], ["loc", "scale"]),
        in_keys=["loc", "scale"],
        distribution_class=TanhNormal,
        return_log_prob=True,
    )


def wide_policy() -> ProbabilisticActor:
    """A robot-sized policy, for the `wide` env."""
    return continuous_policy(48, 12, WIDE_HIDDEN)
