"""A clone comes without a critic, and an untrained one would lead its actor astray."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from torchrl_ext.algorithms.adam import FlatAdam


class CriticWarmUp:
    """For so many updates only the critics learn. Over as many again, all else gathers pace.

    Args:
        optimizers: The first one steps in every update.
        critics: The critics' parameters.
        updates: How many that is.
    """

    def __init__(
        self, optimizers: Mapping[str, FlatAdam], critics: Iterable[Tensor], updates: int
    ) -> None:
        self._optimizers, self._updates = list(optimizers.values()), updates
        free, self._is_critic = {each.data_ptr() for each in critics}, []
        for optimizer in self._optimizers:
            marks = [torch.full((x.numel(),), x.data_ptr() in free) for x in optimizer.parameters]
            self._is_critic.append(torch.cat(marks).to(optimizer.weights))
            optimizer.pace = torch.ones_like(optimizer.weights)

    def advance(self) -> None:
        """Before each iteration's updates."""
        share = (self._optimizers[0].steps / self._updates - 1).clamp(0, 1)
        for optimizer, is_critic in zip(self._optimizers, self._is_critic, strict=True):
            assert optimizer.pace is not None
            optimizer.pace.copy_(torch.maximum(is_critic, share))
