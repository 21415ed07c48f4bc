"""The function that is given to a `fit`. It may be made anew for each batch, as a closure is."""

from __future__ import annotations

import dis
import types
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

from torch.optim import Optimizer

from torchrl_ext.algorithms.custom.weights import Adam
from torchrl_ext.errors import UsageError


def identity(function: Any) -> tuple[str, Hashable]:
    """Its name, and what stays the same from batch to batch: its code, and its optimisers."""
    if not callable(function):
        raise UsageError(f"fit takes a function first, and was given a {type(function).__name__}.")
    values: list[Any] = []
    while isinstance(function, partial):
        function, values = function.func, [*values, *function.args, *function.keywords.values()]
    values += [*(getattr(function, "__defaults__", None) or ()), *(_variables(function) or ())]
    optimizers = tuple(id(each) for each in values if isinstance(each, Optimizer | Adam))
    name = getattr(function, "__name__", type(function).__name__).strip("<>")
    return name, (getattr(function, "__code__", id(type(function))), optimizers)


class Held:
    """A trace holds for one function object. So that stays, and gets each batch's variables."""

    def __init__(self) -> None:
        self.function: Any = None
        self.args: list[Any] = []
        self.keywords: dict[str, Any] = {}

    def take(self, function: Callable[..., Any]) -> None:
        self.args.clear()
        self.keywords.clear()
        if type(function) is partial:
            self.args += function.args
            self.keywords |= function.keywords
            function = function.func
        if not _only_reads_values(function):
            if function != self.function:
                self.function = function
            return
        cells = function.__closure__ or ()
        if not getattr(self.function, "is_copy", False):
            own = tuple(types.CellType() for _ in cells)
            self.function = types.FunctionType(function.__code__, function.__globals__, closure=own)
            self.function.is_copy = True
        for kept, cell in zip(self.function.__closure__ or (), cells, strict=True):
            kept.cell_contents = cell.cell_contents
        self.function.__defaults__ = function.__defaults__
        self.function.__kwdefaults__ = function.__kwdefaults__


def _variables(function: Any) -> list[Any] | None:
    """The values in its closure, or None if one is yet to be assigned."""
    try:
        return [cell.cell_contents for cell in getattr(function, "__closure__", None) or ()]
    except ValueError:
        return None


def _only_reads_values(function: Any) -> bool:
    """Whether a copy with variables of its own does the same. Other closures could share them."""
    values = _variables(function)
    if type(function) is not types.FunctionType or values is None:
        return False
    if any(getattr(each, "__closure__", None) for each in values):
        return False
    return not _assigns(function.__code__, set(function.__code__.co_freevars))


def _assigns(code: types.CodeType, names: set[str]) -> bool:
    writes = (x for x in dis.get_instructions(code) if x.opname in ("STORE_DEREF", "DELETE_DEREF"))
    inner = (each for each in code.co_consts if isinstance(each, types.CodeType))
    return any(x.argval in names for x in writes) or any(_assigns(x, names) for x in inner)
