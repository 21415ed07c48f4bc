"""Sees each call of torch's Python API during a trace, for what reaches no aten op."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sized
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torchrl_ext.fusion.ir import schemas
from torchrl_ext.fusion.ir.traces import storage_id
from torchrl_ext.fusion.ir.tree_spec import is_bare
from torchrl_ext.fusion.state.kinds import is_library
from torchrl_ext.fusion.trace.lookups import Lookups
from torchrl_ext.fusion.trace.selections import Selections
from torchrl_ext.fusion.trace.watch import ESCAPES, MOVES_WEIGHTS, Watch, locate

_READS = {"item", "__bool__", "__int__", "__float__", "__index__", "__complex__"}
_FROM_LISTS = {"tensor", "as_tensor", "asarray", "new_tensor"}
_INDEXING = {"__getitem__", "__setitem__"}
# These change when a tensor is written or replaced, which needs no new trace. Libraries read them
# only to compare two tensors, but users keep them, as the key of a cache.
_BOOKKEEPING = {"_version", "_cdata", "data_ptr", "untyped_storage", "storage", "is_shared"}
# A function is traced on copies of its arguments, which lie elsewhere and have another history.
_ORIGINS = {"storage_offset", "as_strided", "_base", "_is_view", "is_set_to", "is_inference"}


class Functions(TorchFunctionMode):
    """It refuses such calls or, where it can, runs them through ops that are recorded.

    Args:
        watch: Says when the trace is paused.
        lookups: Takes the indexing by numbers in tensors.
        selections: Takes the indexing by masks.
        nodes: Grows with each op and guard.
        refuse: Called with the reason when the step does what cannot be replayed.
        guard_sizes: Guards those arguments of a function that C++ reads as sizes.
    """

    gradients_are_state = False

    def __init__(
        self,
        watch: Watch,
        lookups: Lookups,
        selections: Selections,
        nodes: Sized,
        refuse: Callable[[str], None],
        guard_sizes: Callable[[str, tuple[Any, ...], dict[str, Any]], None],
    ) -> None:
        super().__init__()
        self._watch, self._lookups, self._nodes = watch, lookups, nodes
        self._selections = selections
        self._refuse_step, self._guard_sizes = refuse, guard_sizes

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._watch.paused:
            return func(*args, **kwargs)
        name, selections = getattr(func, "__name__", ""), self._selections
        if selections:
            if name == "__setitem__" and selections.write(*args):
                return None
            if not kwargs and (part := selections.compute(func, name, args)) is not None:
                return part
            selections.settle((args, *kwargs.values()))
        recorded = len(self._nodes)
        if name == "__get__":
            name = getattr(func.__self__, "__name__", "")
            if name == "grad" and not self.gradients_are_state:
                self._refuse("reads a tensor's grad")
        elif name == "__deepcopy__" and is_bare(args[0]):
            return _deep_copy(*args)
        elif name == "tolist" and args[0].dtype is torch.bool and not args[0].any():
            return torch.zeros(args[0].shape, dtype=torch.bool, device="cpu").tolist()
        elif name.endswith("rnn_flatten_weight"):
            self._refuse(MOVES_WEIGHTS)
        elif name in ESCAPES:
            self._refuse(f"takes values out of torch with {name}()")
        elif (name in _FROM_LISTS and _lists_tensors((*args, *kwargs.values()))) or (
            name in _INDEXING and _lists_tensors(args[1] if type(args[1]) is tuple else args[1:2])
        ):
            self._refuse("builds a tensor from a list of tensors")
        elif name in _INDEXING:
            if name == "__getitem__" and (part := selections.read(*args)) is not None:
                return part
            args = (*self._lookups.rewrite(*args[:2]), *args[2:])
        elif name.isidentifier():
            self._guard_sizes(name, args, kwargs)
        hidden = name in _BOOKKEEPING or (name in _ORIGINS and self.gradients_are_state)
        if hidden and not is_library(_caller().f_globals.get("__name__")):
            self._refuse(f"reads a tensor's {name}")
        work, before = self._watch.work, self._watch.work.ops + self._watch.work.views
        result = func(*args, **kwargs)
        if name == "lstm" and args[0].is_cpu:  # The backward pass has twice as many again.
            work.unrolled += (work.ops + work.views - before) * (1 + 2 * torch.is_grad_enabled())
        if name in _READS and len(self._nodes) == recorded:
            self._refuse("reads a tensor in a way that cannot be traced")
        return result

    def _refuse(self, what: str) -> None:
        self._refuse_step(f"{locate(sys._getframe())} {what}")


def _caller() -> FrameType:
    """The frame that called torch's function, above any modes that passed the call on."""
    frame = sys._getframe(2)
    while frame.f_back is not None and frame.f_code.co_name == "__torch_function__":
        frame = frame.f_back
    return frame


def _lists_tensors(values: tuple[Any, ...]) -> bool:
    lists = [value for value in values if isinstance(value, list | tuple)]
    return next(schemas.tensors_in(lists), None) is not None


def _deep_copy(tensor: Tensor, memo: dict[Any, Any]) -> Tensor:
    """As torch's, it copies the whole storage once, so that copies alias as their originals do."""
    key = (storage_id(tensor), tensor.dtype)
    if key not in memo:
        length = tensor.untyped_storage().nbytes() // tensor.itemsize
        memo[key] = tensor.as_strided((length,), (1,), 0).clone()
    return memo[key].as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
