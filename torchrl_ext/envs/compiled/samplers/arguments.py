"""How NumPy's samplers read their parameters and `size`, and which types they return."""

from __future__ import annotations

from typing import Any

import numpy as np

from torchrl_ext.envs.compiled.samplers.stream import Shape


def as_floats(value: Any) -> Any:
    """A float, or a float64 array."""
    if np.ndim(value) == 0:
        return float(value)
    return np.asarray(value, dtype=np.float64)


def as_ints(value: Any) -> Any:
    """An int, or an int64 array."""
    if np.ndim(value) == 0:
        return int(value)
    return np.asarray(value).astype(np.int64)


def anywhere(condition: Any) -> Any:
    return np.any(condition) if isinstance(condition, np.ndarray) else condition


def with_last_axis(value: Any) -> Any:
    """The value, made to broadcast against an array that has one more axis at its end."""
    return value[..., None] if isinstance(value, np.ndarray) else value


def dimensions(size: Any) -> tuple[int, ...]:
    if size is None:
        return ()
    lengths = [size] if np.ndim(size) == 0 else list(size)
    for length in lengths:
        if not isinstance(length, (int, np.integer)):
            raise TypeError("size must be an integer or a sequence of integers")
        if length < 0:
            raise ValueError("negative dimensions are not allowed")
    return tuple([int(length) for length in lengths])


def result_shape(size: Any, *parameters: Any) -> Shape:
    """The shape of a sampler's result, or None where the result is a scalar."""
    shape = dimensions(size)
    broadcast = np.broadcast_shapes(shape, *[np.shape(value) for value in parameters])
    if size is None:
        return None if broadcast == () else broadcast
    if broadcast != shape:
        raise ValueError("the parameters cannot be broadcast to size")
    return shape


def extended(shape: Shape, length: int) -> tuple[int, ...]:
    return (length,) if shape is None else (*shape, length)


def float_result(values: Any, shape: Shape) -> Any:
    return float(values) if shape is None else np.asarray(values)


def int_result(values: Any, shape: Shape) -> Any:
    return int(values) if shape is None else np.asarray(values).astype(np.int64)


def check_scale(scale: Any) -> None:
    if anywhere(scale < 0):
        raise ValueError("the scale must not be negative")


def check_probability(p: Any) -> None:
    if anywhere((p < 0) | (p > 1) | (p != p)):
        raise ValueError("a probability must be from 0 to 1")
