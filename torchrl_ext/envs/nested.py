"""Finds and replaces the values inside nested containers and objects, by their paths."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

Path = tuple[Any, ...]
NUMBERS = (int, float, np.number, np.bool_)
_SEQUENCES = (list, tuple, deque)


def numeric_leaves(root: Mapping[str, Any], enters: Callable[[type], bool]) -> dict[Path, Any]:
    """The tensors, arrays and numbers under the root.

    It looks into all containers, and into the objects whose class `enters` accepts.
    """
    found: dict[Path, Any] = {}
    seen: set[int] = set()

    def visit(value: Any, path: Path) -> None:
        if isinstance(value, (Tensor, *NUMBERS)):
            found[path] = value
        elif isinstance(value, np.ndarray):
            if value.dtype.kind in "biuf":
                found[path] = value
        elif isinstance(value, tuple) or id(value) not in seen:  # Equal tuples may be one object.
            seen.add(id(value))
            for key, member in _members(value, enters):
                visit(member, (*path, key))

    visit(root, ())
    return found


def put(owner: Any, path: Path, value: Any) -> Any:
    """Replace the value at a path. Returns the owner, or for a tuple a new one."""
    key, rest = path[0], path[1:]
    is_container = isinstance(owner, (Mapping, *_SEQUENCES))
    if rest:
        member = owner[key] if is_container else getattr(owner, key)
        value = put(member, rest, value)
        if value is member:
            return owner
    if isinstance(owner, tuple):
        items = (*owner[:key], value, *owner[key + 1 :])
        return getattr(owner, "_make", type(owner))(items)
    if is_container:
        owner[key] = value
    else:
        object.__setattr__(owner, key, value)  # A frozen dataclass refuses `setattr`.
    return owner


def copied(leaf: Any) -> Any:
    return leaf.detach().clone() if isinstance(leaf, Tensor) else copy.copy(leaf)


def same(first: Any, second: Any) -> bool:
    """Whether two leaves have the same shape and values. NaN equals NaN."""
    if isinstance(first, Tensor) != isinstance(second, Tensor):
        return False
    if not isinstance(first, Tensor):
        return np.array_equal(first, second, equal_nan=True)
    second = second.to(first)
    return first.shape == second.shape and torch.allclose(first, second, 0, 0, equal_nan=True)


def dotted(path: Path) -> str:
    return ".".join(map(str, path))


def _members(value: Any, enters: Callable[[type], bool]) -> list[tuple[Any, Any]]:
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, _SEQUENCES):
        return list(enumerate(value))
    if not enters(type(value)):
        return []
    slots = [name for cls in type(value).__mro__ for name in vars(cls).get("__slots__", ())]
    filled = [(name, getattr(value, name, None)) for name in slots if not name.startswith("__")]
    return [*getattr(value, "__dict__", {}).items(), *filled]
