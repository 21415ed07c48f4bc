"""Running statistics of all ranks' data."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from torchrl_ext.distributed.ranks import Ranks

CLIP = 10.0
EPSILON = 1e-8


def pooled_moments(values: Tensor, ranks: Ranks) -> tuple[float, Tensor, Tensor]:
    """The count, mean and variance along the first dimension, over all ranks, in float64."""
    mean = values.mean(0)
    local = torch.stack([mean, (values - mean).square().mean(0)]).cpu().double()
    sums = torch.stack([torch.ones_like(local[0]), local[0], local[1] + local[0] ** 2])
    count, total, squares = ranks.sum(sums * len(values))
    mean = total / count
    return float(count.flatten()[0]), mean, (squares / count - mean**2).clamp_min(0)


class Normalizer(nn.Module):
    """Scales values by all that `update` has seen. The exact totals stay on the host."""

    mean: Tensor
    scale: Tensor

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("scale", torch.ones(shape))
        self._totals = torch.zeros(3, *shape, dtype=torch.float64)  # Count, mean, variance.

    def forward(self, values: Tensor) -> Tensor:
        return ((values - self.mean) * self.scale).clamp(-CLIP, CLIP)

    def update(self, values: Tensor, ranks: Ranks) -> None:
        count, mean, variance = pooled_moments(values.reshape(-1, *self.mean.shape).float(), ranks)
        seen, old_mean, old_variance = self._totals
        share, shift = count / (seen + count), mean - old_mean
        variance = old_variance.lerp(variance, share) + share * (1 - share) * shift**2
        self._totals.copy_(torch.stack([seen + count, old_mean + share * shift, variance]))
        self.mean.copy_(self._totals[1].float())
        self.scale.copy_((variance + EPSILON).rsqrt().float())

    def get_extra_state(self) -> Any:
        return self._totals

    def set_extra_state(self, state: Any) -> None:
        self._totals.copy_(state)
