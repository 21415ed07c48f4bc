"""Reads the entries of a simulator's `info` that the user has asked for."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchrl_ext.errors import UsageError

# In place of a shape, None stands for the mean of whatever numbers the entry holds.
InfoKeys = Sequence[str] | Mapping[str, Sequence[int] | None]
Shape = tuple[int, ...] | None


def info_shapes(keys: InfoKeys) -> dict[str, Shape]:
    if isinstance(keys, str) or not all(isinstance(k, str) and k[:1] not in "_" for k in keys):
        raise UsageError(f"info_keys is a list of names that do not start with '_', not {keys!r}.")
    shapes = keys if isinstance(keys, Mapping) else dict.fromkeys(keys, ())
    return {name: None if shape is None else tuple(shape) for name, shape in shapes.items()}


def look_up(info: Any, name: str) -> tuple[Any, Any] | None:
    """An entry's values, and which envs of a batch have one. None if it is absent."""
    present = True
    for part in (name,) if name in info else name.split("."):
        if not isinstance(info, Mapping) or part not in info:
            return None
        info, present = info[part], info.get(f"_{part}", present)
    return None if info is None else (info, present)


def read_one(name: str, value: Any, shape: Shape) -> np.ndarray | float | None:
    """One env's value. None if it is not defined."""
    if isinstance(value, int | float) and not shape:
        return value if math.isfinite(value) else None
    try:
        array = np.asarray(value.detach().cpu() if isinstance(value, Tensor) else value, np.float32)
        if shape is None:
            array = array[np.isfinite(array)]
            return float(array.mean()) if array.size else None
        return array.reshape(shape or (1,)) if np.isfinite(array).all() else None
    except (TypeError, ValueError):
        if shape is None:
            return None
        raise _misfit(name, shape) from None


def read_all(name: str, values: Any, shape: Shape, count: int, at: torch.device) -> Tensor:
    """The values of `count` envs as [envs, *shape], with NaN where they are not defined."""
    if isinstance(values, int | float):  # This needs no upload.
        values = torch.full((), float(values), device=at)
    elif not isinstance(values, Tensor) and getattr(values, "dtype", "O") == "O":
        listed = isinstance(values, np.ndarray | list | tuple) and len(values) == count
        each = [read_one(name, value, shape) for value in (values if listed else [values] * count)]
        size = shape or (1,)
        values = np.array([np.full(size, np.nan if x is None else x, np.float32) for x in each])
    try:
        tensor = torch.as_tensor(values, dtype=torch.float32, device=at)
        if tensor.ndim == 0:
            return tensor.expand(count, *(shape or (1,)))
        if shape is not None:
            return tensor.reshape(count, *(shape or (1,)))
    except (TypeError, ValueError, RuntimeError):
        if shape is not None:
            raise _misfit(name, shape) from None
        return torch.full((count, 1), torch.nan, device=at)
    rows = tensor.reshape(count if len(tensor) == count else 1, -1)
    finite = rows.isfinite()
    return (rows.where(finite, 0).sum(1, True) / finite.sum(1, True)).expand(count, 1)


def _misfit(name: str, shape: tuple[int, ...]) -> UsageError:
    return UsageError(
        f"info[{name!r}] does not hold numbers of shape {list(shape)} for each env. "
        f"For an array, give its shape: info_keys={{{name!r}: [...]}}."
    )
