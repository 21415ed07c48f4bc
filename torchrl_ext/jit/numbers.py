"""An int or a float whose value is a tensor, so that one trace holds for all its values.

`loss.item()`, Adam's step count and a scheduled learning rate are such numbers, but only in a
rehearsal. The arithmetic in which torch agrees with Python is recorded like any other op. All else
is done by Python on the real value, and reading that is a guard. It is no subclass of `float`,
which C code could read unnoticed.
"""

from __future__ import annotations

import dis
import itertools
import math
import operator
import sys
import threading
import types
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchrl_ext.devices import CPU
from torchrl_ext.fusion import MAX_INT, Unfusable, is_library, is_number, locate
from torchrl_ext.jit import texts

SMALL_STEP = 1 << 24  # No program runs long enough to overflow an int by adding less than this.
EXACT_INT = 1 << 53  # Up to here, a float holds each int.
IMITATED = ("int", "float", "list", "deque", "dict", "ndarray")


class _Current(threading.local):
    """The results of this thread's arithmetic, so that a repeated comparison is one guard."""

    results: dict[tuple[Any, ...], tuple[Any, Any]] | None = None  # None outside a rehearsal.


current = _Current()


class StandInType(type):
    """Only `type(x)` tells a stand-in. So comparing that with a real type is refused."""

    def __eq__(cls, other: object) -> bool:
        asks = current.results is not None and getattr(other, "__name__", None) in IMITATED
        if asks and not is_library(sys._getframe(1).f_globals.get("__name__")):
            raise Unfusable(asks_for_type(str(locate(sys._getframe()))))
        return cls is other

    def __hash__(cls) -> int:
        return hash(float)  # So that a set or a dict of types compares it.


def refuse_operators(cls: type, refuse: Callable[..., Any], *more: str) -> None:
    """Python looks these up on the type, so no `__getattr__` hears of them."""
    arithmetic = "add sub mul matmul truediv floordiv mod divmod pow and or xor lshift rshift"
    others = """eq ne lt le gt ge neg pos abs invert bool int float complex index round hash
        len iter reversed getitem setitem delitem contains repr str format reduce_ex array"""
    names = [prefix + name for name in arithmetic.split() for prefix in ("", "r", "i")]
    for name in (*names, *others.split(), *more):
        if f"__{name}__" not in vars(cls):
            setattr(cls, f"__{name}__", refuse)


def asks_for_type(where: str) -> str:
    return f"{where} asks for the exact type of a value that changes. Use isinstance()"


def compares_types(code: types.CodeType, scope: dict[str, Any]) -> bool:
    """Whether the user's code has `type(x) is float` or the like, which no metaclass hears of."""
    if "type" not in code.co_names or is_library(scope.get("__name__")):
        return False
    pairs = itertools.pairwise(dis.get_instructions(code))
    return any(first.argval in IMITATED and second.opname == "IS_OP" for first, second in pairs)


def compares_objects(code: types.CodeType, scope: dict[str, Any]) -> bool:
    """Whether the user's code has an `is` with no constant, which can tell a copy."""
    if is_library(scope.get("__name__")):
        return False
    pairs = itertools.pairwise(dis.get_instructions(code))
    operands = (first for first, second in pairs if second.opname == "IS_OP")
    # A split function's own variables have names that no source can spell.
    return any(e.opname != "LOAD_CONST" and not e.argrepr.startswith("<") for e in operands)


def tells_objects_apart(code: types.CodeType, scope: dict[str, Any]) -> bool:
    """The same, or a `match`, which asks an object's type what it is like and not the object."""
    matches = (each.opname.startswith("MATCH_") for each in dis.get_instructions(code))
    return compares_objects(code, scope) or (not is_library(scope.get("__name__")) and any(matches))


def dtype_of(kind: type) -> torch.dtype:
    return torch.int64 if kind is int else torch.float64


def tensor_of(number: Any) -> Tensor:
    """Of a stand-in, before any rounding to digits, or of a real number."""
    if type(number) is Number:
        return number.unrounded
    return torch.scalar_tensor(number, dtype=dtype_of(type(number)), device=CPU.torch)


class Number(metaclass=StandInType):
    """A number, held in a tensor without dimensions on the CPU.

    Attributes:
        kind: The type that it stands for.
        digits: Those of a `round` that Python makes when it is given the number.
        counts_from: The stand-in that it was made from by adding and subtracting alone.
    """

    __slots__ = ("counts_from", "digits", "kind", "unrounded")
    __array_priority__ = 100  # NumPy's numbers leave arithmetic to this class.

    def __init__(self, tensor: Tensor, kind: type, digits: int | None = None) -> None:
        self.unrounded, self.kind, self.digits = tensor, kind, digits
        self.counts_from: Number | None = self

    @classmethod
    def read(cls, tensor: Tensor) -> Number:
        """What `tensor.item()` gives."""
        kind = float if tensor.is_floating_point() else int
        return cls(tensor.detach().reshape(()).to(CPU.torch).to(dtype_of(kind), copy=True), kind)

    @property
    def tensor(self) -> Tensor:
        return self.unrounded if self.digits is None else tensor_of(self.value())

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self.kind

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Lets torch's argument parser accept a number. While tracing, `Operands` comes first."""
        return func(*plain(args), **plain(kwargs or {}))

    def value(self) -> Any:
        read = int if self.kind is int else float
        value = self.kind(read(self.unrounded))
        return value if self.digits is None else round(value, self.digits)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or not hasattr(self.kind, name):
            raise AttributeError(f"{self.kind.__name__!r} object has no attribute {name!r}")
        return getattr(self.value(), name)

    def __bool__(self) -> bool:
        return bool(self.tensor != 0)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.array(self.value(), dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        return self.kind, (self.value(),)

    def __pos__(self) -> Number:
        return self

    def __neg__(self) -> Number:
        return Number(-self.tensor, self.kind)

    def __abs__(self) -> Number:
        return Number(self.tensor.abs(), self.kind)

    def __round__(self, digits: int | None = None) -> Any:
        if type(digits) is not int or digits < 0:
            return round(self.value(), plain(digits))
        return Number(self.tensor, self.kind, digits)

    def __repr__(self) -> str:
        is_as_formatted = self.kind is not np.float64
        marked = is_as_formatted and texts.mark(self, None, sys._getframe(1))
        return marked or repr(self.value())

    def __str__(self) -> str:
        return texts.mark(self, None, sys._getframe(1)) or str(self.value())

    def __format__(self, spec: str) -> str:
        format(self.kind(), spec)  # Raises for a bad one.
        return texts.mark(self, spec, sys._getframe(1)) or format(self.value(), spec)


def plain(value: Any) -> Any:
    """The arguments of a call, with real numbers in them."""
    if type(value) is Number:
        return value.value()
    if type(value) is dict:
        return {key: plain(item) for key, item in value.items()}
    if type(value) is slice:
        return slice(*plain((value.start, value.stop, value.step)))
    return type(value)(map(plain, value)) if type(value) in (list, tuple) else value


def _kind_of(value: Any) -> type | None:
    if type(value) is Number:
        return value.kind
    if type(value) is int and abs(value) > EXACT_INT:
        return None
    return type(value) if type(value) is bool or is_number(value) else None


def _operand(value: Any, dtype: torch.dtype) -> Tensor:
    if type(value) is Number:
        return value.tensor.to(dtype)
    return torch.scalar_tensor(value, dtype=dtype, device=CPU.torch)


def _is_ordinary(function: Callable[..., Any], pair: Any, left: Tensor, right: Tensor) -> bool:
    """Whether torch gives what Python does, and not an error, a complex number or a huge int."""
    if function in (operator.truediv, operator.floordiv, operator.mod):
        return bool(right != 0)
    if left.is_floating_point():
        return function is not pow or bool(function(left, right).isfinite())
    if function is not operator.mul and any(type(n) is int and abs(n) < SMALL_STEP for n in pair):
        return True
    return bool(function(left.double(), right.double()).abs() < MAX_INT)


def _compute(function: Callable[..., Any], pair: Any, kinds: list[Any], trusted: bool) -> Any:
    kind = type(function(kinds[0](1), kinds[1](1)))
    exact = set(kinds) <= {int, bool} and function is not operator.truediv
    left, right = (_operand(each, dtype_of(int if exact else float)) for each in pair)
    if kind in (bool, np.bool_):
        return kind(bool(function(left, right)))
    if (function is pow and exact) or not (
        (trusted and not exact) or _is_ordinary(function, pair, left, right)
    ):
        return function(*plain(pair))
    result = Number(function(left, right), kind)
    if function in (operator.add, operator.sub) and type(pair[0]) is Number:
        result.counts_from = pair[0].counts_from
    return result


def _binary(function: Callable[..., Any], reflected: bool) -> Callable[..., Any]:
    def method(self: Number, other: Any) -> Any:
        if isinstance(other, Tensor):
            return NotImplemented
        pair = (other, self) if reflected else (self, other)
        kinds, results = list(map(_kind_of, pair)), current.results
        if results is None or None in kinds:
            return function(*plain(pair))
        key = (function, *(id(each) if type(each) is Number else repr(each) for each in pair))
        if key not in results:
            # Optimisers keep to ordinary numbers. A guard for each parameter would cut the graph.
            caller = str(sys._getframe(1).f_globals.get("__name__"))
            results[key] = _compute(function, pair, kinds, caller.startswith("torch.optim.")), pair
        return results[key][0]

    return method


def _by_python(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    return lambda *args: function(*plain(args[::-1] if reflected else args))


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
    _function = pow if _name == "pow" else getattr(operator, _name)
    setattr(Number, f"__{_name}__", _binary(_function, False))
    setattr(Number, f"__r{_name}__", _binary(_function, True))
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    setattr(Number, f"__{_name}__", _binary(getattr(operator, _name), False))
for _name in ("and", "or", "xor", "lshift", "rshift", "divmod"):
    _function = divmod if _name == "divmod" else getattr(operator, f"__{_name}__")
    setattr(Number, f"__{_name}__", _by_python(_function))
    setattr(Number, f"__r{_name}__", _by_python(_function, reflected=True))
for _function in (
    *(int, float, complex, hash),
    *(operator.index, operator.invert, math.floor, math.ceil, math.trunc),
):
    setattr(Number, f"__{_function.__name__}__", _by_python(_function))
