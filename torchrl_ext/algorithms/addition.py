"""What a built-in algorithm asks of a user's class that extends it by a loss."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Protocol

from torch import Tensor

from torchrl_ext.algorithms.minibatches import Data


class AddedLoss(Protocol):
    def added_to(
        self, gradients: Sequence[Tensor], weights: Sequence[Tensor], data: Data
    ) -> list[Tensor]:
        """Inside the fused update: the flat gradients of the weights, plus those of this loss."""

    def remember(self) -> Callable[[], None]:
        """A function that takes back all that it does from now on."""
