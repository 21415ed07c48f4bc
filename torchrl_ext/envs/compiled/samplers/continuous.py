"""Continuous distributions in their standard forms. The callers check the parameters."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from torchrl_ext.envs.compiled.samplers.arguments import anywhere, with_last_axis
from torchrl_ext.envs.compiled.samplers.stream import BITS, Shape, Stream

# A floor for divisors and for the arguments of logarithms.
TINY = 1e-300


def open_unit(stream: Stream, shape: Shape) -> Any:
    """Uniform between 0 and 1, and never either."""
    return (stream.bits(shape) | 1) * 2.0**-BITS


def exponential(stream: Stream, shape: Shape) -> Any:
    return -np.log1p(-stream.unit(shape))


def normal(stream: Stream, shape: Shape) -> Any:
    """The Box-Muller transform."""
    radius = np.sqrt(-2.0 * np.log1p(-stream.unit(shape)))
    return radius * np.cos(2.0 * math.pi * stream.unit(shape))


def triangular(stream: Stream, shape: Shape, peak: Any) -> Any:
    """From 0 to 1, with its mode at `peak`."""
    u = stream.unit(shape)
    rising = u <= peak
    distance = np.sqrt(np.where(rising, u * peak, (1.0 - u) * (1.0 - peak)))
    return np.where(rising, distance, 1.0 - distance)


def first_accepted(
    propose: Callable[..., tuple[Any, Any]], stream: Stream, shape: Shape, *parameters: Any
) -> Any:
    """Rejection sampling. `propose` returns candidates, and which of them it rejects."""
    candidates, pending = propose(stream, shape, *parameters)
    values = np.asarray(candidates)
    while anywhere(pending):
        candidates, rejected = propose(stream, shape, *parameters)
        values = np.where(pending, candidates, values)
        pending = pending & rejected
    return values


def propose_gamma(stream: Stream, shape: Shape, alpha: Any) -> tuple[Any, Any]:
    """Marsaglia and Tsang (2000), for alpha of 1 or more. It accepts at least 95%."""
    mode = alpha - 1.0 / 3.0
    z = normal(stream, shape)
    root = 1.0 + z / np.sqrt(9.0 * mode)
    cube = np.maximum(root * root * root, TINY)
    log_acceptance = 0.5 * z * z + mode * (1.0 - cube + np.log(cube))
    return mode * cube, np.log(open_unit(stream, shape)) >= log_acceptance


def gamma_factors(stream: Stream, shape: Shape, alpha: Any) -> tuple[Any, Any]:
    """A gamma variate as `base * exp(exponent)`, because that product underflows for small alpha.

    Below 1, Gamma(alpha) is Gamma(alpha + 1) times a uniform to the power of 1 / alpha.
    """
    small = alpha < 1.0
    base = first_accepted(propose_gamma, stream, shape, np.where(small, alpha + 1.0, alpha))
    exponent = np.log(open_unit(stream, shape)) / np.maximum(alpha, TINY)
    return base, np.where(small, exponent, 0.0)


def gamma(stream: Stream, shape: Shape, alpha: Any) -> Any:
    base, exponent = gamma_factors(stream, shape, alpha)
    return base * np.exp(exponent)


def beta(stream: Stream, shape: Shape, a: Any, b: Any) -> Any:
    base_a, exponent_a = gamma_factors(stream, shape, a)
    base_b, exponent_b = gamma_factors(stream, shape, b)
    largest = np.maximum(exponent_a, exponent_b)
    share_a = base_a * np.exp(exponent_a - largest)
    share_b = base_b * np.exp(exponent_b - largest)
    return share_a / (share_a + share_b)


def dirichlet(stream: Stream, batch: tuple[int, ...], alpha: Any) -> Any:
    base, exponent = gamma_factors(stream, (*batch, len(alpha)), alpha)
    largest = np.sort(exponent, axis=-1)[..., -1:]
    shares = base * np.exp(exponent - largest)
    return shares / with_last_axis(np.sum(shares, axis=-1))
