"""The places at which a method can add to PPO."""

from __future__ import annotations

from typing import Any

from tensordict import TensorDictBase
from torch import Tensor

from torchrl_ext.algorithms.minibatches import Data


class Extension:
    """Each hook does nothing by default. `augmented` and `adjust` run inside the fused update.

    Attributes:
        changes_loss: Whether it has those two. Its attributes are then state of that update.
        loss_metrics: The terms that `adjust` adds, to be logged.
    """

    changes_loss = False
    loss_metrics: tuple[str, ...] = ()

    def rewarded(self, batch: TensorDictBase, progress: float) -> TensorDictBase:
        """The batch with the rewards to learn from. The one that is given must stay as it is."""
        return batch

    def prepare(self, data: Data) -> None:
        """Before the updates, see all frames with their advantages and targets."""

    def augmented(self, data: Data) -> Data:
        """A minibatch, with any further frames after its own."""
        return data

    def adjust(self, terms: dict[str, Tensor], frames: Data, outputs: Tensor) -> None:
        """Change the actor's "loss" or the "value_loss", given the actor's outputs."""

    def metrics(self) -> dict[str, float]:
        """Of the iteration, the same on every rank."""
        return {}

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass
