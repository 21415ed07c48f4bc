"""The real objects of one env, and the places in them that are state."""

from __future__ import annotations

import collections
import sys
import types
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from torchrl_ext.envs.compiled.python.context import refuse
from torchrl_ext.envs.compiled.python.heap import (
    DICTS,
    IMMUTABLE,
    LISTS,
    is_library,
    is_numeric,
    is_plain_class,
    memory_of,
    own_names,
    own_value,
)
from torchrl_ext.envs.compiled.python.objects import CONTENTS
from torchrl_ext.envs.compiled.python.values import MISSING
from torchrl_ext.envs.compiled.samplers.stand_ins import StandIns


class Place(NamedTuple):
    """An attribute, the value of a key, or the contents of a list or an array.

    Attributes:
        original: What it held before the first reset.
    """

    owner: Any
    key: Any
    path: str
    original: Any

    def get(self) -> Any:
        return value_at(self.owner, self.key)

    def set(self, value: Any) -> None:
        owner = self.owner
        if self.key is not CONTENTS:
            set_value(owner, self.key, value)
        elif isinstance(owner, np.ndarray):
            owner.ravel("K")[:] = value
        else:
            owner.clear()
            (owner.update if isinstance(owner, set) else owner.extend)(value)


def value_at(owner: Any, key: Any) -> Any:
    if key is not CONTENTS:
        return own_value(owner, key)
    return owner.ravel("K").copy() if isinstance(owner, np.ndarray) else owner.copy()


def set_value(owner: Any, key: Any, value: Any) -> None:
    if isinstance(owner, dict | list | collections.deque):
        if value is MISSING:
            owner.pop(key, None)  # type: ignore[call-arg]
        else:
            owner[key] = value
    elif isinstance(owner, type | types.ModuleType):
        setattr(owner, key, value)
    elif value is not MISSING:
        object.__setattr__(owner, key, value)
    elif own_value(owner, key) is not MISSING:
        object.__delattr__(owner, key)


class World:
    """One real env, which stands for all.

    Args:
        env: That env.
        twin: Another, by which the objects that envs share are told from their own.
        given: What else they may share, such as their arguments.

    Attributes:
        places: All that a step or a reset writes, or in which envs differ from their start.
        generators: Each holder and key under which the source has found a generator.
        shared_reads: Likewise for globals and the like, with the value that they had.
        unordered: The ids of its dicts whose order can differ from env to env.
        written: The paths of the places that have been written since this was last emptied.
    """

    def __init__(self, env: Any, twin: Any, given: Iterable[Any] = ()) -> None:
        self.env, self.stand_ins = env, StandIns()
        self.places: dict[tuple[int, Any], Place] = {}
        self.generators: dict[tuple[int, Any], tuple[Any, Any]] = {}
        self.shared_reads: dict[tuple[int, Any], tuple[Any, Any, Any]] = {}
        self.unordered: set[int] = set()
        self.written: set[str] = set()
        self._owners: set[int] = set()
        others = reachable([twin], {})
        self.shared = reachable([*given, *_globals_around(others)], {})
        self.owned = reachable([env], self.shared | others)
        self.shared |= {key: others[key] for key in reachable([env], {}).keys() & others.keys()}

    def owns(self, real: Any) -> bool:
        return id(real) in self.owned

    def is_state(self, real: Any) -> bool:
        return id(memory_of(real) if is_numeric(real) else real) in self._owners

    def sizes(self) -> list[int]:
        """The whole numbers among the settings of its objects, and the sides of its arrays."""
        found: list[int] = []
        for value, _ in self.owned.values():
            if is_numeric(value):
                found += value.shape
            elif type(value) in DICTS or is_plain_class(type(value)):
                own = (x for x in own_names(value) if (id(value), x) not in self.places)
                found += (x for x in (own_value(value, name) for name in own) if type(x) is int)
        return found

    def add_place(self, owner: Any, key: Any) -> Place:
        if (id(owner), key) not in self.places:
            path = self.owned[id(owner)][1]
            if key is CONTENTS:
                path += "<contents>"
            else:
                path += f"[{key!r}]" if isinstance(owner, dict) else f".{key}"
            self.places[id(owner), key] = Place(owner, key, path, value_at(owner, key))
            self._owners.add(id(owner))
        return self.places[id(owner), key]

    def note_write(self, real: Any, key: Any) -> None:
        if not self.owns(real) or id(real) in self.shared:
            refuse(
                f"This changes a {type(real).__name__} that all envs share: a global, an attribute "
                "of a class or an argument. Give each env a copy of its own in __init__."
            )
        self.written.add(self.add_place(real, key).path)

    def note_read(self, holder: Any, key: Any, value: Any) -> None:
        self.shared_reads[id(holder), key] = holder, key, value

    def sampler_for(self, real: Any, holder: Any, key: Any) -> Any:
        found = self.stand_ins.of(real)
        if found is not None and holder is not None:
            self.generators[id(holder), key] = holder, key
        return found

    def rewind(self, but: Collection[str] = ()) -> None:
        """To before the first reset, but for the places with these paths."""
        for place in self.places.values():
            if place.path not in but:
                place.set(place.original)


def reachable(roots: list[Any], known: dict[int, Any]) -> dict[int, tuple[Any, str]]:
    """The objects that can change, by id, each with its shortest path."""
    found: dict[int, tuple[Any, str]] = {}
    pending = [(root, "self") for root in roots]
    for value, path in pending:  # It grows.
        if id(value) not in found and id(value) not in known:
            found[id(value)] = value, path
            pending += (
                (part, path + name)
                for name, part in _parts(value)
                if not isinstance(part, (*IMMUTABLE, types.ModuleType))
            )
    return found


def _parts(value: Any) -> Iterator[tuple[str, Any]]:
    kind = type(value)
    if kind in LISTS or isinstance(value, tuple):
        yield from ((f"[{i}]", x) for i, x in enumerate(value) if not isinstance(x, int | float))
    elif kind in DICTS:
        yield from ((f"[{key!r}]", item) for key, item in value.items())
    elif is_numeric(value):
        yield ".base", memory_of(value)
    elif (inner := captured(value)) is not None:
        yield from ((f".captured[{i}]", each) for i, each in enumerate(inner))
    elif is_plain_class(kind):
        yield from ((f".{name}", own_value(value, name)) for name in own_names(value))


def holds_values(value: Any) -> bool:
    kind = type(value)
    return kind in (*LISTS, *DICTS) or is_numeric(value) or is_plain_class(kind)


def captured(function: Any) -> tuple[Any, ...] | None:
    """What a function, a method or a partial holds. None for all else."""
    if type(function) is types.MethodType:
        return function.__func__, function.__self__
    if type(function) is partial:
        return function.func, function.args, *function.keywords.items()
    if type(function) is not types.FunctionType:
        return None
    cells = []
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # It is empty.
            cells.append(cell.cell_contents)
    return (
        function.__code__,
        *cells,
        function.__defaults__,
        *(function.__kwdefaults__ or {}).values(),
    )


def _globals_around(objects: dict[int, tuple[Any, str]]) -> Iterator[Any]:
    """The attributes of their classes, and the globals of those classes' modules."""
    kinds = {cls for value, _ in objects.values() for cls in type(value).__mro__}
    own = [
        cls for cls in kinds if not is_library(cls) and not cls.__module__.startswith("gymnasium.")
    ]
    for space in (*own, *filter(None, {sys.modules.get(cls.__module__) for cls in own})):
        yield from (value for name, value in vars(space).items() if not name.startswith("__"))
