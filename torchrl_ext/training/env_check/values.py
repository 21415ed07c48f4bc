"""Compares single values with their spaces and specs. Each function yields what is wrong."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor
from torchrl.data import Bounded, Categorical, MultiCategorical

from torchrl_ext.envs.conversion import pick
from torchrl_ext.envs.spaces import Entry
from torchrl_ext.training.env_check.findings import Level


class Misfit(NamedTuple):
    """One way in which an entry is wrong. The report has one line for each `what` and `kind`."""

    what: str
    kind: str
    text: str
    level: Level = Level.FAILED


def of_gymnasium_observation(
    observation: Any, space: spaces.Space, entries: list[Entry]
) -> Iterator[Misfit]:
    if isinstance(space, spaces.Dict) and isinstance(observation, Mapping):
        for name in sorted(observation.keys() - space.spaces.keys(), key=str):
            text = "is not in the observation_space, so the policy does not see it. Add it there."
            yield Misfit(f"observation {name!r}", "unlisted", text, Level.WARNING)
    for entry in entries:
        what = f"observation {entry.name!r}" if entry.path else "observation"
        yield from _of_array(what, pick(observation, entry.path), entry.space)


def of_gymnasium_step(reward: Any, terminated: Any, truncated: Any) -> Iterator[Misfit]:
    if not isinstance(reward, Real):
        text = f"is {_shown(reward)}. Return a float."
        yield Misfit("reward", "type", text, _level_of_one_number(reward))
    if _is_one_number(reward):
        yield from of_numbers("reward", np.asarray(reward).reshape(()))
    for name, flag in (("terminated", terminated), ("truncated", truncated)):
        if not isinstance(flag, bool | np.bool_):
            text = f"is {_shown(flag)}. Return a bool."
            yield Misfit(name, "type", text, _level_of_one_number(flag))


def of_tensor(name: str, value: Tensor, spec: Any, entry: Entry | None) -> Iterator[Misfit]:
    """For a batch. An adapter's specs have no bounds, so those of its `entry` are used."""
    if value.dtype != spec.dtype:
        text = f"is {value.dtype}, and its spec has {spec.dtype}. Convert it, or correct the spec."
        yield Misfit(repr(name), "dtype", text)
    low: Any = None
    high: Any = None
    if entry is not None and isinstance(entry.space, spaces.Box):
        with np.errstate(over="ignore"):
            low, high = entry.space.low.astype(np.float32), entry.space.high.astype(np.float32)
    elif isinstance(spec, Bounded):
        low, high = _array(spec.low), _array(spec.high)
    elif isinstance(spec, MultiCategorical):
        low, high = 0, _array(spec.nvec) - 1
    elif isinstance(spec, Categorical) and spec.n > 0:
        low, high = 0, spec.n - 1
    yield from of_numbers(repr(name), _array(value), low, high)


def of_numbers(what: str, array: Any, low: Any = None, high: Any = None) -> Iterator[Misfit]:
    finite = np.isfinite(array)
    if not finite.all():
        index = _first(~finite)
        text = "Look for a division by zero, an overflow, or a root or log of a negative number."
        yield Misfit(what, "finite", f"is {array[index]}{_at(index)}. {text}")
    if low is None:
        return
    outside = finite & ((array < low) | (array > high))
    if outside.any():
        index = _first(outside)
        least, most = (np.broadcast_to(bound, array.shape)[index] for bound in (low, high))
        text = f"is {array[index]!s}{_at(index)}, outside its bounds [{least!s}, {most!s}]."
        yield Misfit(what, "bounds", f"{text} Clip it, or widen the space.")


def _of_array(what: str, value: Any, space: Any) -> Iterator[Misfit]:
    array = _numbers(value)
    if array is None:
        yield Misfit(what, "type", f"is {_shown(value)}. Return an array of {space.dtype}.")
        return
    if array.shape != space.shape:
        text = f"has the shape {array.shape}, and its space {space.shape}. Make them agree."
        is_one_number = array.size == 1 == np.prod(space.shape)
        yield Misfit(what, "shape", text, Level.WARNING if is_one_number else Level.FAILED)
        if not is_one_number:
            return
        array = array.reshape(space.shape)
    is_fraction = array.dtype.kind == "f" and space.dtype.kind != "f"
    remedy = f"Return np.asarray(..., dtype=np.{space.dtype}), or correct the space."
    if isinstance(space, spaces.Box) and not isinstance(value, np.ndarray | np.generic):
        text = f"is a {type(value).__name__}, not an array. {remedy}"
        yield Misfit(what, "type", text, Level.WARNING)
    elif is_fraction or (isinstance(space, spaces.Box) and not np.can_cast(array, space.dtype)):
        yield Misfit(what, "dtype", f"is {array.dtype}, and its space has {space.dtype}. {remedy}")
    if array.dtype.kind == "f" and space.dtype.kind == "f":
        with np.errstate(over="ignore"):  # The bounds were rounded to this dtype too.
            array = array.astype(space.dtype)
    yield from of_numbers(what, array, *_bounds(space))


def _bounds(space: Any) -> tuple[Any, Any]:
    if isinstance(space, spaces.Box):
        return space.low, space.high
    if isinstance(space, spaces.MultiBinary):
        return 0, 1
    options = space.n if isinstance(space, spaces.Discrete) else space.nvec
    return space.start, space.start + options - 1


def _numbers(value: Any) -> np.ndarray | None:
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError):
        return None
    return array if array.dtype.kind in "biuf" else None


def _is_one_number(value: Any) -> bool:
    array = _numbers(value)
    return array is not None and array.size == 1


def _level_of_one_number(value: Any) -> Level:
    """The adapter takes one number in any form."""
    return Level.WARNING if _is_one_number(value) else Level.FAILED


def _array(tensor: Tensor) -> np.ndarray:
    return (tensor.float() if tensor.dtype is torch.bfloat16 else tensor).numpy(force=True)


def _first(flags: Any) -> tuple[int, ...]:
    return tuple(int(i) for i in np.unravel_index(np.argmax(flags), np.shape(flags)))


def _at(index: tuple[int, ...]) -> str:
    return f" at {list(index)}" if index else ""


def _shown(value: Any) -> str:
    text = " ".join(repr(value).split())
    return f"{text[:60]} ({type(value).__name__})"
