"""An env's action specs, as the flat continuous and discrete samples that a head draws."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor, nn
from torchrl.data import Bounded, Categorical, MultiCategorical, OneHot, Unbounded
from torchrl.envs import EnvBase

from torchrl_ext.errors import UsageError

Specs = dict[Any, Any]  # The spec of each part of the action, by its key.
Actions = dict[Any, Tensor]

MOST_COMBINATIONS = 4096  # Of discrete actions, if a network has an output for each.
MOST_INTEGER_CHOICES = 64  # PPO takes a wider range of whole numbers for a continuous one.


def action_specs(env: EnvBase) -> Specs:
    if env.reward_keys != ["reward"] or "done" not in env.done_keys or not env.action_keys:
        raise UsageError(
            "Training takes an env with one 'reward' and 'done' at the top level; this one has "
            f"{env.action_keys} and {env.reward_keys}. SyncDataCollector takes any env."
        )
    return dict(env.full_action_spec.items(True, True))


def choices(spec: Any, most: float = MOST_INTEGER_CHOICES) -> list[int]:
    """How many options each entry of a discrete action has; nothing for any other action."""
    size = math.prod(spec.shape[1:])
    if isinstance(spec, MultiCategorical):
        return spec.nvec.expand(spec.shape)[0].flatten().tolist()
    if isinstance(spec, Categorical):
        return [spec.n] * size
    if isinstance(spec, Bounded) and not spec.dtype.is_floating_point:
        low, high = (bound.tolist() for bound in _bounds(spec))
        counts = [top - bottom + 1 for bottom, top in zip(low, high, strict=True)]
        return counts if max(counts) <= most else []
    return [size] if type(spec) is OneHot and size == spec.n else []


def is_numeric(spec: Any) -> bool:
    return isinstance(spec, Bounded | Unbounded)


def bounded_specs(env: EnvBase, algorithm: str, has_range: bool) -> Specs:
    specs = action_specs(env)
    for spec in specs.values():
        low, high = float_bounds({"": spec})
        if not (is_numeric(spec) and (has_range or (high - low).isfinite().all())):
            others = "sac, dqn or ppo" if all(map(choices, specs.values())) else "ppo"
            remedy = "For those,"
            if is_numeric(spec):
                remedy = "State their range, as in model.action_range=1, or"
            raise UsageError(
                f"{algorithm} needs continuous actions with finite bounds, and this env's are "
                f"{type(spec).__name__}. {remedy} use {others}."
            )
    return specs


def joint_specs(env: EnvBase, algorithm: str) -> Specs:
    """Discrete actions whose combinations are few enough to be listed."""
    specs = action_specs(env)
    each = [choices(spec, MOST_COMBINATIONS) for spec in specs.values()]
    counts = [count for part in each for count in part]
    if not all(each) or (counts[1:] and math.prod(counts) > MOST_COMBINATIONS):
        kinds = ", ".join(
            f"{type(s).__name__} of shape {list(s.shape[1:])}" for s in specs.values()
        )
        raise UsageError(
            f"{algorithm} needs one discrete action, or several with at most {MOST_COMBINATIONS:,} "
            f"combinations, and this env's is {kinds}. "
            f"Use ppo{'' if counts else ', sac or td3'}."
        )
    return specs


def float_bounds(specs: Specs) -> tuple[Tensor, Tensor]:
    """The lowest and the highest value of each number of the action."""
    lows, highs = zip(*map(_bounds, specs.values()), strict=True)
    return torch.cat([x.float() for x in lows]), torch.cat([x.float() for x in highs])


def _bounds(spec: Any) -> tuple[Tensor, Tensor]:
    ends: Any = torch.tensor([-math.inf, math.inf], device="cpu")
    if isinstance(spec, Bounded):
        ends = spec.low, spec.high
    low, high = (end.expand(spec.shape)[0].flatten().cpu().clone() for end in ends)
    return low, high


class Part(nn.Module):
    """Gives some columns of a sample the shape and the dtype of their spec.

    Args:
        key: The action's key.
        spec: The action's spec.
        chosen: Whether the columns count options from 0, or else are the numbers themselves.
    """

    low: Tensor | None
    high: Tensor | None

    def __init__(self, key: Any, spec: Any, chosen: bool) -> None:
        super().__init__()
        self.key, self.shape, self.dtype = key, tuple(spec.shape[1:]), spec.dtype
        self.chosen, self.one_hot = chosen, isinstance(spec, OneHot)
        self.columns = 1 if self.one_hot else math.prod(self.shape)
        whole = isinstance(spec, Bounded) and not spec.dtype.is_floating_point
        low, high = (bound.long() for bound in _bounds(spec)) if whole else (None, None)
        self.register_buffer("low", low, persistent=False)
        self.register_buffer("high", high, persistent=False)

    def forward(self, values: Tensor) -> Tensor:
        if self.one_hot:
            values = values == torch.arange(self.shape[-1], device=values.device)
        elif self.low is not None and self.chosen:
            values = values + self.low
        elif not (self.chosen or self.dtype.is_floating_point):
            values = values.round().long()
            values = values if self.low is None else values.clamp(self.low, self.high)
        return values.reshape(-1, *self.shape).to(self.dtype)

    def inverse(self, action: Tensor) -> Tensor:
        values = action.unsqueeze(-1).flatten(1)
        if self.one_hot:
            return values.long().argmax(-1, keepdim=True)
        return values - self.low if self.low is not None and self.chosen else values


class Parts(nn.ModuleList):
    """Splits flat samples into the actions of these specs."""

    def __init__(self, specs: Specs, chosen: bool) -> None:
        super().__init__(Part(key, spec, chosen) for key, spec in specs.items())

    def forward(self, flat: Tensor) -> Actions:
        parts: list[Any] = list(self)
        pieces = flat.split([part.columns for part in parts], -1) if parts[1:] else (flat,)
        return {part.key: part(piece) for part, piece in zip(parts, pieces, strict=True)}

    def inverse(self, actions: Actions) -> Tensor:
        parts: list[Any] = list(self)
        return torch.cat([part.inverse(actions[part.key]) for part in parts], -1)
