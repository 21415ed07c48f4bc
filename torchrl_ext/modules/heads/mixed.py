"""A distribution over continuous and discrete actions at once."""

from __future__ import annotations

import torch
from torch import Tensor

from torchrl_ext.modules.actions import Actions
from torchrl_ext.modules.heads.base import Head
from torchrl_ext.modules.heads.continuous import GaussianHead
from torchrl_ext.modules.heads.discrete import CategoricalHead


class MixedHead(Head):
    """Both side by side. A sample holds the discrete actions last, as floats."""

    def __init__(self, continuous: GaussianHead, discrete: CategoricalHead) -> None:
        super().__init__()
        self.continuous, self.discrete = continuous, discrete
        self.inputs, self.counts = continuous.inputs + discrete.inputs, discrete.counts

    def describe(self) -> str:
        return f"{self.continuous.describe()}, and {self.discrete.describe()}"

    def sample(self, outputs: Tensor) -> Tensor:
        mean, logits = self._outputs(outputs)
        return torch.cat([self.continuous.sample(mean), self.discrete.sample(logits).float()], -1)

    def mode(self, outputs: Tensor) -> Tensor:
        mean, logits = self._outputs(outputs)
        return torch.cat([self.continuous.mode(mean), self.discrete.mode(logits).float()], -1)

    def action(self, sample: Tensor) -> Actions:
        values, chosen = self._samples(sample)
        return self.continuous.action(values) | self.discrete.action(chosen)

    def log_prob(self, outputs: Tensor, sample: Tensor) -> Tensor:
        (mean, logits), (values, chosen) = self._outputs(outputs), self._samples(sample)
        return self.continuous.log_prob(mean, values) + self.discrete.log_prob(logits, chosen)

    def entropy(self, outputs: Tensor) -> Tensor:
        mean, logits = self._outputs(outputs)
        return self.continuous.entropy(mean) + self.discrete.entropy(logits)

    def sample_of(self, actions: Actions) -> Tensor:
        chosen = self.discrete.sample_of(actions).float()
        return torch.cat([self.continuous.sample_of(actions), chosen], -1)

    def distance(self, outputs: Tensor, sample: Tensor) -> Tensor:
        (mean, logits), (values, chosen) = self._outputs(outputs), self._samples(sample)
        return self.continuous.distance(mean, values) + self.discrete.distance(logits, chosen)

    def masked(self, outputs: Tensor, allowed: Tensor) -> Tensor:
        mean, logits = self._outputs(outputs)
        return torch.cat([mean, self.discrete.masked(logits, allowed)], -1)

    def _outputs(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        return outputs[:, : self.continuous.inputs], outputs[:, self.continuous.inputs :]

    def _samples(self, sample: Tensor) -> tuple[Tensor, Tensor]:
        return sample[:, : self.continuous.size], sample[:, self.continuous.size :].long()
