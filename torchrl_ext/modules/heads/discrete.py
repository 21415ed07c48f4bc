"""Distributions over discrete actions."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from torchrl_ext.modules.actions import Actions, Parts, Specs, choices
from torchrl_ext.modules.heads.base import Head

RULED_OUT = -1e30  # Finite, so that it still gives 0 when multiplied by its probability.


class CategoricalHead(Head):
    """One or more independent discrete actions. Samples are [batch, actions]."""

    def __init__(self, specs: Specs) -> None:
        super().__init__()
        self.counts = [count for spec in specs.values() for count in choices(spec, math.inf)]
        self.inputs, self.parts = sum(self.counts), Parts(specs, chosen=True)

    def describe(self) -> str:
        return f"categorical over {_listed(self.counts)}"

    def masked(self, logits: Tensor, allowed: Tensor) -> Tensor:
        return logits.masked_fill(self._forbidden(allowed), RULED_OUT)

    def sample(self, logits: Tensor) -> Tensor:
        gumbel = -(-torch.rand_like(logits).clamp_min(1e-20).log()).log()
        return self.mode(logits + gumbel)

    def mode(self, logits: Tensor) -> Tensor:
        return torch.stack([part.argmax(-1) for part in self._split(logits)], -1)

    def log_prob(self, logits: Tensor, sample: Tensor) -> Tensor:
        pairs = zip(self._split(logits), sample.split(1, -1), strict=True)
        return torch.cat([part.log_softmax(-1).gather(-1, i) for part, i in pairs], -1).sum(-1)

    def entropy(self, logits: Tensor) -> Tensor:
        logs = torch.cat([part.log_softmax(-1) for part in self._split(logits)], -1)
        return -(logs.exp() * logs).sum() / len(logits)

    def action(self, sample: Tensor) -> Actions:
        return self.parts(sample)

    def sample_of(self, actions: Actions) -> Tensor:
        return self.parts.inverse(actions).long()

    def distance(self, logits: Tensor, sample: Tensor) -> Tensor:
        """An option that the student's mask rules out teaches nothing."""
        log_prob = self.log_prob(logits, sample)
        return -log_prob.masked_fill(log_prob < RULED_OUT / 2, 0).mean()

    def _split(self, logits: Tensor) -> tuple[Tensor, ...]:
        return (logits,) if len(self.counts) == 1 else logits.split(list(self.counts), -1)

    def _forbidden(self, allowed: Tensor) -> Tensor:
        """An action with no option, as often at an episode's end, counts as having all."""
        parts = [~part & part.any(-1, keepdim=True) for part in self._split(allowed)]
        return torch.cat(parts, -1) if parts[1:] else parts[0]


class JointHead(CategoricalHead):
    """One distribution over all combinations of the discrete actions. Samples are [batch, 1]."""

    combinations: Tensor | None

    def __init__(self, specs: Specs) -> None:
        super().__init__(specs)
        self.inputs, ranges = math.prod(self.counts), map(torch.arange, self.counts)
        table = torch.cartesian_prod(*ranges) if self.counts[1:] else None
        self.register_buffer("combinations", table, persistent=False)

    def describe(self) -> str:
        return f"categorical over {self.inputs} options"

    def mode(self, values: Tensor) -> Tensor:
        return values.argmax(-1, keepdim=True)

    def uniform(self, values: Tensor) -> Tensor:
        return self.mode(torch.rand_like(values) - (values == RULED_OUT).float())

    def masked(self, values: Tensor, allowed: Tensor) -> Tensor:
        forbidden = self._forbidden(allowed)
        if self.combinations is not None:
            pairs = zip(self._split(forbidden), self.combinations.unbind(1), strict=True)
            forbidden = torch.stack([part.index_select(1, i) for part, i in pairs]).any(0)
        return values.masked_fill(forbidden, RULED_OUT)

    def count_options(self, allowed: Tensor) -> Tensor:
        """How many combinations each mask leaves, as floats."""
        counts = [(~part).sum(-1).float() for part in self._split(self._forbidden(allowed))]
        return math.prod(counts[1:], start=counts[0])

    def action(self, sample: Tensor) -> Actions:
        table = self.combinations
        return self.parts(sample if table is None else table.index_select(0, sample[:, 0]))

    def sample_of(self, actions: Actions) -> Tensor:
        index, *others = super().sample_of(actions).split(1, -1)
        for count, option in zip(self.counts[1:], others, strict=True):
            index = index * count + option
        return index


class GreedyHead(JointHead):
    """Picks the combination that has the highest value."""

    def describe(self) -> str:
        return f"the best of {self.inputs} options"

    def sample(self, values: Tensor) -> Tensor:
        return self.mode(values)


def _listed(counts: Sequence[int]) -> str:
    if len(set(counts)) > 1:
        return f"{list(counts)} options"
    return (
        f"{counts[0]} options, {len(counts)} times" if len(counts) > 1 else f"{counts[0]} options"
    )
