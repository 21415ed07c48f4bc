"""The functions of `numpy.random`, drawing from a stream."""

from __future__ import annotations

from typing import Any

import numpy as np

from torchrl_ext.envs.compiled.samplers import continuous, numpy_shared
from torchrl_ext.envs.compiled.samplers.arguments import as_floats, float_result, result_shape


class RandomState(numpy_shared.NumpySamplers):
    """Has the distributions, result types and errors of the functions of `numpy.random`."""

    def random(self, size: Any = None) -> Any:
        return self.stream.unit(result_shape(size))

    random_sample = random
    ranf = random
    sample = random

    def rand(self, *args: int) -> Any:
        return self.random(args if args else None)

    def standard_normal(self, size: Any = None) -> Any:
        shape = result_shape(size)
        return float_result(continuous.normal(self.stream, shape), shape)

    def randn(self, *args: int) -> Any:
        return self.standard_normal(args if args else None)

    def standard_exponential(self, size: Any = None) -> Any:
        shape = result_shape(size)
        return float_result(continuous.exponential(self.stream, shape), shape)

    def uniform(self, low: Any = 0.0, high: Any = 1.0, size: Any = None) -> Any:
        low = as_floats(low)
        return numpy_shared.uniform(self.stream, low, as_floats(high) - low, size)

    def randint(self, low: Any, high: Any = None, size: Any = None, dtype: Any = int) -> Any:
        return numpy_shared.integers(self.stream, low, high, size, dtype, False)

    def dirichlet(self, alpha: Any, size: Any = None) -> Any:
        values = numpy_shared.dirichlet(self.stream, alpha, size)
        if np.any(as_floats(alpha) == 0):
            raise ValueError("alpha must be positive")
        return values

    def multinomial(self, n: Any, pvals: Any, size: Any = None) -> Any:
        if np.ndim(n) != 0 or np.ndim(pvals) == 0:
            raise TypeError("n must be a scalar, and pvals a sequence")
        if np.ndim(pvals) > 1:
            raise ValueError("pvals must be 1-dimensional")
        return numpy_shared.multinomial(self.stream, n, pvals, size)

    def choice(self, a: Any, size: Any = None, replace: bool = True, p: Any = None) -> Any:
        if not isinstance(a, range) and np.ndim(a) > 1:
            raise ValueError("a must be 1-dimensional")
        return numpy_shared.choice(self.stream, a, size, replace, p)

    def permutation(self, x: Any) -> Any:
        return numpy_shared.permutation(self.stream, x, IndexError)
