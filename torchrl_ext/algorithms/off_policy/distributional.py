"""Critics that give a distribution over returns (Bellemare et al., 2017; Seo et al., 2025)."""

from __future__ import annotations

from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from torchrl_ext.algorithms.off_policy.n_step import STEPS
from torchrl_ext.config.off_policy import TwinCriticConfig


class Support(nn.Module):
    """The returns that such a critic gives a probability each: its atoms, evenly spaced."""

    atoms: Tensor

    def __init__(self, config: TwinCriticConfig) -> None:
        super().__init__()
        assert config.atoms is not None and config.value_range is not None
        (self.low, self.high), self.gamma = config.value_range, config.gamma
        self.register_buffer("atoms", torch.linspace(self.low, self.high, config.atoms))

    def outputs(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """The mean, which is all that the actor's loss needs, and the log of each probability."""
        log_probs = logits.log_softmax(-1)
        return (log_probs.exp() * self.atoms).sum(-1, keepdim=True), log_probs

    def project(self, returns: Tensor, probs: Tensor) -> Tensor:
        """Share the probability of each return between its two nearest atoms."""
        last = len(self.atoms) - 1
        places = ((returns - self.low) * (last / (self.high - self.low))).clamp(0, last)
        below = places.floor().clamp_max(last - 1)
        upper, index = probs * (places - below), below.long()
        shared = torch.zeros_like(probs).scatter_add(-1, index, probs - upper)
        return shared.scatter_add(-1, index + 1, upper)

    def loss(
        self, owner: Any, data: TensorDictBase, next_action: Tensor, bonus: Tensor | float
    ) -> tuple[Tensor, Tensor]:
        """The cross-entropy of both critics, and their means.

        The target is the distribution of whichever target critic has the lower mean.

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
            steps = data.get(STEPS, None)
            discount = ~after["terminated"] * (self.gamma if steps is None else self.gamma**steps)
            target = self.project(after["reward"] + discount * (self.atoms + bonus), probs)
        first, second = _both(owner, owner.qvalue_network_params, data)
        loss = -(target * (first[1] + second[1])).sum() / len(target)
        return loss, torch.stack([first[0], second[0]]).detach()


def _both(owner: Any, parameters: TensorDictBase, data: TensorDictBase) -> list[list[Tensor]]:
    results = []
    for each in parameters.unbind(0):
        with each.to_module(owner.qvalue_network):
            outputs = owner.qvalue_network(data.copy())
        results.append([outputs["state_action_value"], outputs["log_probs"]])
    return results
