"""Remembers where some tensors lie and how, to tell quickly whether that has changed."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from torch import Tensor

from torchrl_ext import upstream


class TensorMarks:
    """Their addresses, sizes, strides and flags, and which have no attributes."""

    def __init__(self, tensors: Iterable[Tensor] = ()) -> None:
        self._tensors = list({id(tensor): tensor for tensor in tensors}.values())
        self._addresses = list(map(Tensor.data_ptr, self._tensors))
        # A log has the others.
        self._bare = [each for each in map(vars, self._tensors) if not each]
        self._geometry = self._measure()
        self._same_geometry: Callable[..., bool] | None = None
        self._checks = 0

    def untouched(self) -> bool:
        tensors = self._tensors
        if [*map(Tensor.data_ptr, tensors)] != self._addresses or any(self._bare):
            return False
        if self._same_geometry is not None and self._same_geometry(*tensors):
            return True
        if self._measure() != self._geometry:
            return False
        self._checks += 1
        if self._checks == 2:  # Marks that last repay making it.
            self._same_geometry = tensor_guard(tensors)
        return True

    def _measure(self) -> object:
        return [(t.shape, t.stride(), t.requires_grad, t.dtype) for t in self._tensors]


def tensor_guard(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """torch.compile's guard on sizes, strides and flags. It is quick, but only its yes counts."""
    if (guards := upstream.find("torch:_C._dynamo.guards.TensorGuards")) is None:
        return lambda *_: False
    return guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
