"""Runs the user's further networks as `precision` runs the built-in ones."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from torchrl_ext.modules.agent import Agent


def follow_precision(networks: Iterable[Any], agent: Agent) -> None:
    """Each is called under the agent's autocast, and gives float32, so that losses stay in that."""
    if agent.autocast is nullcontext:
        return
    for network in networks:
        if not isinstance(network, nn.Module) or network in agent.modules():
            continue
        if type(network).forward is nn.Module.forward:  # A container.
            follow_precision(network.children(), agent)
        elif "forward" not in vars(network):
            vars(network)["forward"] = _Autocast(network, agent.autocast)


class _Autocast:
    """Unlike a closure, it follows its network into a deep copy."""

    def __init__(self, network: nn.Module, autocast: Callable[[], Any]) -> None:
        self._network, self._autocast = network, autocast

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self._autocast():
            outputs = type(self._network).forward(self._network, *args, **kwargs)
        return tree_map_only(Tensor, _widened, outputs)


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype is torch.bfloat16 else tensor
