"""Between what a simulator gives and takes, and the tensors of the specs.

The adapters do this in NumPy or in torch, and exported policies in torch, all by the code here.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from torchrl_ext.envs.spaces import Entry, Key, Path, children
from torchrl_ext.errors import UsageError


def pick(observation: Any, path: Path) -> Any:
    """The part of nested dicts and tuples at this path."""
    try:
        for name in path:
            observation = observation[name]
    except (KeyError, IndexError, TypeError):
        raise UsageError(
            f"The observation has no {'.'.join(map(str, path))!r}, which its space lists. Return "
            "every entry of the space, in the same dicts and tuples."
        ) from None
    return observation


def assemble(space: spaces.Space, part: Callable[[Path], Any], path: Path = ()) -> Any:
    """The dicts and tuples of a space, with `part(path)` for each array."""
    if (inner := children(space)) is None:
        return part(path)
    parts = {name: assemble(each, part, (*path, name)) for name, each in inner}
    return parts if isinstance(space, spaces.Dict) else tuple(parts.values())


def take(batch: Any, rows: Any) -> Any:
    """Some envs' part of a batch of observations or actions."""
    if isinstance(batch, Mapping):
        return {name: take(part, rows) for name, part in batch.items()}
    return tuple(take(part, rows) for part in batch) if isinstance(batch, tuple) else batch[rows]


def fits(given: tuple[int, ...], shape: tuple[int, ...], batched: int) -> bool:
    """Nothing is broadcast; only one number may come in any shape. `batched` is as for `fitted`."""
    is_one_number = {*given[batched:], *shape[batched:]} <= {1}
    return given == shape or (is_one_number and given[:batched] == shape[:batched])


def fitted(values: Any, shape: tuple[int, ...], batched: int, what: str) -> Any:
    """The values, in this shape, if theirs `fits` it.

    Args:
        values: An array or a tensor.
        shape: The shape that they should have.
        batched: How many of its first dimensions count envs: 0 or 1.
        what: Names the values in an error message.
    """
    if values.shape == shape:
        return values
    if fits(values.shape, shape, batched):
        return values.reshape(shape)
    each = f" for {shape[0]} envs" if batched else ""
    raise UsageError(
        f"The env gave {what} of shape {tuple(values.shape)}{each}, and it has to be "
        f"{tuple(shape)}. Return that shape, or correct the env's space."
    )


def as_array(values: Any, what: str) -> np.ndarray:
    try:
        array = np.asarray(values)
        return array.astype(np.float64) if array.dtype.kind not in "biuf" else array
    except (TypeError, ValueError, RuntimeError) as error:
        raise UsageError(
            f"The env gave {what} that is no array of numbers of one shape: {error}"
        ) from None


def from_env(entry: Entry, values: Any) -> Any:
    """An observation's values, counted from 0."""
    return values if (start := entry.start) is None else values - _like(start, values)


class ActionEncoder:
    """Copies a batch of actions into the form of the space: its dtypes, starts and nesting.

    Attributes:
        scalars: The paths of the parts that are arrays of no dimensions.
    """

    def __init__(self, space: spaces.Space, entries: list[Entry]) -> None:
        self._space = space
        self.scalars = {
            e.path for e in entries if not (e.shape or isinstance(e.space, spaces.Discrete))
        }
        self._parts = {
            e.path: (e.key, e.space.dtype, e.start, inexact_bounds(e.space)) for e in entries
        }

    def __call__(self, action: Any | Mapping[Key, Any]) -> Any:
        """It takes one array or tensor, or for a Dict or a Tuple one for each key."""
        if () in self._parts:
            return self._encode(action, ())
        return assemble(self._space, lambda path: self._encode(action[self._parts[path][0]], path))

    def single(self, action: Any) -> Any:
        """One env's encoded action. A Box holds arrays, also where NumPy gives a bare number."""

        def part(path: Path) -> Any:
            value = pick(action, path)
            is_bare = path in self.scalars and isinstance(value, np.generic)
            return np.asarray(value) if is_bare else value

        return assemble(self._space, part)

    def _encode(self, given: Any, path: Path) -> Any:
        _, dtype, start, bounds = self._parts[path]
        values = given if start is None else given + _like(start, given)
        if isinstance(values, Tensor):
            values, where = values.to(torch.from_numpy(np.zeros(0, dtype)).dtype), torch.where
        else:
            values, where = values.astype(dtype), np.where  # type: ignore[assignment]
        for rounded, exact in bounds:
            values = where(given == _like(rounded, given), _like(exact, given), values)
        return values


def inexact_bounds(space: Any) -> list[tuple[np.ndarray, np.ndarray]]:
    """Bounds that float32 cannot hold, with their float32, which may lie just outside."""
    if not (isinstance(space, spaces.Box) and space.dtype == np.float64):
        return []
    with np.errstate(over="ignore"):
        pairs = [(bound.astype(np.float32), bound) for bound in (space.low, space.high)]
    return [(rounded, exact) for rounded, exact in pairs if (rounded != exact).any()]


def _like(array: np.ndarray, other: Any) -> Any:
    return torch.tensor(array, device=other.device) if isinstance(other, Tensor) else array
