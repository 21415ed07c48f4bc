"""Action distributions, chosen by the env's action spec.

A *sample* is what the distribution draws. An *action* is that sample as the env takes it.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor, nn
from torchrl.data import Bounded, Categorical, MultiCategorical, OneHot, Unbounded
from torchrl.envs import EnvBase

from torchrl_ext.errors import UsageError

HALF_LOG_TAU = 0.5 * math.log(2 * math.pi)


class GaussianHead(nn.Module):
    """A diagonal Gaussian with a learnt deviation. Actions are samples clipped to the bounds."""

    low: Tensor
    high: Tensor

    def __init__(self, spec: Any, log_std: float) -> None:
        super().__init__()
        self.shape, self.dtype = tuple(spec.shape[1:]), spec.dtype
        self.inputs = math.prod(self.shape)
        self.log_std = nn.Parameter(torch.full((self.inputs,), log_std))
        for name, default in (("low", -math.inf), ("high", math.inf)):
            bound = getattr(spec, name) if isinstance(spec, Bounded) else torch.tensor(default)
            self.register_buffer(name, bound.expand(spec.shape)[0].flatten().float().cpu().clone())

    def sample(self, mean: Tensor) -> Tensor:
        return mean + torch.randn_like(mean) * self.log_std.exp()

    def mode(self, mean: Tensor) -> Tensor:
        return mean

    def log_prob(self, mean: Tensor, sample: Tensor) -> Tensor:
        deviations = (sample - mean) * (-self.log_std).exp()
        return -0.5 * deviations.square().sum(-1) - (self.log_std + HALF_LOG_TAU).sum()

    def entropy(self, mean: Tensor) -> Tensor:
        """The mean over the batch."""
        return (self.log_std + (0.5 + HALF_LOG_TAU)).sum()

    def action(self, sample: Tensor) -> Tensor:
        return sample.clamp(self.low, self.high).reshape(-1, *self.shape).to(self.dtype)


class CategoricalHead(nn.Module):
    """One or more independent choices. Samples are [batch, choices]."""

    def __init__(self, spec: Any, counts: list[int]) -> None:
        super().__init__()
        self.shape, self.dtype = tuple(spec.shape[1:]), spec.dtype
        self.counts, self.inputs = counts, sum(counts)
        self.one_hot = isinstance(spec, OneHot)

    def sample(self, logits: Tensor) -> Tensor:
        gumbel = -(-torch.rand_like(logits).clamp_min(1e-20).log()).log()
        return self.mode(logits + gumbel)

    def mode(self, logits: Tensor) -> Tensor:
        return torch.stack([part.argmax(-1) for part in self._split(logits)], -1)

    def log_prob(self, logits: Tensor, sample: Tensor) -> Tensor:
        pairs = zip(self._split(logits), sample.split(1, -1), strict=True)
        return torch.cat([part.log_softmax(-1).gather(-1, i) for part, i in pairs], -1).sum(-1)

    def entropy(self, logits: Tensor) -> Tensor:
        """The mean over the batch."""
        logs = torch.cat([part.log_softmax(-1) for part in self._split(logits)], -1)
        return -(logs.exp() * logs).sum() / len(logits)

    def action(self, sample: Tensor) -> Tensor:
        if self.one_hot:
            sample = sample == torch.arange(self.inputs, device=sample.device)
        return sample.reshape(-1, *self.shape).to(self.dtype)

    def _split(self, logits: Tensor) -> tuple[Tensor, ...]:
        return (logits,) if len(self.counts) == 1 else logits.split(self.counts, -1)


Head = GaussianHead | CategoricalHead


def make_head(env: EnvBase, log_std: float) -> Head:
    if (
        env.action_keys != ["action"]
        or env.reward_keys != ["reward"]
        or "done" not in env.done_keys
    ):
        raise UsageError(
            "Training takes an env with one 'action', 'reward' and 'done' at the top level; this "
            f"one has {env.action_keys} and {env.reward_keys}. SyncDataCollector takes any env."
        )
    spec = env.full_action_spec["action"]
    size = math.prod(spec.shape[1:])
    if isinstance(spec, MultiCategorical):
        return CategoricalHead(spec, spec.nvec.expand(spec.shape)[0].flatten().tolist())
    if isinstance(spec, Categorical):
        return CategoricalHead(spec, [spec.n] * size)
    if type(spec) is OneHot and size == spec.n:
        return CategoricalHead(spec, [size])
    if isinstance(spec, Bounded | Unbounded) and spec.dtype.is_floating_point:
        return GaussianHead(spec, log_std)
    raise UsageError(
        f"Training does not support {type(spec).__name__} actions of {spec.dtype}. Use a Bounded "
        "or Unbounded float spec, or Categorical, MultiCategorical or OneHot."
    )
