"""Autograd's graphs at the edges of a call. A replay makes none, so no gradient may cross them.

What a backward pass has used up can take no other. A tensor with such a history may leave the
function: it is given one that raises in the same way.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchrl_ext.fusion import Unfusable


class Spent(NamedTuple):
    """A history that is used up: the name of its last node, and the slots of its leaves."""

    name: str
    leaves: tuple[int, ...]


class Histories:
    """Judges the graphs of one rehearsal.

    Args:
        given: The state and the arguments that it begins with.
    """

    def __init__(self, given: Iterable[Tensor]) -> None:
        self._outside = {tensor.grad_fn for tensor in given} - {None}

    def check_backward(self, tensors: Iterable[Tensor]) -> None:
        """Call this before a backward pass, which would free a graph that is not the call's own."""
        if not self._outside.isdisjoint(_nodes(tensors, self._outside)):
            raise Unfusable(
                "its gradient flows into a tensor from outside, such as an argument. Detach that, "
                "or compute it inside"
            )

    def spent(self, tensor: Tensor, slots: Mapping[int, int], verb: str) -> Spent | None:
        """The history of a tensor that leaves the function. `slots` go by their tensors' ids."""
        if not tensor.requires_grad:
            return None
        nodes = list(_nodes([tensor], self._outside))
        if not self._outside.isdisjoint(nodes) or not any(map(_is_freed, nodes)):
            raise Unfusable(
                f"it {verb} a tensor that needs a gradient. Call backward() inside the function, "
                "or detach() the tensor"
            )
        leaves = (slots.get(id(getattr(node, "variable", None))) for node in nodes)
        return Spent(type(tensor.grad_fn).__name__, tuple(i for i in leaves if i is not None))


def with_history(tensor: Tensor, name: str, leaves: Collection[Tensor] = ()) -> Tensor:
    """The same memory, with a history that leads to these leaves and takes no backward pass."""
    with torch.inference_mode(False), torch.enable_grad():
        anchor = () if leaves else (torch.empty(0, requires_grad=True),)
        return _spent_function(name).apply([tensor.detach()], *leaves, *anchor)


@functools.cache
def _spent_function(name: str) -> Any:
    class Function(torch.autograd.Function):
        @staticmethod
        def forward(context: Any, boxed: list[Tensor], *leaves: Tensor) -> Tensor:
            return boxed[0]  # An input that is returned would become a view.

        @staticmethod
        def backward(context: Any, *gradients: Tensor) -> None:
            raise RuntimeError(
                "Trying to backward through the graph a second time. The backward pass inside the "
                "fused function has freed it. Specify retain_graph=True there."
            )

    node = Function._backward_cls
    node.__name__, node.__qualname__, node.__module__ = name, name, "builtins"
    return Function


def _nodes(tensors: Iterable[Tensor], ends: Collection[Any]) -> Iterator[Any]:
    pending: list[Any] = [tensor.grad_fn for tensor in tensors]
    seen: set[Any] = {None}
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            yield node
            if node not in ends:
                pending += [following for following, _ in node.next_functions]


def _is_freed(node: Any) -> bool:
    try:
        for name in dir(node):
            if name.startswith("_saved_") or name == "saved_tensors":
                getattr(node, name)
    except RuntimeError:
        return True
    return False
