"""NumPy's functions that follow from simpler ones. Each has the signature of the original."""

from __future__ import annotations

import math
from typing import Any

import numpy as np


def _inexact(a: Any) -> Any:
    a = np.asarray(a)
    return a if a.dtype.kind == "f" else a.astype(np.float64)


def mean(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Any:
    total = np.sum(_inexact(np.asarray(a, dtype)), axis, keepdims=keepdims)
    return total / (np.size(a) // max(np.size(total), 1))


def var(a: Any, axis: Any = None, *, ddof: Any = 0, keepdims: bool = False) -> Any:
    total = np.sum(np.square(a - mean(a, axis, keepdims=True)), axis, keepdims=keepdims)
    return total / max(np.size(a) // max(np.size(total), 1) - ddof, 0)


def std(a: Any, axis: Any = None, *, ddof: Any = 0, keepdims: bool = False) -> Any:
    return np.sqrt(var(a, axis, ddof=ddof, keepdims=keepdims))


def average(a: Any, axis: Any = None, weights: Any = None) -> Any:
    if weights is None:
        return mean(a, axis)
    a, weights = np.asarray(a), np.asarray(weights)
    weights = weights.astype(np.result_type(_inexact(a).dtype, weights.dtype))
    if weights.shape != a.shape:
        weights = np.expand_dims(weights, [i for i in range(a.ndim) if i != axis % a.ndim])
    total = np.sum(weights, axis)
    if np.any(total == 0):
        raise ZeroDivisionError
    return np.sum(a * weights, axis) / total


def median(a: Any, axis: Any = None) -> Any:
    rising = np.sort(a, None) if axis is None else np.sort(np.moveaxis(a, axis, -1))
    count = rising.shape[-1]
    middle = mean(rising[..., (count - 1) // 2 : count // 2 + 1], -1)
    return np.where(np.isnan(rising[..., -1]), np.nan, middle)[()]


def quantile(a: Any, q: Any) -> Any:
    rising = np.sort(_inexact(a), None)
    if np.any(q < 0) or np.any(q > 1):
        raise ValueError
    place = np.asarray(q * (len(rising) - 1))
    below = np.floor(place).astype(np.int64)
    low, high = rising[below], rising[np.minimum(below + 1, len(rising) - 1)]
    result = np.where(np.isnan(rising[-1]), np.nan, low + (high - low) * (place - below))
    return result.astype(np.result_type(rising.dtype, q))[()]


def percentile(a: Any, q: Any) -> Any:
    return quantile(a, q / 100)


def ptp(a: Any, axis: Any = None) -> Any:
    return np.max(a, axis) - np.min(a, axis)


def count_nonzero(a: Any, axis: Any = None) -> Any:
    return type(np.count_nonzero([1]))(np.sum(a != 0)) if axis is None else np.sum(a != 0, axis)


def norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    x = np.abs(_inexact(x))
    if ord is None or ord == "fro":
        return np.sqrt(np.sum(x * x, axis, keepdims=keepdims))
    if (axis is None and np.ndim(x) != 1) or isinstance(axis, tuple):
        raise NotImplementedError
    if abs(ord) == math.inf:
        return (np.max if ord > 0 else np.min)(x, axis, keepdims=keepdims)
    if ord == 0:
        return np.sum((x != 0).astype(x.dtype), axis, keepdims=keepdims)
    return np.sum(x**ord, axis, keepdims=keepdims) ** (1 / ord)


def dot(a: Any, b: Any) -> Any:
    if np.ndim(a) == 0 or np.ndim(b) == 0:
        return np.asarray(a) * np.asarray(b)
    if np.ndim(b) > 2:
        raise NotImplementedError
    return a @ b


def inner(a: Any, b: Any) -> Any:
    return dot(a, np.transpose(b))


def outer(a: Any, b: Any) -> Any:
    return np.ravel(a)[:, None] * np.ravel(b)


def cross(a: Any, b: Any) -> Any:
    if a.shape[-1] == b.shape[-1] == 2:
        return np.asarray(a[..., 0] * b[..., 1] - a[..., 1] * b[..., 0])
    if not a.shape[-1] == b.shape[-1] == 3:
        raise NotImplementedError
    following, before = [1, 2, 0], [2, 0, 1]
    return a[..., following] * b[..., before] - a[..., before] * b[..., following]


def trace(a: Any) -> Any:
    return np.sum(np.diagonal(a), -1)


def _eliminated(a: Any, b: Any) -> tuple[Any, Any, Any]:
    """Gauss and Jordan's method with row pivots: the solution, the determinant and a flag."""
    count = len(a)
    if a.shape != (count, count):
        raise NotImplementedError
    rows, determinant, is_singular = np.concatenate([a, b], 1).astype(np.float64), 1.0, False
    for k in range(count):
        best = k + np.argmax(np.abs(rows[k:, k]))
        pivot = rows[best].copy()
        rows[best] = rows[k]
        determinant = determinant * (pivot[k] if best == k else -pivot[k])
        is_singular = is_singular | (pivot[k] == 0)
        pivot = pivot / pivot[k]
        rows = rows - rows[:, k : k + 1] * pivot
        rows[k] = pivot
    return rows[:, count:], determinant, is_singular


def solve(a: Any, b: Any) -> Any:
    solution, _, is_singular = _eliminated(a, b.reshape(len(b), -1))
    if is_singular:
        raise np.linalg.LinAlgError
    return solution.reshape(b.shape).astype(np.result_type(_inexact(a).dtype, _inexact(b).dtype))


def inv(a: Any) -> Any:
    return solve(a, np.eye(len(a), dtype=a.dtype))


def det(a: Any) -> Any:
    _, determinant, is_singular = _eliminated(a, a[:, :0])
    return _inexact(a).dtype.type(0.0 if is_singular else determinant)


def diff(a: Any, n: int = 1, axis: int = -1) -> Any:
    a = np.moveaxis(a, axis, -1)
    for _ in range(n):
        a = a[..., 1:] != a[..., :-1] if a.dtype == bool else a[..., 1:] - a[..., :-1]
    return np.moveaxis(a, -1, axis)


def roll(a: Any, shift: Any, axis: Any = None) -> Any:
    if axis is None:
        return roll(np.ravel(a), shift, 0).reshape(np.shape(a))
    if isinstance(axis, tuple | list):
        for one_shift, one_axis in np.broadcast_to(np.array([shift, axis]).T, (len(axis), 2)):
            a = roll(a, one_shift, int(one_axis))
        return a
    count = a.shape[axis]
    return take(a, (np.arange(count) - int(shift)) % max(count, 1), axis)


def take(a: Any, indices: Any, axis: Any = None) -> Any:
    if axis is None:
        return np.ravel(a)[np.asarray(indices)]
    return a[(*[slice(None)] * (axis % a.ndim), np.asarray(indices))]


def searchsorted(a: Any, v: Any, side: str = "left") -> Any:
    v = np.expand_dims(v, -1)
    if np.any(a[1:] < a[:-1]) or np.any(np.isnan(v)):
        raise NotImplementedError
    return np.sum(a < v if side == "left" else a <= v, -1)


def digitize(x: Any, bins: Any, right: bool = False) -> Any:
    return searchsorted(bins, x, "left" if right else "right")


def interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Any:
    x, xp, fp = np.asarray(x, np.float64), xp.astype(np.float64), fp.astype(np.float64)
    i = np.clip(searchsorted(xp, x, "right") - 1, 0, max(len(xp) - 2, 0))
    following = np.minimum(i + 1, len(xp) - 1)
    result = (fp[following] - fp[i]) / (xp[following] - xp[i]) * (x - xp[i]) + fp[i]
    result = np.where(x >= xp[-1], fp[-1], result)
    result = np.where(x > xp[-1], fp[-1] if right is None else right, result)
    return np.where(x < xp[0], fp[0] if left is None else left, result)[()]


def linspace(start: Any, stop: Any, num: int = 50, endpoint: bool = True, dtype: Any = None) -> Any:
    kind = _inexact(np.asarray(0, np.result_type(start, stop))).dtype
    steps = np.arange(num, dtype=kind).reshape(-1, *[1] * np.ndim(stop - start))
    values = steps * ((kind.type(stop) - start) / max(num - endpoint, 1)) + start
    if endpoint and num > 1:
        values[-1] = stop
    return (
        values
        if dtype is None
        else (np.floor(values) if np.dtype(dtype).kind in "iu" else values).astype(dtype)
    )


def polyval(p: Any, x: Any) -> Any:
    x = np.asarray(x)
    result = np.zeros_like(x)
    for coefficient in p:
        result = result * x + coefficient
    return result


def isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
    b = float(b) if type(b) in (int, float) else _inexact(b)
    is_near = (np.abs(a - b) <= atol + rtol * abs(b)) & np.isfinite(b)
    return is_near | (a == b) | (np.isnan(a) & np.isnan(b) & equal_nan)


def allclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
    return bool(np.all(isclose(a, b, rtol, atol, equal_nan)))


def array_equal(a1: Any, a2: Any) -> Any:
    return np.shape(a1) == np.shape(a2) and bool(np.all(np.asarray(a1) == np.asarray(a2)))


def isin(element: Any, test_elements: Any) -> Any:
    return np.asarray(np.any(np.expand_dims(element, -1) == np.ravel(test_elements), -1))


def nan_to_num(x: Any, *, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    x = np.array(x)
    if x.dtype.kind == "f":
        largest, is_nan, is_high, is_low = np.finfo(x.dtype).max, x != x, x == np.inf, x == -np.inf
        x = np.where(is_nan, x.dtype.type(nan), x)
        x = np.where(is_high, largest if posinf is None else x.dtype.type(posinf), x)
        x = np.where(is_low, -largest if neginf is None else x.dtype.type(neginf), x)
    return x[()] if x.ndim == 0 else x


def argwhere(a: Any) -> Any:
    return np.stack(np.nonzero(a), 1)


def flatnonzero(a: Any) -> Any:
    return np.nonzero(np.ravel(a))[0]


def unravel_index(indices: Any, shape: Any) -> Any:
    if np.any(indices < 0) or np.any(indices >= math.prod(shape)):
        raise ValueError
    flat = np.asarray(indices, np.int64)
    return tuple(flat // math.prod(shape[i + 1 :]) % size for i, size in enumerate(shape))


def ravel_multi_index(multi_index: Any, dims: Any) -> Any:
    flat = np.int64(0)
    for index, size in zip(multi_index, dims, strict=True):
        if np.any(index < 0) or np.any(index >= size):
            raise ValueError
        flat = flat * size + index
    return flat


def bincount(x: Any, *, minlength: int = 0) -> Any:
    if np.any(x < 0):
        raise ValueError
    return np.sum(np.arange(max(minlength, int(np.max(x)) + 1))[:, None] == x, 1)


_BY_NAME = (
    *(mean, var, std, average, median, quantile, percentile, ptp, count_nonzero, dot, inner, outer),
    *(cross, trace, diff, roll, take, searchsorted, digitize, interp, linspace, polyval, isclose),
    *(allclose, array_equal, isin, nan_to_num, argwhere, flatnonzero, unravel_index, bincount),
    ravel_multi_index,
)
FUNCTIONS: dict[Any, Any] = {getattr(np, each.__name__): each for each in _BY_NAME}
FUNCTIONS |= {getattr(np.linalg, each.__name__): each for each in (norm, solve, inv, det)}
# How many of the first arguments are numbers or arrays, where that is more than one.
ARRAY_ARGUMENTS: dict[Any, int] = {
    **dict.fromkeys((dot, inner, outer, cross, solve, searchsorted, digitize, linspace), 2),
    **dict.fromkeys((polyval, isclose, allclose, array_equal, isin, quantile, percentile), 2),
    interp: 3,
}
