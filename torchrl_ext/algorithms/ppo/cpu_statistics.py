"""Discounted sums and moments in NumPy, whose calls cost a fraction of torch's on small arrays.

They match those of `returns.py` and `modules/normalizer.py`, which accelerators use. Nothing here
calls BLAS, whose threads would compete with torch's.
"""

from __future__ import annotations

import numpy as np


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
