"""Lower bounds on the memory that learning takes, counted on networks that have none yet."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from torch import nn

BYTES_PER_WEIGHT = 16  # Itself, its gradient, and Adam's two moments.
SMALLER_BATCH = "lower env.num_envs or rollout_steps"


class Need(NamedTuple):
    """So many bytes, with the start of a sentence that names them, and how to need fewer."""

    what: str
    size: float
    remedy: str
    on_host: bool = False
    in_process: bool = True


def count_weights(modules: Iterable[nn.Module]) -> int:
    return sum(weight.numel() for weight in nn.ModuleList(modules).parameters())


def weight_needs(networks: nn.Module) -> Iterator[Need]:
    cells = count_weights(each for each in networks.modules() if isinstance(each, nn.RNNCellBase))
    others = count_weights([networks]) - cells
    smaller = "lower model.hidden or model.critic_hidden, or give the env fewer inputs and options"
    yield Need("The weights and their optimiser take", BYTES_PER_WEIGHT * others, smaller)
    yield Need("The recurrent cells take", BYTES_PER_WEIGHT * cells, "lower model.recurrent_size")


def minibatch_need(networks: nn.Module, frames: float, remedy: str) -> Need:
    """The backward pass keeps the result of each matrix multiplication, and the widest input."""
    shapes = [weight.shape for weight in networks.parameters() if weight.ndim == 2]
    width = sum(outputs for outputs, _ in shapes) + max((n for _, n in shapes), default=0)
    return Need("A minibatch takes", 4 * frames * width, remedy)
