"""The functions of the `random` module, drawing from a stream."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from torchrl_ext.envs.compiled.samplers import continuous, discrete, selections
from torchrl_ext.envs.compiled.samplers.stream import BITS, Stream

RANDRANGE_TAKES_FLOATS = sys.version_info < (3, 12)


class Random:
    """Has the distributions, result types and errors of the `random` module.

    As there, parameters are used as they come, so that a NumPy scalar gives a NumPy scalar.
    """

    def __init__(self, stream: Stream) -> None:
        self.stream = stream

    def random(self) -> float:
        return self.stream.unit()

    def uniform(self, a: Any, b: Any) -> Any:
        return a + (b - a) * self.stream.unit()

    def getrandbits(self, k: int, /) -> int:
        if not isinstance(k, (int, np.integer)):
            raise TypeError("the number of bits must be an integer")
        if k < 0:
            raise ValueError("the number of bits must not be negative")
        if k > BITS:
            raise NotImplementedError("getrandbits gives at most 53 bits: combine two calls")
        return self.stream.bits() >> (BITS - int(k))

    def randint(self, a: Any, b: Any) -> int:
        return self.randrange(a, b + 1)

    def randrange(self, start: Any, stop: Any = None, step: Any = 1) -> int:
        if stop is None:
            if step != 1:
                raise TypeError("a step needs a stop")
            start, stop = 0, start
        start, stop, step = as_index(start), as_index(stop), as_index(step)
        if step == 0:
            raise ValueError("the step must not be zero")
        length = stop - start if step == 1 else -((start - stop) // step)
        if length <= 0:
            raise ValueError("the range is empty")
        return start + step * discrete.below(self.stream, None, length)

    def choice(self, seq: Any) -> Any:
        if len(seq) == 0:
            raise IndexError("cannot choose from an empty sequence")
        return selections.item_at(seq, discrete.below(self.stream, None, len(seq)))

    def choices(
        self, population: Any, weights: Any = None, *, cum_weights: Any = None, k: int = 1
    ) -> list[Any]:
        if weights is None and cum_weights is None:
            return [self.choice(population) for _ in range(k)]
        if weights is not None and cum_weights is not None:
            raise TypeError("give either weights or cum_weights")
        if weights is None:
            cumulative = np.asarray(list(cum_weights), dtype=np.float64)
        else:
            cumulative = np.cumsum(np.asarray(list(weights), dtype=np.float64))
        if len(cumulative) != len(population):
            raise ValueError("there must be as many weights as items")
        if not 0.0 < cumulative[-1] < math.inf:
            raise ValueError("the total of the weights must be positive and finite")
        indices = [selections.weighted_indices(self.stream, None, cumulative) for _ in range(k)]
        return [selections.item_at(population, int(index)) for index in indices]

    def sample(self, population: Any, k: int) -> list[Any]:
        if not isinstance(population, Sequence):
            raise TypeError("the population must be a sequence")
        if k < 0 or k > len(population):
            raise ValueError("k must be from 0 to the size of the population")
        indices = selections.distinct_indices(self.stream, len(population), k)
        return [selections.item_at(population, int(indices[i])) for i in range(k)]

    def shuffle(self, x: Any) -> None:
        if isinstance(x, np.ndarray) and x.ndim > 1:
            raise NotImplementedError("random.shuffle duplicates rows: use NumPy's shuffle")
        selections.shuffle(self.stream, x)

    def gauss(self, mu: Any = 0.0, sigma: Any = 1.0) -> Any:
        return mu + sigma * float(continuous.normal(self.stream, None))

    normalvariate = gauss

    def lognormvariate(self, mu: Any, sigma: Any) -> float:
        return math.exp(self.gauss(mu, sigma))

    def expovariate(self, lambd: Any = 1.0) -> Any:
        return float(continuous.exponential(self.stream, None)) / lambd

    def triangular(self, low: Any = 0.0, high: Any = 1.0, mode: Any = None) -> Any:
        width = high - low
        if mode is not None and width == 0:
            return low
        peak = 0.5 if mode is None else (mode - low) / width
        return low + width * float(continuous.triangular(self.stream, None, peak))

    def gammavariate(self, alpha: Any, beta: Any) -> Any:
        if alpha <= 0 or beta <= 0:
            raise ValueError("alpha and beta must be positive")
        return beta * float(continuous.gamma(self.stream, None, float(alpha)))

    def betavariate(self, alpha: Any, beta: Any) -> float:
        if alpha <= 0 or beta <= 0:
            raise ValueError("alpha and beta must be positive")
        return float(continuous.beta(self.stream, None, float(alpha), float(beta)))


def as_index(value: Any) -> int:
    if isinstance(value, (int, np.integer)):
        return int(value)
    if not RANDRANGE_TAKES_FLOATS:
        raise TypeError("the bounds and the step must be integers")
    if int(value) != value:
        raise ValueError("the bounds and the step must be whole numbers")
    return int(value)
