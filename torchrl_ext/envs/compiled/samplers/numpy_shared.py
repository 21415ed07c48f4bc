"""What `numpy.random.Generator` and the functions of `numpy.random` have in common."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from torchrl_ext.envs.compiled.samplers import continuous, discrete, selections
from torchrl_ext.envs.compiled.samplers.arguments import (
    anywhere,
    as_floats,
    as_ints,
    check_probability,
    check_scale,
    dimensions,
    float_result,
    int_result,
    result_shape,
)
from torchrl_ext.envs.compiled.samplers.stream import Shape, Stream


class NumpySamplers:
    """The methods whose arguments and results are the same in both of NumPy's interfaces."""

    def __init__(self, stream: Stream) -> None:
        self.stream = stream

    def normal(self, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Any:
        loc, scale, shape = location_and_scale(loc, scale, size)
        return float_result(loc + scale * continuous.normal(self.stream, shape), shape)

    def lognormal(self, mean: Any = 0.0, sigma: Any = 1.0, size: Any = None) -> Any:
        mean, sigma, shape = location_and_scale(mean, sigma, size)
        return float_result(np.exp(mean + sigma * continuous.normal(self.stream, shape)), shape)

    def laplace(self, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Any:
        loc, scale, shape = location_and_scale(loc, scale, size)
        ratio = continuous.open_unit(self.stream, shape) / continuous.open_unit(self.stream, shape)
        return float_result(loc + scale * np.log(ratio), shape)

    def logistic(self, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Any:
        loc, scale, shape = location_and_scale(loc, scale, size)
        u = continuous.open_unit(self.stream, shape)
        return float_result(loc + scale * np.log(u / (1.0 - u)), shape)

    def gumbel(self, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Any:
        loc, scale, shape = location_and_scale(loc, scale, size)
        u = continuous.open_unit(self.stream, shape)
        return float_result(loc - scale * np.log(-np.log(u)), shape)

    def exponential(self, scale: Any = 1.0, size: Any = None) -> Any:
        scale = as_floats(scale)
        check_scale(scale)
        shape = result_shape(size, scale)
        return float_result(scale * continuous.exponential(self.stream, shape), shape)

    def rayleigh(self, scale: Any = 1.0, size: Any = None) -> Any:
        scale = as_floats(scale)
        check_scale(scale)
        shape = result_shape(size, scale)
        radius = np.sqrt(2.0 * continuous.exponential(self.stream, shape))
        return float_result(scale * radius, shape)

    def weibull(self, a: Any, size: Any = None) -> Any:
        a = as_floats(a)
        if anywhere(a < 0):
            raise ValueError("a must not be negative")
        shape = result_shape(size, a)
        values = continuous.exponential(self.stream, shape) ** (1.0 / np.where(a == 0, 1.0, a))
        return float_result(np.where(a == 0, 0.0, values), shape)

    def pareto(self, a: Any, size: Any = None) -> Any:
        a = as_floats(a)
        if anywhere(a <= 0):
            raise ValueError("a must be positive")
        shape = result_shape(size, a)
        return float_result(np.expm1(continuous.exponential(self.stream, shape) / a), shape)

    def triangular(self, left: Any, mode: Any, right: Any, size: Any = None) -> Any:
        left, mode, right = as_floats(left), as_floats(mode), as_floats(right)
        shape = result_shape(size, left, mode, right)
        if anywhere((left > mode) | (mode > right) | (left == right)):
            raise ValueError("left must be below right, with mode between them")
        width = right - left
        values = continuous.triangular(self.stream, shape, (mode - left) / width)
        return float_result(left + width * values, shape)

    def gamma(self, shape: Any, scale: Any = 1.0, size: Any = None) -> Any:
        alpha, scale = as_floats(shape), as_floats(scale)
        if anywhere(alpha < 0):
            raise ValueError("shape must not be negative")
        check_scale(scale)
        lengths = result_shape(size, alpha, scale)
        return float_result(scale * continuous.gamma(self.stream, lengths, alpha), lengths)

    def beta(self, a: Any, b: Any, size: Any = None) -> Any:
        a, b = as_floats(a), as_floats(b)
        shape = result_shape(size, a, b)
        if anywhere((a <= 0) | (b <= 0)):
            raise ValueError("a and b must be positive")
        return float_result(continuous.beta(self.stream, shape, a, b), shape)

    def multivariate_normal(self, mean: Any, cov: Any, size: Any = None) -> Any:
        mean = np.asarray(mean, dtype=np.float64)
        cov = np.asarray(cov, dtype=np.float64)
        if mean.ndim != 1 or cov.shape != (len(mean), len(mean)):
            raise ValueError("mean must be a vector, and cov a square matrix of the same length")
        # Unlike Cholesky's, this decomposition takes a singular covariance.
        _, variances, axes = np.linalg.svd(cov)
        factor = np.sqrt(variances)[:, None] * axes
        return mean + continuous.normal(self.stream, (*dimensions(size), len(mean))) @ factor

    def poisson(self, lam: Any = 1.0, size: Any = None) -> Any:
        lam = as_floats(lam)
        if anywhere((lam < 0) | (lam > discrete.LARGEST_COUNT) | (lam != lam)):
            raise ValueError("lam is negative, too large or NaN")
        return discrete.poisson(self.stream, result_shape(size, lam), lam)

    def binomial(self, n: Any, p: Any, size: Any = None) -> Any:
        n, p = as_trials(n), as_floats(p)
        check_probability(p)
        return discrete.binomial(self.stream, result_shape(size, n, p), n, p)

    def geometric(self, p: Any, size: Any = None) -> Any:
        p = as_floats(p)
        check_probability(p)
        if anywhere(p == 0):
            raise ValueError("p must be positive")
        return discrete.geometric(self.stream, result_shape(size, p), p)

    def shuffle(self, x: Any) -> None:
        selections.shuffle(self.stream, x)


def location_and_scale(loc: Any, scale: Any, size: Any) -> tuple[Any, Any, Shape]:
    loc, scale = as_floats(loc), as_floats(scale)
    check_scale(scale)
    return loc, scale, result_shape(size, loc, scale)


def as_trials(n: Any) -> Any:
    if isinstance(n, np.ndarray) and n.dtype.kind == "f":
        raise TypeError("an array of trial counts must hold integers")
    n = as_ints(n)
    if anywhere(n < 0):
        raise ValueError("n must not be negative")
    return n


def uniform(stream: Stream, low: Any, width: Any, size: Any) -> Any:
    if anywhere(np.logical_not(np.isfinite(width))):
        raise OverflowError("high - low must be finite")
    shape = result_shape(size, width)
    return float_result(low + width * stream.unit(shape), shape)


def integers(stream: Stream, low: Any, high: Any, size: Any, dtype: Any, endpoint: bool) -> Any:
    smallest, largest = integer_limits(dtype)
    if high is None:
        low, high = 0, low
    low, high = as_ints(low), as_ints(high)
    shape = result_shape(size, low, high)
    if shape is not None and math.prod(shape) == 0:
        return np.zeros(shape, dtype=dtype)
    last = high if endpoint else high - 1
    if anywhere(low > last):
        raise ValueError("there is no integer from low to high")
    if anywhere((low < smallest) | (last > largest)):
        raise ValueError("low or high is out of bounds for the dtype")
    span = high - low + 1 if endpoint else high - low
    if shape is not None and anywhere((span <= 0) | (span > 2**63 - 1)):
        raise NotImplementedError("for an array of integers, keep high - low below 2**63")
    values = low + discrete.below(stream, shape, span)
    if shape is not None:
        return np.asarray(values).astype(dtype)
    if dtype is int or dtype is bool:
        return dtype(values)
    return np.dtype(dtype).type(values)


def integer_limits(dtype: Any) -> tuple[int, int]:
    kind = np.dtype(dtype).kind
    bits = 8 * np.dtype(dtype).itemsize
    if kind == "b":
        return 0, 1
    if kind == "u":
        return 0, 2**bits - 1
    if kind == "i":
        return -(2 ** (bits - 1)), 2 ** (bits - 1) - 1
    raise TypeError("dtype must be an integer or boolean type")


def dirichlet(stream: Stream, alpha: Any, size: Any) -> Any:
    if len(alpha) > 0 and np.ndim(alpha) != 1:
        raise ValueError("alpha must be 1-dimensional")
    alpha = as_floats(alpha)
    if np.any(alpha < 0):
        raise ValueError("alpha must not be negative")
    return continuous.dirichlet(stream, dimensions(size), alpha)


def multinomial(stream: Stream, n: Any, pvals: Any, size: Any) -> Any:
    n, pvals = as_trials(n), as_floats(pvals)
    if np.ndim(pvals) == 0 or pvals.shape[-1] == 0:
        raise ValueError("pvals must hold at least one probability")
    check_probability(pvals)
    if anywhere(np.sum(pvals[..., :-1], axis=-1) > 1.0 + 1e-12):
        raise ValueError("sum(pvals[:-1]) must not exceed 1")
    batch = result_shape(size, n, pvals[..., 0])
    return discrete.multinomial(stream, () if batch is None else batch, n, pvals)


def permutation(stream: Stream, x: Any, scalar_error: type[Exception]) -> Any:
    if isinstance(x, (int, np.integer)):
        return selections.random_order(stream, max(int(x), 0))
    if isinstance(x, range):
        return selections.item_at(x, selections.random_order(stream, len(x)))
    items = np.asarray(x)
    if items.ndim == 0:
        raise scalar_error("x must be an integer or at least 1-dimensional")
    return items[selections.random_order(stream, len(items))]


def choice(stream: Stream, a: Any, size: Any, replace: bool, p: Any) -> Any:
    shape = result_shape(size)
    if isinstance(a, range):
        values = selections.item_at(a, chosen_indices(stream, len(a), shape, replace, p))
        return np.int64(values) if shape is None else np.asarray(values)
    if isinstance(a, (int, np.integer)):
        return chosen_indices(stream, int(a), shape, replace, p)
    items = np.asarray(a)
    if items.ndim == 0:
        if items.dtype.kind not in "iu":
            raise ValueError("a must be a sequence or an integer")
        return chosen_indices(stream, int(items), shape, replace, p)
    chosen = items[chosen_indices(stream, len(items), shape, replace, p)]
    if shape is None and items.ndim == 1:
        return chosen
    # A single row would be a view of the population.
    return np.array(chosen, dtype=items.dtype)


def chosen_indices(stream: Stream, length: Any, shape: Shape, replace: bool, p: Any) -> Any:
    count = 1 if shape is None else math.prod(shape)
    if shape is not None and count == 0:
        return np.zeros(shape, dtype=np.int64)
    if length <= 0:
        raise ValueError("cannot choose from an empty population")
    if p is not None:
        p = as_probabilities(p, length)
    if replace or count == 1:
        if p is None:
            return int_result(discrete.below(stream, shape, length), shape)
        return int_result(selections.weighted_indices(stream, shape, np.cumsum(p)), shape)
    if count > length:
        raise ValueError("without replacement, size must not exceed the population")
    if p is None:
        return selections.distinct_indices(stream, length, count).reshape(shape)
    if np.sum(p > 0) < count:
        raise ValueError("without replacement, size must not exceed the nonzero entries of p")
    return selections.distinct_weighted_indices(stream, p, count).reshape(shape)


def as_probabilities(p: Any, length: Any) -> Any:
    """`p` as an array. Its sum may miss 1 by the square root of its type's machine epsilon."""
    mantissa_bits = 52
    if isinstance(p, np.ndarray) and p.dtype == np.float32:
        mantissa_bits = 23
    if isinstance(p, np.ndarray) and p.dtype == np.float16:
        mantissa_bits = 10
    if len(p) != length or np.ndim(p) != 1:
        raise ValueError("p must be a vector as long as the population")
    p = as_floats(p)
    if np.any(p < 0):
        raise ValueError("probabilities must not be negative")
    if not abs(np.sum(p) - 1.0) <= 2.0 ** (-mantissa_bits / 2):
        raise ValueError("probabilities must sum to 1")
    return p
