"""A Gaussian whose deviation depends on the state."""

from __future__ import annotations

import torch
from torch import Tensor

from torchrl_ext.config.model import ModelConfig
from torchrl_ext.modules.actions import Specs
from torchrl_ext.modules.heads.continuous import HALF_LOG_TAU, GaussianHead

MOST_CHANGE = 5.0  # Of the log deviation, from the learnt one that all states share.


class StateDependentHead(GaussianHead):
    """The actor gives the mean, and then what to add to the log deviation."""

    def __init__(self, specs: Specs, config: ModelConfig) -> None:
        super().__init__(specs, config)
        self.inputs = 2 * self.size

    def describe(self) -> str:
        return f"{super().describe()}, with a deviation for each state"

    def mode(self, outputs: Tensor) -> Tensor:
        return outputs[:, : self.size]

    def sample(self, outputs: Tensor) -> Tensor:
        deviation = self._log_std(outputs).exp()
        return self.mode(outputs) + deviation * torch.randn_like(deviation)

    def log_prob(self, outputs: Tensor, sample: Tensor) -> Tensor:
        log_std = self._log_std(outputs)
        deviations = (sample - self.mode(outputs)) * (-log_std).exp()
        return -(0.5 * deviations.square() + log_std + HALF_LOG_TAU).sum(-1)

    def entropy(self, outputs: Tensor) -> Tensor:
        return (self._log_std(outputs) + (0.5 + HALF_LOG_TAU)).sum() / len(outputs)

    def _log_std(self, outputs: Tensor) -> Tensor:
        return self.log_deviation() + outputs[:, self.size :].clamp(-MOST_CHANGE, MOST_CHANGE)
