"""What the user's `Actor` holds beside its weights, for checkpoints."""

from __future__ import annotations

import copy
import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_OF_EVERY_MODULE = {*vars(nn.Module()), "sizes"}


class Changes:
    """The attributes of an actor, its layers and its config that differ from their first values.

    Plain tensors become buffers, so that they follow it to a device and ranks keep them equal.
    """

    def __init__(self, actor: nn.Module) -> None:
        for module in actor.modules():
            for name, value in list(vars(module).items()):
                if type(value) is Tensor and not value.requires_grad:
                    delattr(module, name)
                    module.register_buffer(name, value)
        self._values = copy.deepcopy(_data(actor))
        self._buffers = {name: each.clone() for name, each in actor.named_buffers()}

    def save(self, actor: nn.Module) -> dict[str, Any]:
        first = self._values
        return {n: x for n, x in _data(actor).items() if n not in first or not _equal(x, first[n])}

    def load(self, actor: nn.Module, saved: dict[str, Any]) -> None:
        device = next(actor.parameters()).device
        for name, value in (copy.deepcopy(self._values) | saved | self.reshaped(actor)).items():
            *path, last = name.split(".")
            owner: Any = actor
            for part in path:
                owner = getattr(owner, part)
            setattr(owner, last, value.to(device, copy=True) if torch.is_tensor(value) else value)

    def reshaped(self, actor: nn.Module) -> dict[str, Tensor]:
        """The first values of buffers that now have another shape, as noise for each env gets."""
        first, now = self._buffers, dict(actor.named_buffers())
        return {n: x for n, x in first.items() if n in now and now[n].shape != x.shape}

    def leave_out_reshaped(self, actor: nn.Module, state: dict[str, Any], prefix: str) -> None:
        """They would fit no other number of envs."""
        for name, first in self.reshaped(actor).items():
            if prefix + name in state:
                state[prefix + name] = first
                warnings.warn(
                    f"torchrl_ext: {name} of {type(actor).__name__} has changed its shape, so "
                    "checkpoints hold its first value.",
                    stacklevel=2,
                )


def _data(actor: Any) -> dict[str, Any]:
    owners = {**dict(actor.named_modules()), "config": actor.config}
    return {
        f"{path}.{name}".lstrip("."): value
        for path, owner in owners.items()
        for name, value in vars(owner).items()
        if name not in _OF_EVERY_MODULE and (path, name) != ("config", "name") and _is_data(value)
    }


def _is_data(value: Any) -> bool:
    if type(value) in (list, tuple):
        return all(map(_is_data, value))
    if type(value) is dict:
        return all(map(_is_data, (*value, *value.values())))
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biuf"
    if isinstance(value, Tensor):
        return type(value) is Tensor and not value.requires_grad
    return value is None or type(value) in (bool, int, float, str)


def _equal(first: Any, second: Any) -> bool:
    if type(first) is not type(second):
        return False
    if isinstance(first, dict):
        return _equal(list(first.items()), list(second.items()))
    if isinstance(first, list | tuple):
        return len(first) == len(second) and all(map(_equal, first, second))
    if isinstance(first, Tensor):
        return torch.equal(first.cpu(), second.cpu())
    return bool(np.array_equal(first, second))
