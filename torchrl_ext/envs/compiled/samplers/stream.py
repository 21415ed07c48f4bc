"""One env's random numbers: hashes of a counter, so that any back end can draw the same ones."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

BITS = 53
# The constants of SplitMix64 (Steele, Lea and Flood, 2014).
INCREMENT = 0x9E3779B97F4A7C15
ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))
LAST_SHIFT = 31

Shape = tuple[int, ...] | None


class Stream:
    """The two draws from which all samplers are built. The compiler has a rule for each."""

    def __init__(self, counter: int = 0) -> None:
        self.counter = counter

    def bits(self, shape: Shape = None) -> Any:
        """Whole numbers below 2**53: an int, or with a shape an int64 array."""
        count = 1 if shape is None else math.prod(shape)
        values = hashed(self.counter + np.arange(count))
        self.counter += count
        return int(values[0]) if shape is None else values.reshape(shape)

    def unit(self, shape: Shape = None) -> Any:
        """Numbers from 0 up to 1: a float, or with a shape a float64 array."""
        values = self.bits(shape) * 2.0**-BITS
        return values if shape is None else np.asarray(values)


def hashed(counters: np.ndarray) -> np.ndarray:
    words = counters.astype(np.uint64) * np.uint64(INCREMENT)
    for shift, factor in ROUNDS:
        words = (words ^ (words >> np.uint64(shift))) * np.uint64(factor)
    words ^= words >> np.uint64(LAST_SHIFT)
    return (words >> np.uint64(64 - BITS)).astype(np.int64)
