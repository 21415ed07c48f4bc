"""The closed list of rules. The modules in `rules/` fill it, and all else is refused."""

from __future__ import annotations

import types
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from torchrl_ext.envs.compiled.python import flow
from torchrl_ext.envs.compiled.python.context import refuse
from torchrl_ext.envs.compiled.python.objects import Array, Iterator, Method, Mutable, Range
from torchrl_ext.envs.compiled.python.values import Number, Opaque, Union

F = TypeVar("F", bound=Callable[..., Any])

FUNCTIONS: dict[Any, Callable[..., Any]] = {}
METHODS: dict[tuple[type, str], Callable[..., Any]] = {}
ATTRIBUTES: dict[tuple[type, str], Callable[..., Any]] = {}
# Each gives the rule for a whole kind of callable, such as all ufuncs, or None.
FAMILIES: list[Callable[[Any], Callable[..., Any] | None]] = []
UNREAD = "The key of the rule that says whether a value is a log, whose items are not kept"


class Symbolic:
    """The base of further kinds of value, such as a DataFrame's row. It has a real `type`."""

    type: Any = types.FunctionType


class Rule(Symbolic):
    """A function over the compiler's values, where the env's code expects a callable."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function


def rule(*functions: Any) -> Callable[[F], F]:
    return _registering(FUNCTIONS, functions)


def method(kinds: Any, *names: str) -> Callable[[F], F]:
    return _registering(METHODS, _pairs(kinds, names))


def attribute(kinds: Any, *names: str) -> Callable[[F], F]:
    return _registering(ATTRIBUTES, _pairs(kinds, names))


def _pairs(kinds: Any, names: tuple[str, ...]) -> list[tuple[type, str]]:
    return [(k, name) for k in (kinds if isinstance(kinds, tuple) else (kinds,)) for name in names]


def _registering(table: dict[Any, Any], keys: Any) -> Callable[[F], F]:
    def register(function: F) -> F:
        table.update(dict.fromkeys(keys, function))
        return function

    return register


def type_of(value: Any) -> type:
    """The class of the real value."""
    if isinstance(value, Number | Mutable | Array | Iterator | Range | Method | Symbolic):
        return value.type
    return type(value)


def find(table: dict[tuple[type, str], Any], value: Any, name: str) -> Any:
    kinds = (type(value),) if isinstance(value, Symbolic) else type_of(value).__mro__
    return next((table[kind, name] for kind in kinds if (kind, name) in table), None)


def call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """What the env's code gets from this call."""
    if isinstance(function, Union):
        return flow.each(lambda one: call(one, *args, **kwargs), function)
    if isinstance(function, Method):
        return call(function.function, function.receiver, *args, **kwargs)
    if isinstance(function, Rule):
        return function.function(*args, **kwargs)
    if isinstance(function, Opaque):
        refuse(function.reason)
    if isinstance(function, Hashable) and function in FUNCTIONS:
        return FUNCTIONS[function](*args, **kwargs)
    for family in FAMILIES:
        if (found := family(function)) is not None:
            return found(*args, **kwargs)
    refuse(
        f"There is no rule for {name_of(function)}. Write this with arithmetic and NumPy's basic "
        "functions, or work it out in __init__."
    )


def name_of(function: Any) -> str:
    name = getattr(function, "__qualname__", None) or getattr(function, "__name__", None)
    if not isinstance(name, str):
        return f"calling a {type_of(function).__name__}"
    module = str(getattr(function, "__module__", None) or "builtins").partition(".")[0]
    return name if module == "builtins" else f"{module}'s {name}"
