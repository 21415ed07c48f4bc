"""An int or a float whose value is a tensor, so that one trace holds for all its values.

`loss.item()`, Adam's step count and a scheduled learning rate are such numbers. Arithmetic on them
is recorded like any other op. Comparing one, or handing it to code that needs a real number, reads
the tensor, and so is a guard. It is no subclass of `float`, which C code could read unnoticed.
"""

from __future__ import annotations

import operator
import sys
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchrl_ext.devices import CPU
from torchrl_ext.fusion import is_library

DTYPES: dict[type, torch.dtype] = {int: torch.int64, float: torch.float64}
MAX_INT = 1 << 62
MARK = "\ue000"  # Of Unicode's private use area. Two of them enclose a number's index in a text.


class _Current(threading.local):
    """The step that Python is running in this thread.

    Attributes:
        texts: Each number that it has formatted, with the format. None outside a step.
        results: Those of its arithmetic, so that a comparison which it repeats is one guard.
    """

    texts: list[tuple[Number, str]] | None = None
    results: dict[tuple[Any, ...], tuple[Any, Any]]


current = _Current()


def kind_of(value: object) -> type | None:
    """`int` or `float`, for a value that a `Number` can stand for."""
    if type(value) is Number:
        return value.kind
    if type(value) is int:
        return int if abs(value) < MAX_INT else None
    return float if issubclass(type(value), float) else None


class Number:
    """A number, held in a tensor without dimensions on the CPU."""

    __slots__ = ("kind", "tensor")
    __array_priority__ = 100  # NumPy's numbers leave arithmetic to this class.

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.kind = tensor, float if tensor.is_floating_point() else int

    @classmethod
    def read(cls, tensor: Tensor) -> Number:
        """What `tensor.item()` gives."""
        dtype = DTYPES[float if tensor.is_floating_point() else int]
        return cls(tensor.detach().reshape(()).to(CPU.torch).to(dtype, copy=True))

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self.kind

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Lets torch's argument parser accept a number. While tracing, `Operands` comes first."""
        return func(*plain(args), **plain(kwargs or {}))

    def value(self) -> Any:
        return self.kind(self.tensor)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.value(), name)

    def __bool__(self) -> bool:
        return bool(self.tensor != 0)

    def __float__(self) -> float:
        return float(self.value())

    def __int__(self) -> int:
        return int(self.value())

    def __index__(self) -> int:
        return operator.index(self.value())

    def __hash__(self) -> int:
        return hash(self.value())

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.array(self.value(), dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        return self.kind, (self.value(),)

    def __pos__(self) -> Number:
        return self

    def __neg__(self) -> Number:
        return Number(-self.tensor)

    def __abs__(self) -> Number:
        return Number(self.tensor.abs())

    def __round__(self, digits: int | None = None) -> Any:
        if digits is None or self.kind is int or not 0 <= digits <= 12:
            return round(self.value(), digits)
        return Number((self.tensor * 10.0**digits).round() / 10.0**digits)

    def __format__(self, spec: str) -> str:
        """In a step it gives a mark, which is replaced once the text is logged or returned."""
        if (texts := current.texts) is None:
            return format(self.value(), spec)
        format(self.kind(), spec)  # Raises for a bad one.
        texts.append((self, spec))
        return f"{MARK}{len(texts) - 1}{MARK}"

    def __repr__(self) -> str:
        return format(self, "")


def plain(value: Any) -> Any:
    """The arguments of a call, with real numbers in them."""
    if type(value) is Number:
        return value.value()
    if type(value) is dict:
        return {key: plain(item) for key, item in value.items()}
    if type(value) is slice:
        return slice(*plain((value.start, value.stop, value.step)))
    return type(value)(map(plain, value)) if type(value) in (list, tuple) else value


def _as_tensor(value: Any, kind: type) -> Tensor:
    if type(value) is Number:
        return value.tensor.to(DTYPES[kind])
    return torch.scalar_tensor(value, dtype=DTYPES[kind], device=CPU.torch)


def _is_ordinary(function: Callable[..., Any], left: Tensor, right: Tensor) -> bool:
    """Whether torch gives what Python does, and not an error, a complex number or a huge int."""
    if function in (operator.truediv, operator.floordiv, operator.mod):
        return bool(right != 0)
    if left.is_floating_point():
        whole = right == right.floor()
        return function is not pow or bool((left > 0) | ((right >= 0) & ((left == 0) | whole)))
    return bool(function(left.double(), right.double()).abs() < MAX_INT)


def _binary(function: Callable[..., Any], reflected: bool, compares: bool) -> Callable[..., Any]:
    def method(self: Number, other: Any) -> Any:
        pair = (other, self) if reflected else (self, other)
        if isinstance(other, Tensor):
            return NotImplemented
        kinds = {self.kind, int if type(other) is bool else kind_of(other)}
        if current.texts is None or None in kinds or (function is pow and float not in kinds):
            return function(*plain(pair))
        key = (function, *(id(each) if type(each) is Number else repr(each) for each in pair))
        if key not in current.results:
            kind = float if float in kinds or function is operator.truediv else int
            left, right = (_as_tensor(each, kind) for each in pair)
            # Optimisers keep to ordinary numbers. A guard for each parameter would cut the graph.
            trusted = function is operator.mul or is_library(
                sys._getframe(1).f_globals.get("__name__")
            )
            result: Any
            if compares:
                result = bool(function(left, right))
            elif function in _TOTAL or (kind is float and trusted):
                result = Number(function(left, right))
            else:
                ordinary = _is_ordinary(function, left, right)
                result = Number(function(left, right)) if ordinary else function(*plain(pair))
            current.results[key] = result, pair
        return current.results[key][0]

    return method


_TOTAL = (operator.add, operator.sub)

for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
    _function = pow if _name == "pow" else getattr(operator, _name)
    setattr(Number, f"__{_name}__", _binary(_function, False, False))
    setattr(Number, f"__r{_name}__", _binary(_function, True, False))
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    setattr(Number, f"__{_name}__", _binary(getattr(operator, _name), False, True))
