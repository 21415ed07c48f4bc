"""Remembers where some tensors lie and how, to tell quickly whether that has changed."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from operator import attrgetter

from torch import Tensor

from torchrl_ext import upstream

_MEASURES = (Tensor.size, Tensor.stride, attrgetter("requires_grad"), attrgetter("dtype"))


class TensorMarks:
    """Their addresses, sizes, strides and flags, and how many attributes they have."""

    def __init__(self, tensors: Iterable[Tensor] = ()) -> None:
        self._tensors = list({id(tensor): tensor for tensor in tensors}.values())
        self._memory, self._geometry = self._locate(), self._measure()
        self._same_geometry: Callable[[], bool] = bool
        self._checks = 0

    def untouched(self) -> bool:
        if self._locate() != self._memory:
            return False
        if self._same_geometry():
            return True
        if self._measure() != self._geometry:
            return False
        self._checks += 1
        if self._checks == 2:  # Marks that last repay making it.
            self._same_geometry = _native_check(self._tensors)
        return True

    def _locate(self) -> object:
        tensors = self._tensors
        return list(map(Tensor.data_ptr, tensors)), sum(map(len, map(vars, tensors)))

    def _measure(self) -> object:
        return [list(map(measure, self._tensors)) for measure in _MEASURES]


def _native_check(tensors: list[Tensor]) -> Callable[[], bool]:
    """torch.compile's guard on sizes, strides and flags. It is quick, but only its yes counts."""
    if (guards := upstream.find("torch:_C._dynamo.guards.TensorGuards")) is None:
        return bool
    made = guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    return partial(made.check, *tensors)
