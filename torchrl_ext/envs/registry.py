"""From an env's name to the adapter that builds it."""

from __future__ import annotations

from importlib import import_module
from typing import Any

import torch
from torchrl.envs import EnvBase

from torchrl_ext.devices import Device, resolve_device
from torchrl_ext.devices.resolve import HOST
from torchrl_ext.errors import UsageError, nearest

# Each module has `make(name, num_envs, device, **kwargs)`, and is imported only when asked for.
ADAPTERS = {"gym": "gym", "torch": "tasks", "py": "factory"}
ON_HOST = {"gym"}  # These simulate on the CPU, whatever device their tensors are put on.


def make_env(
    name: str,
    num_envs: int = 1,
    device: str | torch.device | Device = "cpu",
    seed: int | None = None,
    **kwargs: Any,
) -> EnvBase:
    """Build a TorchRL env with the batch size `[num_envs]`.

    Args:
        name: "gym:ID" or a bare ID, "gym:package:ID", "torch:CartPole", "torch:Pendulum", or
            "py:MODULE_OR_FILE:FACTORY" for a `factory(num_envs, device, **kwargs)`.
        num_envs: How many envs step together.
        device: Where its tensors lie.
        seed: Passed to `set_seed`, unless None.
        **kwargs: For the simulator or the factory.

    Raises:
        ValueError: The name, the count or the device is wrong.
    """
    return _make(name, num_envs, resolve_device(device), seed, kwargs)


def env_for_policy_on(
    name: str, num_envs: int, device: Device, seed: int, kwargs: dict[str, Any]
) -> EnvBase:
    """An env that lies on the policy's device if it can simulate there, or else on the host."""
    return _make(name, num_envs, HOST if split_name(name)[0] in ON_HOST else device, seed, kwargs)


def _make(
    name: str, num_envs: int, handle: Device, seed: int | None, kwargs: dict[str, Any]
) -> EnvBase:
    if isinstance(num_envs, bool) or not isinstance(num_envs, int) or num_envs < 1:
        raise UsageError(f"num_envs must be a whole number of at least 1, not {num_envs!r}.")
    family, rest = split_name(name)
    adapter = import_module(f"{__package__}.{ADAPTERS[family]}")
    with handle.activate():
        env = adapter.make(rest, num_envs, handle, **kwargs)
        if seed is not None:
            env.set_seed(seed)
    return env


def split_name(name: str) -> tuple[str, str]:
    if not isinstance(name, str) or not name.strip():
        raise UsageError(f"An env's name is text such as 'gym:CartPole-v1', not {name!r}.")
    family, colon, rest = name.strip().partition(":")
    if not colon:
        return "gym", family
    if family.lower() not in ADAPTERS:
        raise UsageError(
            f"Unknown kind of env {family!r} in {name!r}.{nearest(family, ADAPTERS)} "
            f"The kinds are {', '.join(ADAPTERS)}; an ID from a package is gym:package:ID."
        )
    return family.lower(), rest.strip()
