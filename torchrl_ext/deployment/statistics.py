"""The statistics by which a policy's env scaled its observations. They are part of the policy."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torchrl.envs import EnvBase

from torchrl_ext.envs.scaling import is_scaled
from torchrl_ext.envs.spaces import as_key
from torchrl_ext.envs.state import save_state
from torchrl_ext.errors import UsageError
from torchrl_ext.modules.agent import Agent

REMEDY = "Train with model.normalize_observations in place of the env's own statistics."


class Scale(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, mean: Tensor, std: Tensor, low: float, high: float) -> None:
        super().__init__()
        self.register_buffer("mean", mean.clone())
        self.register_buffer("std", std.clone())
        self.low, self.high = low, high

    def forward(self, values: Tensor) -> Tensor:
        return ((values - self.mean) / self.std).clamp(self.low, self.high)


def take_over_scaling(agent: Agent, scaling: dict[str, Any]) -> None:
    """Make an agent scale observations itself, as its env did."""
    if scaling["obstacle"]:
        raise UsageError(
            f"This policy cannot act without its env, where {scaling['obstacle']}. `torchrl-ext "
            f"eval` still works. {REMEDY}"
        )
    observations = agent.observations
    for place, name in enumerate(observations.names):
        if (entry := scaling["entries"].get(as_key(observations.keys[name]))) is not None:
            observations.parts[place] = nn.Sequential(Scale(**entry), observations.parts[place])


def refuse_other_scaling(env: EnvBase, saved_env: dict[str, Any], problem: str) -> None:
    """Stop unless an env, which has been restored, scales observations as the saved one did."""
    if "scaling" not in saved_env["state"]:  # Format 1 kept no statistics.
        return
    before, now = saved_env["state"]["scaling"], save_state(env)["scaling"]
    had, has = before is None or is_scaled(before), is_scaled(now)
    if had != has:
        raise UsageError(
            f"{problem} this env: {'its own' if had else 'this one'} scales observations by "
            f"statistics, as NormalizeObservation does, and {'this one' if had else 'its own'} "
            "does not. Give the env the wrappers and transforms that it was trained with."
        )
    if had and before and before["entries"] and not _are_close(before, now):
        raise UsageError(
            f"{problem} this env: it scales observations by other statistics. Give it the "
            "wrappers and transforms that the policy was trained with."
        )


def _are_close(*scalings: dict[str, Any]) -> bool:
    def values(scaling: dict[str, Any]) -> Iterable[Tensor]:
        for entry in scaling["entries"].values():
            yield from map(torch.as_tensor, entry.values())

    first, second = map(list, map(values, scalings))
    pairs = zip(first, second, strict=False)
    return len(first) == len(second) and all(
        a.shape == b.shape and torch.allclose(a, b, 1e-3, 1e-6) for a, b in pairs
    )
