"""Distributions of integers. The callers check the parameters."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from torchrl_ext.envs.compiled.samplers.arguments import (
    anywhere,
    extended,
    int_result,
    with_last_axis,
)
from torchrl_ext.envs.compiled.samplers.continuous import (
    TINY,
    exponential,
    first_accepted,
    open_unit,
)
from torchrl_ext.envs.compiled.samplers.stream import BITS, Shape, Stream

# Up to this span, the remainder of 53 bits makes no value likelier than another by over 2**-13.
NARROW_SPAN = 2**40
# Below this mean, a count exceeds INVERSION_TERMS with a probability of less than 1e-13.
INVERSION_MEAN = 16.0
INVERSION_TERMS = 54
# Up to this many trials are drawn one by one.
FEW_TRIALS = 64
# A little less than the largest int64.
LARGEST_COUNT = 9.223372006484771e18


def below(stream: Stream, shape: Shape, span: Any) -> Any:
    """Uniform from 0 to `span - 1`: an int, or with a shape an int64 array."""
    if anywhere(span > NARROW_SPAN):
        # A float has too few bits for such a span, so a second draw fills the low ones.
        coarse = int_result(stream.unit(shape) * span, shape)
        return (coarse - stream.bits(shape) % NARROW_SPAN) % span
    return stream.bits(shape) % span


def inverted(cumulative: Any, level: Any) -> Any:
    """How many of the cumulative weights along the last axis the level has reached."""
    return np.sum(with_last_axis(level) >= cumulative, axis=-1)


def log_factorial(counts: Any) -> Any:
    if np.ndim(counts) == 0:
        return math.lgamma(float(counts) + 1.0)
    flat = counts.reshape(-1)
    logs = [math.lgamma(float(flat[i]) + 1.0) for i in range(len(flat))]
    return np.array(logs).reshape(counts.shape)


def transformed(stream: Stream, shape: Shape, a: Any, b: Any, center: Any) -> tuple[Any, Any]:
    """A candidate of transformed rejection (Hörmann, 1993), and a height under the hat there."""
    u = open_unit(stream, shape) - 0.5
    margin = 0.5 - np.abs(u)
    candidate = np.floor((2.0 * a / margin + b) * u + center)
    return candidate, open_unit(stream, shape) / (a / (margin * margin) + b)


def geometric(stream: Stream, shape: Shape, p: Any) -> Any:
    rate = -np.log1p(-np.minimum(p, 1.0 - 2.0**-BITS))
    trials = np.floor(exponential(stream, shape) / rate) + 1.0
    return int_result(np.minimum(trials, LARGEST_COUNT), shape)


def poisson(stream: Stream, shape: Shape, lam: Any) -> Any:
    large = lam >= INVERSION_MEAN
    if np.ndim(lam) == 0 and large:
        return int_result(first_accepted(propose_poisson, stream, shape, lam), shape)
    k = np.arange(INVERSION_TERMS)
    rate = with_last_axis(lam)
    ratios = np.where(k == 0, np.exp(-rate), rate / np.maximum(k, 1))
    counts = inverted(np.cumsum(np.cumprod(ratios, axis=-1), axis=-1), stream.unit(shape))
    if np.ndim(lam) > 0 and np.any(large):
        others = first_accepted(propose_poisson, stream, shape, np.maximum(lam, INVERSION_MEAN))
        counts = np.where(large, int_result(others, shape), counts)
    return int_result(counts, shape)


def propose_poisson(stream: Stream, shape: Shape, lam: Any) -> tuple[Any, Any]:
    """Hörmann's PTRS, for a mean of 10 or more. It accepts 75% to 89%."""
    b = 0.931 + 2.53 * np.sqrt(lam)
    candidate, height = transformed(stream, shape, 0.02483 * b - 0.059, b, lam + 0.43)
    count = np.maximum(candidate, 0.0)
    log_mass = count * np.log(lam) - lam - log_factorial(count)
    log_height = np.log(height * (1.1239 + 1.1328 / (b - 3.4)))
    return count, (candidate < 0.0) | (log_height > log_mass)


def binomial(stream: Stream, shape: Shape, n: Any, p: Any) -> Any:
    if anywhere(n > FEW_TRIALS):
        return binomial_of_many(stream, shape, n, p)
    successes = stream.unit(extended(shape, FEW_TRIALS)) < with_last_axis(p)
    counted = np.arange(FEW_TRIALS) < with_last_axis(n)
    return int_result(np.sum(successes & counted, axis=-1), shape)


def binomial_of_many(stream: Stream, shape: Shape, n: Any, p: Any) -> Any:
    """Counts the rarer outcome: by inversion where its mean is small, and else by rejection."""
    rare = np.minimum(p, 1.0 - p)
    large = n * rare >= INVERSION_MEAN
    if np.ndim(large) == 0 and large:
        counts = int_result(first_accepted(propose_binomial, stream, shape, n, rare), shape)
    else:
        counts = binomial_by_inversion(stream, shape, n, np.where(large, 0.0, rare))
    if np.ndim(large) > 0 and np.any(large):
        valid_n = np.where(large, n, FEW_TRIALS)
        valid_p = np.where(large, rare, 0.5)
        others = first_accepted(propose_binomial, stream, shape, valid_n, valid_p)
        counts = np.where(large, int_result(others, shape), counts)
    return int_result(np.where(p > 0.5, n - counts, counts), shape)


def binomial_by_inversion(stream: Stream, shape: Shape, n: Any, p: Any) -> Any:
    k = np.arange(INVERSION_TERMS)
    trials = with_last_axis(n)
    probability = with_last_axis(p)
    odds = probability / (1.0 - probability)
    mass_at_zero = np.exp(trials * np.log1p(-probability))
    ratios = np.where(k == 0, mass_at_zero, odds * (trials - k + 1) / np.maximum(k, 1))
    counts = inverted(np.cumsum(np.cumprod(ratios, axis=-1), axis=-1), stream.unit(shape))
    return int_result(np.minimum(counts, n), shape)


def propose_binomial(stream: Stream, shape: Shape, n: Any, p: Any) -> tuple[Any, Any]:
    """Hörmann's BTRS, for a mean of 10 or more and p up to 0.5. It accepts 71% to 89%."""
    std = np.sqrt(n * p * (1.0 - p))
    b = 1.15 + 2.53 * std
    candidate, height = transformed(stream, shape, 0.0248 * b + 0.01 * p - 0.0873, b, n * p + 0.5)
    count = np.minimum(np.maximum(candidate, 0.0), n)
    mode = np.floor((n + 1) * p)
    at_mode = log_factorial(mode) + log_factorial(n - mode)
    at_count = log_factorial(count) + log_factorial(n - count)
    log_relative_mass = at_mode - at_count + (count - mode) * np.log(p / (1.0 - p))
    log_height = np.log(height * (2.83 + 5.1 / b) * std)
    return count, (candidate != count) | (log_height > log_relative_mass)


def multinomial(stream: Stream, batch: tuple[int, ...], n: Any, pvals: Any) -> Any:
    """The last outcome has the probability that the others leave, whatever `pvals` says."""
    outcomes = pvals.shape[-1]
    cumulative = np.cumsum(pvals, axis=-1)
    counts = np.zeros((*batch, outcomes), dtype=np.int64)
    left = np.zeros(batch, dtype=np.int64) + n
    if anywhere(n > FEW_TRIALS):
        for i in range(outcomes - 1):
            remaining = np.maximum(1.0 - cumulative[..., i] + pvals[..., i], TINY)
            share = np.minimum(pvals[..., i] / remaining, 1.0)
            counts[..., i] = binomial_of_many(stream, batch, left, share)
            left = left - counts[..., i]
    else:
        levels = stream.unit((*batch, FEW_TRIALS))
        counted = np.arange(FEW_TRIALS) < with_last_axis(n)
        for i in range(outcomes - 1):
            later = np.sum(counted & (levels >= cumulative[..., i : i + 1]), axis=-1)
            counts[..., i] = left - later
            left = later
    counts[..., -1] = left
    return counts
