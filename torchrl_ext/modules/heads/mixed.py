"""A distribution over numbers and choices at once."""

from __future__ import annotations

import torch
from torch import Tensor

from torchrl_ext.modules.actions import Actions
from torchrl_ext.modules.heads.base import Head
from torchrl_ext.modules.heads.continuous import GaussianHead
from torchrl_ext.modules.heads.discrete import CategoricalHead


class MixedHead(Head):
    """Numbers and choices side by side. A sample holds the choices last, as floats."""

    def __init__(self, numbers: GaussianHead, choices: CategoricalHead) -> None:
        super().__init__()
        self.numbers, self.choices = numbers, choices
        self.inputs, self.counts = numbers.inputs + choices.inputs, choices.counts

    def describe(self) -> str:
        return f"{self.numbers.describe()}, and {self.choices.describe()}"

    def sample(self, outputs: Tensor) -> Tensor:
        mean, logits = self._outputs(outputs)
        return torch.cat([self.numbers.sample(mean), self.choices.sample(logits).float()], -1)

    def mode(self, outputs: Tensor) -> Tensor:
        mean, logits = self._outputs(outputs)
        return torch.cat([self.numbers.mode(mean), self.choices.mode(logits).float()], -1)

    def action(self, sample: Tensor) -> Actions:
        numbers, chosen = self._samples(sample)
        return self.numbers.action(numbers) | self.choices.action(chosen)

    def log_prob(self, outputs: Tensor, sample: Tensor) -> Tensor:
        (mean, logits), (numbers, chosen) = self._outputs(outputs), self._samples(sample)
        return self.numbers.log_prob(mean, numbers) + self.choices.log_prob(logits, chosen)

    def entropy(self, outputs: Tensor) -> Tensor:
        mean, logits = self._outputs(outputs)
        return self.numbers.entropy(mean) + self.choices.entropy(logits)

    def sample_of(self, actions: Actions) -> Tensor:
        chosen = self.choices.sample_of(actions).float()
        return torch.cat([self.numbers.sample_of(actions), chosen], -1)

    def distance(self, outputs: Tensor, sample: Tensor) -> Tensor:
        (mean, logits), (numbers, chosen) = self._outputs(outputs), self._samples(sample)
        return self.numbers.distance(mean, numbers) + self.choices.distance(logits, chosen)

    def masked(self, outputs: Tensor, allowed: Tensor) -> Tensor:
        mean, logits = self._outputs(outputs)
        return torch.cat([mean, self.choices.masked(logits, allowed)], -1)

    def _outputs(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        return outputs[:, : self.numbers.inputs], outputs[:, self.numbers.inputs :]

    def _samples(self, sample: Tensor) -> tuple[Tensor, Tensor]:
        return sample[:, : self.numbers.size], sample[:, self.numbers.size :].long()
