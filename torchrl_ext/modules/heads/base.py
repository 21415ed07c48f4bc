"""What every action distribution offers."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor, nn

from torchrl_ext.modules.actions import Actions


class Head(nn.Module):
    """Turns the actor's `inputs` numbers into samples and actions, for a batch.

    Attributes:
        counts: How many options each of its discrete actions has.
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
        """The outputs, with no probability for an option of a discrete action that is ruled out."""
        raise NotImplementedError

    def log_prob(self, outputs: Tensor, sample: Tensor) -> Tensor:
        """Only learning on-policy needs this and `entropy`."""
        raise NotImplementedError

    def entropy(self, outputs: Tensor) -> Tensor:
        """The mean over the batch."""
        raise NotImplementedError

    def sample_of(self, actions: Actions) -> Tensor:
        """The reverse of `action`. Only imitating needs this and `distance`."""
        raise NotImplementedError

    def distance(self, outputs: Tensor, sample: Tensor) -> Tensor:
        """A loss, as the mean over the batch, that is least if `mode` gives these samples."""
        raise NotImplementedError

    def uniform(self, outputs: Tensor) -> Tensor:
        """A sample that ignores the outputs. Only learning off-policy needs it."""
        raise NotImplementedError
