"""Running statistics of all ranks' data."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from torchrl_ext.devices.host_copies import upload_
from torchrl_ext.distributed.ranks import Ranks

CLIP = 10.0
EPSILON = 1e-8


def moments(values: Tensor) -> Tensor:
    """The mean and the variance along the first dimension, stacked."""
    mean = values.mean(0)
    return torch.stack([mean, (values - mean).square().mean(0)])


def pooled_moments(local: Tensor, rows: int, ranks: Ranks) -> tuple[float, Tensor, Tensor]:
    """The count, mean and variance over all ranks in float64, from the `moments` of some rows."""
    local = local.cpu().double()
    sums = torch.stack([torch.ones_like(local[0]), local[0], local[1] + local[0] ** 2])
    count, total, squares = ranks.sum(sums * rows)
    mean = total / count
    return float(count.flatten()[0]), mean, (squares / count - mean**2).clamp_min(0)


def merged(totals: Tensor, count: float, mean: Tensor, variance: Tensor) -> Tensor:
    """A stacked count, mean and variance, with those of some more values taken in."""
    seen, old_mean, old_variance = totals
    share, shift = count / (seen + count), mean - old_mean
    variance = old_variance.lerp(variance, share) + share * (1 - share) * shift**2
    return torch.stack([seen + count, old_mean + share * shift, variance])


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
        self.absorb(self.measure(values), values.numel() // max(1, self.mean.numel()), ranks)

    def measure(self, values: Tensor) -> Tensor:
        """The first half of `update`, which stays on the device: the `moments` of the values."""
        return moments(values.reshape(-1, *self.mean.shape).float())

    def absorb(self, local: Tensor, rows: int, ranks: Ranks) -> None:
        """The second half, on the host: add every rank's moments of so many rows to the totals."""
        self._totals.copy_(merged(self._totals, *pooled_moments(local, rows, ranks)))
        upload_(self.mean, self._totals[1], ranks.device)
        upload_(self.scale, (self._totals[2] + EPSILON).rsqrt(), ranks.device)

    def get_extra_state(self) -> Any:
        return self._totals

    def set_extra_state(self, state: Any) -> None:
        self._totals.copy_(state)
