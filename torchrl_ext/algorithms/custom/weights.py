"""The weights of a user's algorithm: their device, and an Adam that needs few launches."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from torchrl_ext.algorithms.adam import FlatAdam
from torchrl_ext.errors import UsageError


def tensors_of(weights: Iterable[Any]) -> list[Any]:
    """The parameters of these networks and tensors, each once."""
    lists = (each.parameters() if isinstance(each, nn.Module) else [each] for each in weights)
    return list({id(tensor): tensor for found in lists for tensor in found}.values())


def move_(weights: list[Any], device: torch.device) -> None:
    """Each parameter stays the object that it is, as an optimiser may hold it already."""
    modules = [each for each in weights if isinstance(each, nn.Module)]
    misplaced = [x for x in modules if any(t.device != device for t in _own_tensors(x))]
    for each in tensors_of(weights):
        if each.device != device and each.is_leaf:
            moved = each.detach().to(device).requires_grad_(each.requires_grad)
            is_parameter = isinstance(each, nn.Parameter)
            moved = nn.Parameter(moved, each.requires_grad) if is_parameter else moved
            torch.utils.swap_tensors(each, moved)
    for module in misplaced:
        module.to(device)


def _own_tensors(module: nn.Module) -> list[Tensor]:
    return [*module.parameters(), *module.buffers()]


class Adam:
    """What `Algorithm.adam` returns. Its weights become views of one tensor."""

    __slots__ = ("flat",)  # So that a mistyped setting is an error.

    def __init__(self, weights: list[Any], lr: float, eps: float) -> None:
        if {each.dtype for each in weights if each.requires_grad} != {torch.float32}:
            raise UsageError(
                "adam needs float32 weights that require a gradient. For others, use torch.optim."
            )
        self.flat = FlatAdam(weights, lr, None, epsilon=eps)

    @property
    def lr(self) -> float:
        return float(self.flat.lr)

    @lr.setter
    def lr(self, value: float) -> None:
        self.flat.lr.fill_(value)

    def apply(self, gradient: Tensor, reached: list[bool]) -> None:
        """A step in which only the `reached` weights and their moments change."""
        flat, sizes = self.flat, [each.numel() for each in self.flat.parameters]
        idle = [
            (part, part.clone())
            for whole in (flat.weights, flat.mean, flat.square)
            for part, is_reached in zip(whole.split(sizes), reached, strict=True)
            if not is_reached
        ]
        flat.step(gradient)
        for part, before in idle:
            part.copy_(before)

    def state_dict(self) -> dict[str, Tensor]:
        return self.flat.state_dict()

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self.flat.load_state_dict(state)

    def check_memory(self) -> None:
        """Its steps no longer reach a weight that has been given other memory."""
        own = self.flat.weights.untyped_storage().data_ptr()
        if any(each.untyped_storage().data_ptr() != own for each in self.flat.parameters):
            raise UsageError(
                "A weight of self.adam has got other memory: from a second adam, an assignment to "
                ".data, or flatten_parameters(). Use torch.optim for those weights."
            )
