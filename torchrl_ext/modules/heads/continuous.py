"""Distributions over continuous actions."""

from __future__ import annotations

import math

import torch
from torch import Tensor, nn

from torchrl_ext.config.model import ModelConfig
from torchrl_ext.errors import UsageError
from torchrl_ext.modules.actions import Actions, Parts, Specs, float_bounds
from torchrl_ext.modules.heads.base import Head

HALF_LOG_TAU = 0.5 * math.log(2 * math.pi)
LOG_STD_RANGE = (-10.0, 2.0)
LEAST_STD = 1e-6
MARGIN = 0.01  # A tanh imitates an action at a bound only to within this, so that it can learn on.
NO_BOUND = 1e9  # A bound this large is how some envs say that there is none.


def log_of_scalar(std: Tensor) -> Tensor:
    """A step may carry a standard deviation that is learnt as itself past 0. It learns on there."""
    return std.abs().clamp_min(LEAST_STD).log()


class _BoxHead(Head):
    low: Tensor
    high: Tensor

    def __init__(self, specs: Specs) -> None:
        super().__init__()
        for name, bound in zip(("low", "high"), float_bounds(specs), strict=True):
            self.register_buffer(name, bound)
        self.parts = Parts(specs, chosen=False)
        self.size = self.inputs = len(self.low)

    def action(self, sample: Tensor) -> Actions:
        return self.parts(sample.clamp(self.low, self.high))

    def _narrow(self, stated: float | list[float] | None) -> None:
        """Keep actions within `model.action_range` too."""
        if stated is None:
            return
        least, most = stated if isinstance(stated, list) else (-stated, stated)
        if (self.low > most).any() or (self.high < least).any():
            raise UsageError(
                f"model.action_range={stated} lies outside the env's actions: {self._span()}."
            )
        self.low.clamp_(min=least)
        self.high.clamp_(max=most)

    def _span(self) -> str:
        return f"{self.size} in [{float(self.low.min()):g}, {float(self.high.max()):g}]"


class GaussianHead(_BoxHead):
    """A diagonal Gaussian with a learnt standard deviation. Actions are clipped to the bounds.

    With `scale_actions`, samples from -1 to 1 are first stretched to the env's bounds. A number
    with only one bound begins at least 1 inside it. With `squash_mean`, the mean action of one with
    two bounds is what `TanhHead` makes of the same output.
    """

    centre: Tensor | None
    reach: Tensor | None

    def __init__(self, specs: Specs, config: ModelConfig) -> None:
        super().__init__(specs)
        first = torch.full((self.size,), config.log_std_init)
        self._squashes = config.squash_mean
        self._scalar = config.std_type == "scalar"
        if self._scalar:
            self.std = nn.Parameter(first.exp())
        else:
            self.log_std = nn.Parameter(first)
        low, high = self.low, self.high
        centre, reach = torch.zeros_like(low), torch.ones_like(low)
        if config.scale_actions:
            closed = (low > -NO_BOUND) & (high < NO_BOUND)
            centre = torch.where(closed, (low + high) / 2, centre.clamp(low + 1, high - 1))
            reach = torch.where(closed, (high - low) / 2, reach)
        reach = reach * config.action_scale
        scaled = bool(centre.any() or (reach != 1).any())
        self._narrow(config.action_range)
        self.register_buffer("centre", centre if scaled else None)
        self.register_buffer("reach", reach if scaled else None)

    def action(self, sample: Tensor) -> Actions:
        if self.centre is not None and self.reach is not None:
            sample = self.centre + self.reach * sample
        return super().action(sample)

    def sample_of(self, actions: Actions) -> Tensor:
        return self._unstretched(self.parts.inverse(actions).float())

    def distance(self, outputs: Tensor, sample: Tensor) -> Tensor:
        """Its gradient leaves out the slope of any tanh, or else a saturated one would stay so."""
        if not self._squashes:
            return (self.mode(outputs) - sample).square().mean()
        low, half, closed = self._squashing(outputs.device)
        within = sample.clamp(low + MARGIN * half, low + (2 - MARGIN) * half)
        mode = self.mode(outputs).detach() + (outputs - outputs.detach())
        return (mode - torch.where(closed, within, sample)).square().mean()

    def describe(self) -> str:
        stretched = "" if self.centre is None else ", stretched from [-1, 1]"
        squashed = ", with a tanh on its mean" if self._squashes else ""
        return f"Gaussian over {self._span()}{stretched}{squashed}"

    def learnt_log_std(self) -> Tensor:
        return log_of_scalar(self.std) if self._scalar else self.log_std

    def sample(self, outputs: Tensor) -> Tensor:
        return self.mode(outputs) + torch.randn_like(outputs) * self.learnt_log_std().exp()

    def mode(self, outputs: Tensor) -> Tensor:
        if not self._squashes:
            return outputs
        low, half, closed = self._squashing(outputs.device)
        return torch.where(closed, low + half + half * outputs.tanh(), outputs)

    def log_prob(self, outputs: Tensor, sample: Tensor) -> Tensor:
        log_std = self.learnt_log_std()
        z_scores = (sample - self.mode(outputs)) * (-log_std).exp()
        return -0.5 * z_scores.square().sum(-1) - (log_std + HALF_LOG_TAU).sum()

    def entropy(self, outputs: Tensor) -> Tensor:
        return (self.learnt_log_std() + (0.5 + HALF_LOG_TAU)).sum()

    def _squashing(self, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
        """The lowest sample, half the range, and which actions have two bounds."""
        low, high = (self._unstretched(end).to(device) for end in (self.low, self.high))
        closed = ((self.low > -NO_BOUND) & (self.high < NO_BOUND)).to(device)
        return low.where(closed, 0.0), torch.where(closed, (high - low) / 2, 0.0), closed

    def _unstretched(self, values: Tensor) -> Tensor:
        if self.centre is None or self.reach is None:
            return values
        return (values - self.centre) / self.reach.clamp_min(1e-30)


class TanhHead(_BoxHead):
    """Samples lie between -1 and 1, and are stretched to the bounds. Exploring adds noise."""

    def __init__(self, specs: Specs, config: ModelConfig, noise: float = 0.0) -> None:
        super().__init__(specs)
        self._narrow(config.action_range)
        self.noise = noise

    def describe(self) -> str:
        return f"tanh with noise of {self.noise:g} over {self._span()}"

    def sample(self, outputs: Tensor) -> Tensor:
        return (outputs.tanh() + self.noise * torch.randn_like(outputs)).clamp(-1, 1)

    def mode(self, outputs: Tensor) -> Tensor:
        return outputs[:, : self.size].tanh()

    def uniform(self, outputs: Tensor) -> Tensor:
        return 2 * torch.rand_like(outputs[:, : self.size]) - 1

    def action(self, sample: Tensor) -> Actions:
        return super().action(self.low + (sample + 1) * (self.high - self.low) / 2)

    def sample_of(self, actions: Actions) -> Tensor:
        values, width = self.parts.inverse(actions).float(), self.high - self.low
        return ((2 * values - self.low - self.high) / width.clamp_min(1e-30)).clamp(-1, 1)


class SquashedHead(TanhHead):
    """A Gaussian before the tanh. The actor gives its mean and its log standard deviation."""

    def __init__(self, specs: Specs, config: ModelConfig) -> None:
        super().__init__(specs, config)
        self.inputs = 2 * self.size

    def describe(self) -> str:
        return f"tanh of a Gaussian over {self._span()}"

    def moments(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_std = outputs.chunk(2, -1)
        return mean, log_std.clamp(*LOG_STD_RANGE).exp()

    def sample(self, outputs: Tensor) -> Tensor:
        mean, std = self.moments(outputs)
        return (mean + std * torch.randn_like(mean)).tanh()
