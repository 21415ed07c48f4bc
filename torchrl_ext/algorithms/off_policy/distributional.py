"""Critics that give a distribution over returns (Bellemare et al., 2017; Seo et al., 2025)."""

from __future__ import annotations

import math
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from torchrl_ext.algorithms.replay.n_step import STEPS
from torchrl_ext.algorithms.replay.priorities import WEIGHT
from torchrl_ext.config.off_policy import TwinCriticConfig


def extremes(
    reward: Tensor, discount: Tensor, bonus: Tensor | float, next_value: Tensor | float
) -> Tensor:
    """How far some frames reach below 0 and above it, as [3, 2].

    The rows are their mean targets, their returns if each were repeated for ever, and their
    rewards. No return of such frames lies outside the second row.
    """
    gain = reward + discount * bonus
    repeated = gain / (1 - discount).clamp_min(1e-9)
    rows = torch.cat([gain + discount * next_value, repeated, reward], 1)
    return torch.stack([-rows.amin(0), rows.amax(0)], 1)


class Support(nn.Module):
    """The returns that such a critic gives a probability each: its atoms, evenly spaced.

    All that `place` changes is in tensors, so a fused update follows it.

    Attributes:
        extremes: The widest `extremes` that `loss` has met.
    """

    atoms: Tensor
    low: Tensor
    density: Tensor
    extremes: Tensor

    def __init__(self, config: TwinCriticConfig) -> None:
        super().__init__()
        assert config.atoms is not None
        self.gamma = config.gamma
        self.register_buffer("atoms", torch.zeros(config.atoms))
        self.register_buffer("low", torch.zeros(()))
        self.register_buffer("density", torch.zeros(()))
        self.register_buffer("extremes", torch.full((3, 2), -math.inf))

    def place(self, low: float, high: float) -> None:
        self.atoms.copy_(torch.linspace(low, high, len(self.atoms)))
        self.low.fill_(low)
        self.density.fill_((len(self.atoms) - 1) / (high - low))

    def discount(self, terminated: Tensor, steps: Tensor | None) -> Tensor:
        """What the return of each frame's next state counts."""
        return ~terminated * (self.gamma if steps is None else self.gamma**steps)

    def outputs(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """The mean, which is all that the actor's loss needs, and the log of each probability."""
        log_probs = logits.log_softmax(-1)
        return (log_probs.exp() * self.atoms).sum(-1, keepdim=True), log_probs

    def project(self, returns: Tensor, probs: Tensor) -> Tensor:
        """Share the probability of each return between its two nearest atoms."""
        last = len(self.atoms) - 1
        places = ((returns - self.low) * self.density).clamp(0, last)
        below = places.floor().clamp_max(last - 1)
        upper, index = probs * (places - below), below.long()
        shared = torch.zeros_like(probs).scatter_add(-1, index, probs - upper)
        return shared.scatter_add(-1, index + 1, upper)

    def loss(
        self, owner: Any, data: TensorDictBase, next_action: Tensor, bonus: Tensor | float
    ) -> tuple[Tensor, Tensor]:
        """The cross-entropy of both critics, and their means.

        The target is the distribution of whichever target critic has the lower mean. Frames are
        weighed as in TorchRL's losses. With weights, `data` gets a "td_error": how far the worse
        critic's mean is from the target's. Unlike the cross-entropy, that is 0 for a perfect fit.

        Args:
            owner: The TorchRL loss that holds the critics.
            data: A minibatch.
            next_action: What the policy does in the next states.
            bonus: Is added to their returns.
        """
        after = data["next"]
        with torch.no_grad():
            following = after.copy().set("action", next_action)
            first, second = _both(owner, owner.target_qvalue_network_params, following)
            probs = torch.where(first[0] <= second[0], first[1], second[1]).exp()
            discount = self.discount(after["terminated"], data.get(STEPS, None))
            target = self.project(after["reward"] + discount * (self.atoms + bonus), probs)
            met = extremes(after["reward"], discount, bonus, first[0].minimum(second[0]))
            self.extremes.copy_(self.extremes.maximum(met))
        first, second = _both(owner, owner.qvalue_network_params, data)
        terms, values = target * (first[1] + second[1]), torch.stack([first[0], second[0]]).detach()
        if WEIGHT not in data:
            return -terms.sum() / len(target), values
        data["td_error"] = (values.squeeze(-1) - (target * self.atoms).sum(-1)).abs().amax(0)
        return -(terms.sum(-1) * data[WEIGHT]).sum() / data[WEIGHT].sum(), values


def _both(owner: Any, parameters: TensorDictBase, data: TensorDictBase) -> list[list[Tensor]]:
    results = []
    for each in parameters.unbind(0):
        with each.to_module(owner.qvalue_network):
            outputs = owner.qvalue_network(data.copy())
        results.append([outputs["state_action_value"], outputs["log_probs"]])
    return results
