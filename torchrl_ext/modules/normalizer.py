"""Running statistics of all ranks' data."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchrl_ext.devices.host_copies import upload_
from torchrl_ext.distributed.ranks import Ranks
from torchrl_ext.errors import RunError

CLIP = 10.0
EPSILON = 1e-8
LARGEST = 1e15  # Of an observation or a reward. Beyond it, sums of squares overflow float32.
SCALE_OF_A_CONSTANT = 100.0


def moments(values: Tensor) -> Tensor:
    """The mean and the variance along the first dimension, stacked."""
    mean = values.mean(0)
    return torch.stack([mean, (values - mean).square().mean(0)])


def pooled_moments(local: Any, rows: int, ranks: Ranks) -> tuple[float, np.ndarray, np.ndarray]:
    """The count, mean and variance over all ranks in float64, from the `moments` of some rows."""
    mean, variance = np.asarray(local.cpu() if isinstance(local, Tensor) else local, np.float64)
    if ranks.world_size == 1:
        return rows, mean, variance
    sums = np.array([np.ones_like(mean), mean, variance + mean**2]) * rows
    count, total, squares = ranks.sum(torch.from_numpy(sums)).numpy()
    mean = total / count
    return float(count.flat[0]), mean, np.maximum(squares / count - mean**2, 0)


def merged(totals: Any, count: float, mean: Any, variance: Any) -> tuple[Any, Any, Any]:
    """A count, mean and variance with those of some more values taken in, in torch or NumPy."""
    seen, old_mean, old_variance = totals
    share, shift = count / (seen + count), mean - old_mean
    variance = old_variance + share * (variance - old_variance) + share * (1 - share) * shift**2
    return seen + count, old_mean + share * shift, variance


def too_large(what: str, limit: float = LARGEST) -> RunError:
    return RunError(
        f"The env gave {what} beyond {limit:g}, which cannot be learnt from. Nothing of it is "
        "kept: mend or clip it in the env, and run the same command again to resume."
    )


class Normalizer(nn.Module):
    """Scales values by all that `update` has seen. The exact totals stay on the host.

    Args:
        shape: The shape of one value.
        bounded: An entry that has been constant gives no hint of its size, so from then on it is
            magnified at most `SCALE_OF_A_CONSTANT` times. Others may be as small as they like.
    """

    mean: Tensor
    scale: Tensor

    def __init__(self, shape: tuple[int, ...], bounded: bool = False) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("scale", torch.ones(shape))
        # The count, the mean and the variance, and if it is bounded, whether each was constant.
        self._totals = torch.zeros(4 if bounded else 3, *shape, dtype=torch.float64)

    def forward(self, values: Tensor) -> Tensor:
        values = values.float() if values.dtype is torch.bool else values
        return ((values - self.mean) * self.scale).clamp(-CLIP, CLIP)

    def update(self, values: Tensor, ranks: Ranks) -> None:
        self.absorb(self.measure(values), values.numel() // max(1, self.mean.numel()), ranks)

    def measure(self, values: Tensor) -> Tensor:
        """The first half of `update`, which stays on the device: the `moments` of the values."""
        return moments(values.reshape(-1, *self.mean.shape).float())

    def absorb(self, local: Tensor | np.ndarray, rows: int, ranks: Ranks) -> None:
        """The second half, on the host: add every rank's moments of so many rows to the totals."""
        totals = self._totals.numpy()
        with np.errstate(all="ignore"):
            count, mean, variance = pooled_moments(local, rows, ranks)
            if not (mean**2 + variance < LARGEST**2).all():
                raise too_large("observations or rewards")
        totals[:3] = merged(totals[:3], count, mean, variance)
        scale = (totals[2] + EPSILON) ** -0.5
        if len(totals) > 3:
            totals[3] = np.maximum(totals[3], totals[2] <= 1e-12 * np.maximum(totals[1] ** 2, 1e-2))
            scale = np.where(totals[3], np.minimum(scale, SCALE_OF_A_CONSTANT), scale)
        upload_(self.mean, self._totals[1], ranks.device)
        upload_(self.scale, torch.from_numpy(np.asarray(scale)), ranks.device)

    def get_extra_state(self) -> Any:
        return self._totals

    def set_extra_state(self, state: Any) -> None:
        """Whether it is bounded follows the totals, as the weights were learnt so."""
        self._totals = state.to("cpu", copy=True)
