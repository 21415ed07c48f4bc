"""TorchRL specs for Gymnasium spaces."""

from __future__ import annotations

import numpy as np
import torch
from gymnasium import spaces
from torchrl.data import Bounded, Categorical, Composite, MultiCategorical, TensorSpec, Unbounded

from torchrl_ext.errors import UsageError

FLAGS = ("done", "terminated", "truncated")
_RESERVED = {"action", "reward", "next", "collector", *FLAGS}


def flag_specs(num_envs: int, device: torch.device) -> Composite:
    flags = {name: Categorical(2, (num_envs, 1), device, torch.bool) for name in FLAGS}
    return Composite(flags, shape=(num_envs,), device=device)


def observation_spec(space: spaces.Space, num_envs: int, device: torch.device) -> Composite:
    """Entries are float32, but for images, which stay uint8, and discrete ones, which are int64."""
    parts = dict(space.spaces) if isinstance(space, spaces.Dict) else {"observation": space}
    if taken := _RESERVED & parts.keys():
        raise UsageError(
            f"An observation may not be called {min(taken)!r}; rename it in a wrapper."
        )
    specs: dict[str, TensorSpec] = {}
    for name, part in parts.items():
        if isinstance(part, spaces.Dict):
            specs[name] = observation_spec(part, num_envs, device)
        elif isinstance(part, spaces.Box | spaces.MultiBinary):
            image = part.dtype == np.uint8 and len(part.shape) >= 2
            dtype = torch.uint8 if image else torch.float32
            specs[name] = Unbounded((num_envs, *part.shape), device, dtype)
        else:
            specs[name] = _discrete_spec(part, num_envs, device, "observation")
    return Composite(specs, shape=(num_envs,), device=device)


def action_spec(space: spaces.Space, num_envs: int, device: torch.device) -> TensorSpec:
    if isinstance(space, spaces.Box) and np.issubdtype(space.dtype, np.floating):
        shape = (num_envs, *space.shape)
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
