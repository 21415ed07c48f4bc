"""Action distributions, chosen by the env's action spec.

A *sample* is what the distribution draws. An *action* is that sample as the env takes it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torchrl.envs import EnvBase

from torchrl_ext.config.model import ModelConfig
from torchrl_ext.errors import UsageError
from torchrl_ext.modules.actions import (
    Actions,
    Parts,
    Specs,
    action_specs,
    choices,
    float_bounds,
    is_numeric,
)

HALF_LOG_TAU = 0.5 * math.log(2 * math.pi)
LOG_STD_RANGE = (-10.0, 2.0)
NO_BOUND = 1e9  # A bound this large is how some envs say that there is none.
RULED_OUT = -1e30  # Finite, so that it still gives 0 when multiplied by its probability.


class Head(nn.Module):
    """Turns the actor's `inputs` numbers into samples and actions, for a batch.

    Attributes:
        counts: How many options each of its choices has.
    """

    inputs: int
    counts: Sequence[int] = ()

    def sample(self, outputs: Tensor) -> Tensor:
        raise NotImplementedError

    def mode(self, outputs: Tensor) -> Tensor:
        """The sample of the deterministic policy."""
        raise NotImplementedError

    def action(self, sample: Tensor) -> Actions:
        """Each part of the action, by its key."""
        raise NotImplementedError

    def describe(self) -> str:
        raise NotImplementedError

    def masked(self, outputs: Tensor, allowed: Tensor) -> Tensor:
        """The outputs, with no chance for an option that is not allowed. Only choices need it."""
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

    def __init__(self, specs: Specs) -> None:
        super().__init__()
        for name, bound in zip(("low", "high"), float_bounds(specs), strict=True):
            self.register_buffer(name, bound)
        self.parts = Parts(specs, chosen=False)
        self.size = self.inputs = len(self.low)

    def action(self, sample: Tensor) -> Actions:
        return self.parts(sample.clamp(self.low, self.high))

    def _span(self) -> str:
        return f"{self.size} in [{float(self.low.min()):g}, {float(self.high.max()):g}]"


class GaussianHead(_BoxHead):
    """A diagonal Gaussian with a learnt deviation. Actions are samples clipped to the bounds.

    With `scaled`, samples from -1 to 1 are first stretched to the bounds. A number with only one
    bound begins at least 1 inside it.
    """

    centre: Tensor | None
    reach: Tensor | None

    def __init__(self, specs: Specs, log_std: float, scaled: bool) -> None:
        super().__init__(specs)
        self.log_std = nn.Parameter(torch.full((self.inputs,), log_std))
        low, high = self.low, self.high
        closed = (low > -NO_BOUND) & (high < NO_BOUND)
        centre = torch.where(
            closed, (low + high) / 2, torch.zeros_like(low).clamp(low + 1, high - 1)
        )
        reach = torch.where(closed, (high - low) / 2, 1)
        scaled = scaled and bool(centre.any() or (reach != 1).any())
        self.register_buffer("centre", centre if scaled else None)
        self.register_buffer("reach", reach if scaled else None)

    def action(self, sample: Tensor) -> Actions:
        if self.centre is not None and self.reach is not None:
            sample = self.centre + self.reach * sample
        return super().action(sample)

    def describe(self) -> str:
        stretched = ", stretched from [-1, 1]" * (self.centre is not None)
        return f"Gaussian over {self._span()}{stretched}"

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

    def __init__(self, specs: Specs, noise: float = 0.0) -> None:
        super().__init__(specs)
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


class SquashedHead(TanhHead):
    """A Gaussian before the tanh. The actor gives its mean and its log deviation."""

    def __init__(self, specs: Specs) -> None:
        super().__init__(specs)
        self.inputs = 2 * self.size

    def describe(self) -> str:
        return f"tanh of a Gaussian over {self._span()}"

    def moments(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_std = outputs.chunk(2, -1)
        return mean, log_std.clamp(*LOG_STD_RANGE).exp()

    def sample(self, outputs: Tensor) -> Tensor:
        mean, deviation = self.moments(outputs)
        return (mean + deviation * torch.randn_like(mean)).tanh()


class CategoricalHead(Head):
    """One or more independent choices. Samples are [batch, choices]."""

    def __init__(self, specs: Specs) -> None:
        super().__init__()
        self.counts = [count for spec in specs.values() for count in choices(spec, math.inf)]
        self.inputs, self.parts = sum(self.counts), Parts(specs, chosen=True)

    def describe(self) -> str:
        return f"categorical over {_listed(self.counts)}"

    def masked(self, logits: Tensor, allowed: Tensor) -> Tensor:
        return logits.masked_fill(self._forbidden(allowed), RULED_OUT)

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

    def action(self, sample: Tensor) -> Actions:
        return self.parts(sample)

    def _split(self, logits: Tensor) -> tuple[Tensor, ...]:
        return (logits,) if len(self.counts) == 1 else logits.split(list(self.counts), -1)

    def _forbidden(self, allowed: Tensor) -> Tensor:
        """A choice with no option, as often at an episode's end, counts as having all."""
        parts = [~part & part.any(-1, keepdim=True) for part in self._split(allowed)]
        return torch.cat(parts, -1) if parts[1:] else parts[0]


class GreedyHead(CategoricalHead):
    """One choice, among all combinations of the action's: that of the highest value."""

    combinations: Tensor | None

    def __init__(self, specs: Specs) -> None:
        super().__init__(specs)
        self.inputs, ranges = math.prod(self.counts), map(torch.arange, self.counts)
        table = torch.cartesian_prod(*ranges) if self.counts[1:] else None
        self.register_buffer("combinations", table, persistent=False)

    def describe(self) -> str:
        return f"the best of {self.inputs} options"

    def mode(self, values: Tensor) -> Tensor:
        return values.argmax(-1, keepdim=True)

    def sample(self, values: Tensor) -> Tensor:
        return self.mode(values)

    def uniform(self, values: Tensor) -> Tensor:
        return self.mode(torch.rand_like(values) - (values == RULED_OUT).float())

    def masked(self, values: Tensor, allowed: Tensor) -> Tensor:
        forbidden = self._forbidden(allowed)
        if self.combinations is not None:
            pairs = zip(self._split(forbidden), self.combinations.unbind(1), strict=True)
            forbidden = torch.stack([part.index_select(1, i) for part, i in pairs]).any(0)
        return values.masked_fill(forbidden, RULED_OUT)

    def action(self, sample: Tensor) -> Actions:
        table = self.combinations
        return self.parts(sample if table is None else table.index_select(0, sample[:, 0]))


class MixedHead(Head):
    """Numbers and choices side by side. A sample holds the choices last, as floats."""

    def __init__(self, numbers: GaussianHead, choices: CategoricalHead) -> None:
        super().__init__()
        self.numbers, self.choices = numbers, choices
        self.inputs, self.counts = numbers.inputs + choices.inputs, choices.counts

    def describe(self) -> str:
        return f"{self.numbers.describe()}, and {self.choices.describe()}"

    def sample(self, outputs: Tensor) -> Tensor:
        mean, logits = self._outputs(outputs)
        return torch.cat([self.numbers.sample(mean), self.choices.sample(logits).float()], -1)

    def mode(self, outputs: Tensor) -> Tensor:
        mean, logits = self._outputs(outputs)
        return torch.cat([self.numbers.mode(mean), self.choices.mode(logits).float()], -1)

    def action(self, sample: Tensor) -> Actions:
        numbers, chosen = self._samples(sample)
        return self.numbers.action(numbers) | self.choices.action(chosen)

    def log_prob(self, outputs: Tensor, sample: Tensor) -> Tensor:
        (mean, logits), (numbers, chosen) = self._outputs(outputs), self._samples(sample)
        return self.numbers.log_prob(mean, numbers) + self.choices.log_prob(logits, chosen)

    def entropy(self, outputs: Tensor) -> Tensor:
        mean, logits = self._outputs(outputs)
        return self.numbers.entropy(mean) + self.choices.entropy(logits)

    def masked(self, outputs: Tensor, allowed: Tensor) -> Tensor:
        mean, logits = self._outputs(outputs)
        return torch.cat([mean, self.choices.masked(logits, allowed)], -1)

    def _outputs(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        return outputs[:, : self.numbers.inputs], outputs[:, self.numbers.inputs :]

    def _samples(self, sample: Tensor) -> tuple[Tensor, Tensor]:
        return sample[:, : self.numbers.size], sample[:, self.numbers.size :].long()


def _listed(counts: Sequence[int]) -> str:
    if len(set(counts)) > 1:
        return f"{list(counts)} options"
    return f"{counts[0]} options" + f", {len(counts)} times" * (len(counts) > 1)


def make_head(env: EnvBase, config: ModelConfig) -> Head:
    """The distribution with which PPO explores this env's actions."""
    specs = action_specs(env)
    chosen = {key: spec for key, spec in specs.items() if choices(spec)}
    numeric = {key: spec for key, spec in specs.items() if key not in chosen}
    if odd := [spec for spec in numeric.values() if not is_numeric(spec)]:
        raise UsageError(
            f"Training does not support {type(odd[0]).__name__} actions of {odd[0].dtype}. Use a "
            "Bounded or Unbounded spec, or Categorical, MultiCategorical or OneHot."
        )
    if not numeric:
        return CategoricalHead(chosen)
    numbers = GaussianHead(numeric, config.log_std_init, config.scale_actions)
    return MixedHead(numbers, CategoricalHead(chosen)) if chosen else numbers
