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
LOG_STD_RANGE = (-10.0, 2.0)


class Head(nn.Module):
    """Turns the actor's `inputs` numbers into samples and actions, for a batch."""

    def __init__(self, spec: Any) -> None:
        super().__init__()
        self.shape, self.dtype = tuple(spec.shape[1:]), spec.dtype
        self.inputs = math.prod(self.shape)

    def sample(self, outputs: Tensor) -> Tensor:
        raise NotImplementedError

    def mode(self, outputs: Tensor) -> Tensor:
        """The sample of the deterministic policy."""
        raise NotImplementedError

    def action(self, sample: Tensor) -> Tensor:
        raise NotImplementedError

    def log_prob(self, outputs: Tensor, sample: Tensor) -> Tensor:
        """Only learning on-policy needs this and `entropy`."""
        raise NotImplementedError

    def entropy(self, outputs: Tensor) -> Tensor:
        """The mean over the batch."""
        raise NotImplementedError

    def uniform(self, outputs: Tensor) -> Tensor:
        """A sample that ignores the outputs. Only learning off-policy needs it."""
        raise NotImplementedError


class _BoxHead(Head):
    low: Tensor
    high: Tensor

    def __init__(self, spec: Any) -> None:
        super().__init__(spec)
        for name, default in (("low", -math.inf), ("high", math.inf)):
            bound = getattr(spec, name) if isinstance(spec, Bounded) else torch.tensor(default)
            self.register_buffer(name, bound.expand(spec.shape)[0].flatten().float().cpu().clone())

    def action(self, sample: Tensor) -> Tensor:
        return sample.clamp(self.low, self.high).reshape(-1, *self.shape).to(self.dtype)


class GaussianHead(_BoxHead):
    """A diagonal Gaussian with a learnt deviation. Actions are samples clipped to the bounds."""

    def __init__(self, spec: Any, log_std: float) -> None:
        super().__init__(spec)
        self.log_std = nn.Parameter(torch.full((self.inputs,), log_std))

    def sample(self, mean: Tensor) -> Tensor:
        return mean + torch.randn_like(mean) * self.log_std.exp()

    def mode(self, mean: Tensor) -> Tensor:
        return mean

    def log_prob(self, mean: Tensor, sample: Tensor) -> Tensor:
        deviations = (sample - mean) * (-self.log_std).exp()
        return -0.5 * deviations.square().sum(-1) - (self.log_std + HALF_LOG_TAU).sum()

    def entropy(self, mean: Tensor) -> Tensor:
        return (self.log_std + (0.5 + HALF_LOG_TAU)).sum()


class TanhHead(_BoxHead):
    """Samples lie between -1 and 1, and are stretched to the bounds. Exploring adds noise."""

    def __init__(self, spec: Any, noise: float = 0.0) -> None:
        super().__init__(spec)
        self.size, self.noise = self.inputs, noise

    def sample(self, outputs: Tensor) -> Tensor:
        return (outputs.tanh() + self.noise * torch.randn_like(outputs)).clamp(-1, 1)

    def mode(self, outputs: Tensor) -> Tensor:
        return outputs[:, : self.size].tanh()

    def uniform(self, outputs: Tensor) -> Tensor:
        return 2 * torch.rand_like(outputs[:, : self.size]) - 1

    def action(self, sample: Tensor) -> Tensor:
        return super().action(self.low + (sample + 1) * (self.high - self.low) / 2)


class SquashedHead(TanhHead):
    """A Gaussian before the tanh. The actor gives its mean and its log deviation."""

    def __init__(self, spec: Any) -> None:
        super().__init__(spec)
        self.inputs = 2 * self.size

    def moments(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_std = outputs.chunk(2, -1)
        return mean, log_std.clamp(*LOG_STD_RANGE).exp()

    def sample(self, outputs: Tensor) -> Tensor:
        mean, deviation = self.moments(outputs)
        return (mean + deviation * torch.randn_like(mean)).tanh()


class CategoricalHead(Head):
    """One or more independent choices. Samples are [batch, choices]."""

    def __init__(self, spec: Any, counts: list[int]) -> None:
        super().__init__(spec)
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
        logs = torch.cat([part.log_softmax(-1) for part in self._split(logits)], -1)
        return -(logs.exp() * logs).sum() / len(logits)

    def action(self, sample: Tensor) -> Tensor:
        if self.one_hot:
            sample = sample == torch.arange(self.inputs, device=sample.device)
        return sample.reshape(-1, *self.shape).to(self.dtype)

    def _split(self, logits: Tensor) -> tuple[Tensor, ...]:
        return (logits,) if len(self.counts) == 1 else logits.split(self.counts, -1)


class GreedyHead(CategoricalHead):
    """One choice: that of the highest value."""

    def sample(self, values: Tensor) -> Tensor:
        return self.mode(values)

    def uniform(self, values: Tensor) -> Tensor:
        return self.mode(torch.rand_like(values))


def action_spec(env: EnvBase) -> Any:
    if (
        env.action_keys != ["action"]
        or env.reward_keys != ["reward"]
        or "done" not in env.done_keys
    ):
        raise UsageError(
            "Training takes an env with one 'action', 'reward' and 'done' at the top level; this "
            f"one has {env.action_keys} and {env.reward_keys}. SyncDataCollector takes any env."
        )
    return env.full_action_spec["action"]


def choices(spec: Any) -> list[int]:
    """How many options each part of a discrete action has; nothing for any other action."""
    size = math.prod(spec.shape[1:])
    if isinstance(spec, MultiCategorical):
        return spec.nvec.expand(spec.shape)[0].flatten().tolist()
    if isinstance(spec, Categorical):
        return [spec.n] * size
    return [size] if type(spec) is OneHot and size == spec.n else []


def bounded_spec(env: EnvBase, algorithm: str) -> Any:
    spec = action_spec(env)
    continuous = isinstance(spec, Bounded) and spec.dtype.is_floating_point
    if not (continuous and (spec.high - spec.low).isfinite().all()):
        raise UsageError(
            f"{algorithm} needs continuous actions with finite bounds, and this env's are "
            f"{type(spec).__name__}. Give them bounds, or use {'dqn or ' * bool(choices(spec))}ppo."
        )
    return spec


def make_head(env: EnvBase, log_std: float) -> Head:
    if counts := choices(spec := action_spec(env)):
        return CategoricalHead(spec, counts)
    if isinstance(spec, Bounded | Unbounded) and spec.dtype.is_floating_point:
        return GaussianHead(spec, log_std)
    raise UsageError(
        f"Training does not support {type(spec).__name__} actions of {spec.dtype}. Use a Bounded "
        "or Unbounded float spec, or Categorical, MultiCategorical or OneHot."
    )
