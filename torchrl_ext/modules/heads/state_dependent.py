"""A Gaussian whose standard deviation depends on the state."""

from __future__ import annotations

import torch
from torch import Tensor

from torchrl_ext.config.model import ModelConfig
from torchrl_ext.modules.actions import Specs
from torchrl_ext.modules.heads.continuous import HALF_LOG_TAU, GaussianHead

MOST_CHANGE = 5.0  # Of the log standard deviation, from the learnt one that all states share.


class StateDependentHead(GaussianHead):
    """The actor gives the mean, and then what to add to the log standard deviation."""

    def __init__(self, specs: Specs, config: ModelConfig) -> None:
        super().__init__(specs, config)
        self.inputs = 2 * self.size

    def describe(self) -> str:
        return f"{super().describe()}, with a standard deviation for each state"

    def mode(self, outputs: Tensor) -> Tensor:
        return super().mode(outputs[:, : self.size])

    def sample(self, outputs: Tensor) -> Tensor:
        std = self._log_std(outputs).exp()
        return self.mode(outputs) + std * torch.randn_like(std)

    def log_prob(self, outputs: Tensor, sample: Tensor) -> Tensor:
        log_std = self._log_std(outputs)
        z_scores = (sample - self.mode(outputs)) * (-log_std).exp()
        return -(0.5 * z_scores.square() + log_std + HALF_LOG_TAU).sum(-1)

    def entropy(self, outputs: Tensor) -> Tensor:
        return (self._log_std(outputs) + (0.5 + HALF_LOG_TAU)).sum() / len(outputs)

    def _log_std(self, outputs: Tensor) -> Tensor:
        return self.learnt_log_std() + outputs[:, self.size :].clamp(-MOST_CHANGE, MOST_CHANGE)
