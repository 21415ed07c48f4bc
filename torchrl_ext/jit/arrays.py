"""NumPy's arrays and scalars, which a graph holds as tensors."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchrl_ext.fusion import Unfusable, locate
from torchrl_ext.jit.numbers import Number, StandInType, refuse_operators

_DTYPES = {
    torch.empty(0, dtype=dtype, device="cpu").numpy().dtype: dtype
    for dtype in (
        *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
        *(torch.float16, torch.float32, torch.float64),
    )
}
_NUMPY_DTYPES = {dtype: other for other, dtype in _DTYPES.items()}
SCALARS = {each.type for each in _DTYPES} - {np.bool_, np.float64}  # The last is a `float`.


def as_tensor(value: Any) -> Tensor | None:
    """A tensor in an array's memory, or with a scalar's value. None if torch has no such."""
    if type(value) in SCALARS:
        return torch.from_numpy(np.array(value))
    if type(value) is not np.ndarray or value.dtype not in _DTYPES or not value.flags.writeable:
        return None
    try:
        return torch.from_numpy(value)
    except ValueError:  # Its strides are negative, or no multiples of its items' size.
        return None


def as_numpy(tensor: Tensor, kind: type) -> Any:
    return tensor.numpy() if kind is np.ndarray else tensor.numpy()[()]


class Array(metaclass=StandInType):
    """Stands for one in a rehearsal. torch may take it, but NumPy has to run outside the graph."""

    __slots__ = ("kind", "tensor")

    def __init__(self, tensor: Tensor, kind: type) -> None:
        self.tensor, self.kind = tensor, kind

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self.kind

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Lets torch's argument parser accept it. While tracing, `Operands` comes first."""
        raise _refusal()

    def as_operand(self) -> Any:
        """torch reads a scalar as Python's number."""
        return self if self.kind is np.ndarray else Number.read(self.tensor)

    def __len__(self) -> int:
        return len(self.tensor)

    def __getattr__(self, name: str) -> Any:
        shape, dtype = tuple(self.tensor.shape), _NUMPY_DTYPES[self.tensor.dtype]
        form = {"shape": shape, "ndim": len(shape), "size": self.tensor.numel(), "dtype": dtype}
        if name in form:
            return form[name]
        if not hasattr(self.kind, name):
            raise AttributeError(name)
        raise _refusal()


def _refusal() -> Unfusable:
    return Unfusable(f"{locate(sys._getframe())} computes with NumPy, which a graph cannot repeat")


def _refuse(array: Array, *others: Any) -> Any:
    if array.kind is not np.ndarray and any(isinstance(each, Tensor) for each in others[:1]):
        return NotImplemented  # A scalar leaves that to the tensor.
    raise _refusal()


refuse_operators(Array, _refuse)
