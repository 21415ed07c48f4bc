"""TorchRL specs for Gymnasium spaces."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torchrl.data import Bounded, Categorical, Composite, MultiCategorical, TensorSpec, Unbounded

from torchrl_ext.errors import UsageError

FLAGS = ("done", "terminated", "truncated")
_RESERVED = {"action", "reward", "next", "collector", "info", "has_info", *FLAGS}

Path = tuple[str, ...]


def flag_specs(num_envs: int, device: torch.device) -> Composite:
    flags = {name: Categorical(2, (num_envs, 1), device, torch.bool) for name in FLAGS}
    return Composite(flags, shape=(num_envs,), device=device)


def observation_parts(space: spaces.Space) -> list[tuple[Path, Path, Any]]:
    """For each entry: its key here, its path in the simulator's dict, and any first value."""
    leaves = dict(_leaves(space, ()))
    if not leaves:
        raise UsageError(f"The observation space {space} is empty.")
    if len(leaves) > 1 and (taken := _RESERVED & {path[0] for path in leaves}):
        raise UsageError(
            f"An observation may not be called {min(taken)!r}; rename it in a wrapper."
        )
    return [
        (path if len(leaves) > 1 else ("observation",), path, first if np.any(first) else None)
        for path, first in ((path, first_value(leaf)) for path, leaf in leaves.items())
    ]


def observation_spec(
    space: spaces.Space, infos: dict[str, tuple[int, ...]], num_envs: int, device: torch.device
) -> Composite:
    """Entries are float32, but for images, which stay uint8, and discrete ones, which are int64."""
    spec, leaves = Composite(shape=(num_envs,), device=device), dict(_leaves(space, ()))
    for key, path, _ in observation_parts(space):
        if isinstance(part := leaves[path], spaces.Box | spaces.MultiBinary):
            image = part.dtype == np.uint8 and len(part.shape) >= 2
            dtype = torch.uint8 if image else torch.float32
            spec[key] = Unbounded((num_envs, *part.shape), device, dtype)
        else:
            spec[key] = _discrete_spec(part, num_envs, device, "observation")
    for name, shape in infos.items():
        spec["info", name] = Unbounded((num_envs, *(shape or (1,))), device, torch.float32)
        spec["has_info", name] = Categorical(2, (num_envs, 1), device, torch.bool)
    return spec


def info_shapes(keys: Sequence[str] | Mapping[str, Sequence[int]]) -> dict[str, tuple[int, ...]]:
    if isinstance(keys, str) or not all(isinstance(k, str) and k[:1] not in "_" for k in keys):
        raise UsageError(f"info_keys is a list of names that do not start with '_', not {keys!r}.")
    return {name: tuple(keys[name]) if isinstance(keys, Mapping) else () for name in keys}


def box_like(space: Any) -> spaces.Space:
    """Gymnasium's form of another library's Box."""
    low, high = (np.full(space.shape, bound, np.float32) for bound in (space.low, space.high))
    return spaces.Box(low, high)


def space_of(batch: Any) -> spaces.Space:
    """The space of one env, from a batch of observations as tensors."""
    if isinstance(batch, Mapping):
        return spaces.Dict([(name, space_of(part)) for name, part in batch.items()])
    if not isinstance(batch, torch.Tensor):
        raise UsageError(
            f"An observation of type {type(batch).__name__} is not supported. It has to be a "
            "tensor, or a dict of them."
        )
    if batch.dtype is torch.uint8:
        return spaces.Box(0, 255, batch.shape[1:], np.uint8)
    return spaces.Box(-np.inf, np.inf, batch.shape[1:])


def _leaves(space: spaces.Space, path: Path) -> Iterator[tuple[Path, spaces.Space]]:
    if isinstance(space, spaces.Dict):
        for name, part in space.spaces.items():
            yield from _leaves(part, (*path, name))
    else:
        yield path, space


def action_spec(space: spaces.Space, num_envs: int, device: torch.device) -> TensorSpec:
    if isinstance(space, spaces.Box) and np.issubdtype(space.dtype, np.floating):
        shape = (num_envs, *space.shape)
        if not (space.bounded_below.any() or space.bounded_above.any()):
            return Unbounded(shape, device, torch.float32)
        low, high = (
            torch.tensor(x, dtype=torch.float32).expand(shape) for x in (space.low, space.high)
        )
        return Bounded(low, high, shape, device, torch.float32)
    return _discrete_spec(space, num_envs, device, "action")


def first_value(space: spaces.Space) -> np.ndarray | int:
    """Specs count from 0, where a discrete space may start anywhere."""
    return space.start if isinstance(space, spaces.Discrete | spaces.MultiDiscrete) else 0


def _discrete_spec(
    space: spaces.Space, num_envs: int, device: torch.device, role: str
) -> TensorSpec:
    if isinstance(space, spaces.Discrete):
        return Categorical(int(space.n), (num_envs,), device)
    if isinstance(space, spaces.MultiDiscrete) and space.nvec.ndim == 1:
        counts = torch.tensor(space.nvec, dtype=torch.int64).expand(num_envs, -1)
        return MultiCategorical(counts, counts.shape, device, remove_singleton=False)
    raise UsageError(
        f"The {role} space {space} ({type(space).__name__}) is not supported. Wrap the env so that "
        "it has Box, Discrete or MultiDiscrete spaces, or a Dict of them as its observation."
    )
