"""An operation that Python makes in the middle of a graph, such as `np.mean(losses)`.

No graph can end between a forward pass and its backward pass. So there the operation is a host
callback, on copies of its operands. That is right only if it depends on nothing but their values
and on generators, so only the libraries' functions of values are taken. Any other is simply called,
and so refused again.
"""

from __future__ import annotations

import functools
import math
import operator
import random
import types
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchrl_ext.fusion import is_plain
from torchrl_ext.jit.numbers import Number, tensor_of
from torchrl_ext.jit.services import call_method, call_on_values, is_inside_function, is_rehearsing

# By the names of their nodes in a syntax tree.
OPERATORS: dict[str, Callable[..., Any]] = {
    **{"Add": operator.add, "Sub": operator.sub, "Mult": operator.mul, "Div": operator.truediv},
    **{"FloorDiv": operator.floordiv, "Mod": operator.mod, "Pow": operator.pow},
    **{"LShift": operator.lshift, "RShift": operator.rshift, "MatMult": operator.matmul},
    **{"BitAnd": operator.and_, "BitOr": operator.or_, "BitXor": operator.xor},
    **{"Eq": operator.eq, "NotEq": operator.ne, "Lt": operator.lt, "LtE": operator.le},
    **{"Gt": operator.gt, "GtE": operator.ge, "Subscript": operator.getitem},
}
_TESTS = {math.isnan: torch.isnan, math.isinf: torch.isinf, math.isfinite: torch.isfinite}
_PACKAGES = {"math", "statistics", "numpy", "time"}
_FUNCTIONS = (
    *(int, float, bool, abs, round, divmod, pow, sum, sorted),
    *(torch.randint, torch.from_numpy, torch.tensor, torch.as_tensor),
    *(Tensor, torch.FloatTensor, torch.LongTensor),
)
_SAMPLERS = (np.random.Generator, np.random.RandomState, random.Random)


def callback(function: Any) -> Any:
    """What to call in the place of a function."""
    if not is_inside_function():
        return function
    if function is float or any(function is each for each in _TESTS):
        return functools.partial(_in_torch, function) if is_rehearsing() else function
    if function is min or function is max:
        return functools.partial(_extreme, function) if is_rehearsing() else function
    owner = getattr(function, "__self__", None)
    if type(owner) in _SAMPLERS:
        return functools.partial(call_on_values, owner, function.__name__, function)
    if _is_of_values(function):
        return functools.partial(call_on_values, function, function.__name__, function)
    return function


def member(owner: Any, name: str) -> Any:
    """The same for `owner.name`."""
    is_array = isinstance(owner, np.ndarray | np.generic)
    is_tensor = name in ("numpy", "tolist") and is_plain(owner)
    if is_inside_function() and (is_array or is_tensor):
        method = functools.partial(call_method, name)
        return functools.partial(call_on_values, call_method, name, method, owner)
    return callback(getattr(owner, name))


def operate(kind: str, left: Any, right: Any) -> Any:
    function = OPERATORS[kind]
    if not is_inside_function():
        return function(left, right)
    return call_on_values(function, function.__name__, function, left, right)


def _in_torch(function: Any, value: Any) -> Any:
    """`float` and the tests of `math` need no callback."""
    if is_plain(value) and value.numel() == 1 and not value.is_complex():
        value = Number.read(value.detach().long() if value.dtype is torch.bool else value)
    if type(value) is not Number:
        return function(value)
    tensor = value.tensor.double()
    return Number(tensor, float) if function is float else bool(_TESTS[function](tensor))


def _extreme(function: Any, *values: Any, **options: Any) -> Any:
    """That of two floats, as in a bound on a learning rate, needs no guard."""
    are_floats = len(values) == 2 and all(each.__class__ is float for each in values)
    if options or not are_floats or not any(type(each) is Number for each in values):
        return function(*values, **options)
    first, second = (each.tensor if type(each) is Number else tensor_of(each) for each in values)
    is_second = second < first if function is min else second > first
    return Number(torch.where(is_second, second, first), float)


def _is_of_values(function: Any) -> bool:
    if any(function is each for each in _FUNCTIONS) or type(function) is np.ufunc:
        return True
    is_bound = not isinstance(getattr(function, "__self__", None), types.ModuleType | None)
    package = str(getattr(function, "__module__", None)).partition(".")[0]
    return package in _PACKAGES and hasattr(function, "__name__") and not is_bound
