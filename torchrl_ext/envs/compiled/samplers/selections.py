"""Picking from a population, and putting it in a random order."""

from __future__ import annotations

from typing import Any

import numpy as np

from torchrl_ext.envs.compiled.samplers.continuous import TINY, exponential
from torchrl_ext.envs.compiled.samplers.discrete import below, inverted
from torchrl_ext.envs.compiled.samplers.stream import Shape, Stream

# Up to this many distinct indices are picked at a cost that is independent of the population.
FEW_PICKS = 32


def item_at(population: Any, index: Any) -> Any:
    if isinstance(population, range):
        return population.start + population.step * index
    return population[index]


def random_order(stream: Stream, length: int) -> Any:
    return np.argsort(stream.unit((length,)))


def distinct_indices(stream: Stream, length: Any, count: int) -> Any:
    if count > FEW_PICKS and length <= count * count:
        return random_order(stream, length)[:count]
    # Each draw is a position among those not picked yet. Putting the earlier picks back, from the
    # last to the first, turns it into a position in the whole population.
    indices = below(stream, (count,), length - np.arange(count))
    for i in range(count - 1, 0, -1):
        indices[i:] = np.where(indices[i:] >= indices[i - 1], indices[i:] + 1, indices[i:])
    return indices


def weighted_indices(stream: Stream, shape: Shape, cumulative: Any) -> Any:
    return inverted(cumulative[:-1], stream.unit(shape) * cumulative[-1])


def distinct_weighted_indices(stream: Stream, weights: Any, count: int) -> Any:
    """The first to arrive, where each item waits an exponential time with its weight as rate."""
    times = exponential(stream, (len(weights),)) / np.maximum(weights, TINY)
    return np.argsort(np.where(weights > 0, times, np.inf))[:count]


def shuffle(stream: Stream, items: Any) -> None:
    order = random_order(stream, len(items))
    if isinstance(items, np.ndarray):
        items[...] = items[order]
        return
    shuffled = [items[int(order[i])] for i in range(len(items))]
    for i, item in enumerate(shuffled):
        items[i] = item
