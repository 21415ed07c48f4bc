"""Discounted sums and moments in NumPy, whose calls cost a fraction of torch's on small arrays.

They match those of `returns.py` and `modules/normalizer.py`, which cards use. Nothing here calls
BLAS, whose threads would compete with torch's.
"""

from __future__ import annotations

import numpy as np
import torch

from torchrl_ext.distributed.ranks import Ranks
from torchrl_ext.modules.normalizer import EPSILON, Normalizer


def sums_so_far(values: np.ndarray, decay: np.ndarray) -> np.ndarray:
    """`out[:, t] = values[:, t] + decay[:, t - 1] * out[:, t - 1]`, over [envs, steps]."""
    return _scan(values, decay, backward=False)


def sums_to_come(values: np.ndarray, decay: np.ndarray) -> np.ndarray:
    """`out[:, t] = values[:, t] + decay[:, t] * out[:, t + 1]`, over [envs, steps]."""
    return _scan(values, decay, backward=True)


def _scan(values: np.ndarray, decay: np.ndarray, backward: bool) -> np.ndarray:
    """As `scan`, in log(steps) passes.

    The envs lie end to end with a decay of zero between them, so each pass is one dense loop.
    """
    out, decay = values.copy(), decay.copy()
    decay[:, -1] = 0
    sums, links, reach = out.ravel(), decay.ravel()[:-1], 1
    while reach < values.shape[1]:  # `links[i]` is the decay between `i` and `i + reach`.
        earlier, later = sums[:-reach], sums[reach:]
        target, source = (earlier, later) if backward else (later, earlier)
        target += links * source
        links = links[:-reach] * links[reach:]
        reach *= 2
    return out


def moments(values: np.ndarray) -> np.ndarray:
    """The mean and the variance of all values."""
    mean = values.sum() / values.size
    return np.array([mean, np.square(values - mean).sum() / values.size])


def pooled_moments(
    local: np.ndarray, rows: int, ranks: Ranks
) -> tuple[float, np.ndarray, np.ndarray]:
    """The count, mean and variance over all ranks in float64, from the moments of some rows."""
    mean, variance = local.astype(np.float64)
    if ranks.world_size == 1:
        return rows, mean, variance
    sums = np.array([np.ones_like(mean), mean, variance + mean**2]) * rows
    count, total, squares = ranks.sum(torch.from_numpy(sums)).numpy()
    mean = total / count
    return float(count.flat[0]), mean, np.maximum(squares / count - mean**2, 0)


def absorb(normalizer: Normalizer, local: np.ndarray, rows: int, ranks: Ranks) -> None:
    """What `Normalizer.absorb` does."""
    count, mean, variance = pooled_moments(local, rows, ranks)
    totals = normalizer.get_extra_state().numpy()
    seen, old_mean, old_variance = totals
    share, shift = count / (seen + count), mean - old_mean
    variance = old_variance + share * (variance - old_variance) + share * (1 - share) * shift**2
    totals[...] = seen + count, old_mean + share * shift, variance
    normalizer.mean.copy_(torch.from_numpy(totals[1, ...]))
    normalizer.scale.copy_(torch.from_numpy(np.asarray((variance + EPSILON) ** -0.5)))
