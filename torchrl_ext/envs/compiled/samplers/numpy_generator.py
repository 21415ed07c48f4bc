"""The methods of `numpy.random.Generator`, drawing from a stream."""

from __future__ import annotations

from typing import Any

import numpy as np

from torchrl_ext.envs.compiled.samplers import continuous, numpy_shared
from torchrl_ext.envs.compiled.samplers.arguments import anywhere, as_floats, result_shape
from torchrl_ext.envs.compiled.samplers.stream import BITS, Shape

FLOAT32_BITS = 24


class Generator(numpy_shared.NumpySamplers):
    """Has the distributions, result types and errors of `numpy.random.Generator`."""

    def random(self, size: Any = None, dtype: Any = np.float64) -> Any:
        shape = result_shape(size)
        if np.dtype(dtype) == np.float32:
            # Rounding a float64 could give 1.
            values = (self.stream.bits(shape) >> (BITS - FLOAT32_BITS)) * 2.0**-FLOAT32_BITS
        else:
            values = self.stream.unit(shape)
        return rounded_result(values, shape, dtype)

    def standard_normal(self, size: Any = None, dtype: Any = np.float64) -> Any:
        shape = result_shape(size)
        return rounded_result(continuous.normal(self.stream, shape), shape, dtype)

    def standard_exponential(self, size: Any = None, dtype: Any = np.float64) -> Any:
        shape = result_shape(size)
        return rounded_result(continuous.exponential(self.stream, shape), shape, dtype)

    def uniform(self, low: Any = 0.0, high: Any = 1.0, size: Any = None) -> Any:
        low = as_floats(low)
        width = as_floats(high) - low
        values = numpy_shared.uniform(self.stream, low, width, size)
        if anywhere(width < 0):
            raise ValueError("high must not be below low")
        return values

    def integers(
        self,
        low: Any,
        high: Any = None,
        size: Any = None,
        dtype: Any = np.int64,
        endpoint: bool = False,
    ) -> Any:
        return numpy_shared.integers(self.stream, low, high, size, dtype, endpoint)

    def dirichlet(self, alpha: Any, size: Any = None) -> Any:
        return numpy_shared.dirichlet(self.stream, alpha, size)

    def multinomial(self, n: Any, pvals: Any, size: Any = None) -> Any:
        return numpy_shared.multinomial(self.stream, n, pvals, size)

    def choice(self, a: Any, size: Any = None, replace: bool = True, p: Any = None) -> Any:
        return numpy_shared.choice(self.stream, a, size, replace, p)

    def permutation(self, x: Any) -> Any:
        return numpy_shared.permutation(self.stream, x, np.exceptions.AxisError)


def rounded_result(values: Any, shape: Shape, dtype: Any) -> Any:
    dtype = np.dtype(dtype)
    if dtype != np.float64 and dtype != np.float32:
        raise TypeError("dtype must be float32 or float64")
    if shape is not None:
        return np.asarray(values).astype(dtype)
    return float(np.float32(values)) if dtype == np.float32 else float(values)
