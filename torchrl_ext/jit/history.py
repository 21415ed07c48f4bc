"""Autograd's graphs at the edges of a call. A replay makes none, so no gradient may cross them.

What a backward pass has used up can take no other. A tensor with such a history may leave the
function: it is given one that raises in the same way.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from tensordict import TensorDict
from torch import Tensor
from torch.distributions import Distribution

from torchrl_ext.fusion import Unfusable


class Spent(NamedTuple):
    """A history that is used up: the name of its last node, and the slots of its leaves."""

    name: str
    leaves: tuple[int, ...]


INFERENCE = Spent("inference mode", ())  # A tensor that was made there can never have a history.
OF_A_VIEW = Spent("a view", ())  # That of a part of a parameter, which is simply made again.


class Histories:
    """Judges the graphs of one rehearsal.

    Args:
        given: The state and the arguments that it begins with.
        use_gradient: Is told of each leaf whose `grad` is about to be used, and if that is a read.
    """

    def __init__(
        self, given: Iterable[Tensor], use_gradient: Callable[[Tensor, bool], None]
    ) -> None:
        self.use_gradient = use_gradient
        self._passed: set[Any] = set()  # The nodes of its backward passes.
        self._outside = set(map(_node_of, given)) - {None}

    def check_backward(self, tensors: Iterable[Tensor]) -> None:
        """Call this before a backward pass, which would free a graph that is not the call's own."""
        nodes = list(_nodes(tensors, self._outside))
        self._passed.update(nodes)
        for node in nodes:
            if hasattr(node, "variable"):
                self.use_gradient(node.variable, False)
        if not self._outside.isdisjoint(nodes):
            raise Unfusable(
                "its gradient flows into a tensor from outside, such as an argument. Detach that, "
                "or compute it inside"
            )

    def spent(self, tensor: Tensor, slots: Mapping[int, int], verb: str) -> Spent | None:
        """The history of a tensor that leaves the function. `slots` go by their tensors' ids."""
        if not tensor.requires_grad:
            has_own_block = tensor.is_inference() and not torch.is_inference_mode_enabled()
            return INFERENCE if has_own_block else None
        nodes = list(_nodes([tensor], self._outside))
        freed = set(filter(_is_freed, nodes))
        # A backward pass for some inputs alone, such as a probe's weights, needs no freed node.
        whole = set(_nodes([tensor], freed)) - self._passed
        is_live = not freed or any(hasattr(node, "variable") for node in whole)
        if is_live or tensor.retains_grad or self._outside.intersection(nodes):
            raise Unfusable(
                f"it {verb} a tensor that needs a gradient. Call backward() inside the function, "
                "or detach() the tensor if no gradient is meant to flow through it"
            )
        leaves = (slots.get(id(getattr(node, "variable", None))) for node in nodes)
        return Spent(type(tensor.grad_fn).__name__, tuple(i for i in leaves if i is not None))


def has_live_history(value: Any, depth: int = 6) -> bool:
    """Whether it holds a tensor that has come from a forward pass, and through no backward pass."""
    if isinstance(value, Tensor):
        return _node_of(value) is not None and not any(map(_is_freed, _nodes([value], ())))
    if isinstance(value, Distribution):
        value = vars(value)
    if isinstance(value, dict | TensorDict):
        value = list(value.values())
    items = value[:64] if depth and isinstance(value, list | tuple) else ()
    return any(has_live_history(each, depth - 1) for each in items)


def with_history(tensor: Tensor, name: str, leaves: Collection[Tensor] = ()) -> Tensor:
    """The same memory, with a history that leads to these leaves and takes no backward pass."""
    if name == INFERENCE.name:
        with torch.inference_mode():
            memory, offset = tensor.untyped_storage(), tensor.storage_offset()
            return tensor.new_empty(0).set_(memory, offset, tensor.shape, tensor.stride())
    with torch.inference_mode(False), torch.enable_grad():
        anchor = () if leaves else (torch.empty(0, requires_grad=True, device="cpu"),)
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


def _node_of(tensor: Tensor) -> Any:
    try:
        return tensor.grad_fn
    except RuntimeError:  # See `is_leaf`. No gradient can flow through such a view.
        return None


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
    except RuntimeError as error:
        return "a second time" in str(error)
    return False
