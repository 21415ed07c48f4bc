"""What the real env gets for values that the state does not keep, such as a log's old items.

Where the compiler has read a step, it knows that no result depends on them, so an example will do.
A step that is left to the real env may run code that it has not read, and gets an `Unknown`.
"""

from __future__ import annotations

from typing import Any, NoReturn

import numpy as np

from torchrl_ext.envs.compiled.python.objects import Array, Dict, List
from torchrl_ext.envs.compiled.python.values import (
    Opaque,
    alternatives,
    is_number,
    like,
    number_type,
)

ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul")
COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")


def _itself(self: Any, *args: Any, **kwargs: Any) -> Any:
    return self


class Anything(float):
    """The example for a value of which nothing is known."""

    __getitem__ = __call__ = __add__ = __radd__ = __sub__ = __rsub__ = _itself

    def __format__(self, spec: str) -> str:
        return "?"

    def __len__(self) -> int:
        return 0

    def __iter__(self) -> Any:
        return iter(())


ANYTHING = Anything(1.0)


def example_of(value: Any) -> Any:
    """A real value of the same kind."""
    value = alternatives(value)[-1][1]
    if is_number(value):
        return number_type(value)(1)
    if isinstance(value, Array):
        return np.ones(value.shape, value.dtype)
    if isinstance(value, tuple):
        return like(value, map(example_of, value))
    if isinstance(value, List):
        return list(map(example_of, value.items))
    if isinstance(value, Dict):
        return {key: example_of(item) for key, item in value.cells.items()}
    if isinstance(value, str) or (isinstance(value, Opaque) and value.is_text):
        return "?"
    return ANYTHING


class Unknown:
    """What is computed from it is unknown too. It may be printed, but nothing else can read it.

    Attributes:
        was_needed: Whether something has tried, which the env's own `except` could hide.
    """

    def __init__(self, path: str) -> None:
        self.path, self.was_needed = path, False

    def _fail(self, *args: Any) -> NoReturn:
        self.was_needed = True
        raise TypeError(f"{self.path} is not kept")

    __bool__ = __float__ = __int__ = __index__ = __hash__ = __contains__ = _fail
    __call__ = __neg__ = __abs__ = __round__ = _itself

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self

    def __format__(self, spec: str) -> str:
        return "?"


for _name in (*ARITHMETIC, *(f"r{name}" for name in ARITHMETIC), *COMPARISONS):
    setattr(Unknown, f"__{_name}__", _itself)
