"""Finds the places in which a newly built env differs from the one that stands for all."""

from __future__ import annotations

import copy
import pickle
from typing import Any

import numpy as np

from torchrl_ext.envs.compiled.errors import Refusal
from torchrl_ext.envs.compiled.python.heap import (
    DICTS,
    IMMUTABLE,
    LISTS,
    is_numeric,
    is_pandas,
    is_plain_class,
    memory_of,
    own_names,
    own_value,
)
from torchrl_ext.envs.compiled.python.objects import CONTENTS
from torchrl_ext.envs.compiled.state.world import Place, World, captured, value_at

UNKNOWN: Any = object()  # In place of a value that cannot be state.


def are_equal(a: Any, b: Any) -> bool:
    """Of two values of one type that the compiler never changes."""
    if isinstance(a, float | np.floating):
        return repr(a) == repr(b)
    if isinstance(a, frozenset):  # A loop over it depends on its order.
        return list(a) == list(b)
    if isinstance(a, IMMUTABLE):
        return bool(a == b)
    if is_pandas(a) and hasattr(a, "equals"):
        return bool(a.equals(b))
    try:
        return pickle.dumps(a) == pickle.dumps(b)
    except Exception:
        return False


class Differences:
    """Pairs each object of the other env with one of the world's."""

    def __init__(self, world: World, other: Any) -> None:
        self._world = world
        self._ours: dict[int, Any] = {}  # By the id of the other's object.
        self._paired: set[int] = set()
        self._found: list[tuple[Any, Any, Any]] = []
        self.is_alike = self._stands_for(world.env, other)

    def places(self) -> list[tuple[Place, Any]]:
        """Each with the other's value, in which the world's objects have taken their places."""
        if not self._found:
            return []
        world = self._world
        memo = {key: value for key, (value, _) in world.shared.items()} | self._ours
        return [(world.add_place(owner, key), _copied(x, memo)) for owner, key, x in self._found]

    def _stands_for(self, a: Any, b: Any) -> bool:
        """Whether it does, once the differences inside it are noted."""
        world = self._world
        if a is b:
            if world.owns(a) and not isinstance(a, tuple):
                world.shared[id(a)] = world.owned[id(a)]
            return True
        if type(a) is not type(b):
            return False
        if isinstance(a, IMMUTABLE):
            return are_equal(a, b)
        if world.stand_ins.of(a) is not None:
            return world.stand_ins.of(a) is world.stand_ins.of(b)
        if isinstance(a, tuple):
            return len(a) == len(b) and all(map(self._stands_for, a, b))
        if id(a) in self._paired or id(b) in self._ours:
            return self._ours.get(id(b)) is a
        if not self._has_its_form(a, b):
            return False
        self._paired.add(id(a))
        self._ours[id(b)] = a
        if self._look_inside(a, b):
            return True
        del self._ours[id(b)]
        return False

    def _has_its_form(self, a: Any, b: Any) -> bool:
        if not self._world.owns(a) or id(b) in self._world.shared:
            return False
        if is_numeric(a):
            return _layout(a) == _layout(b)
        if type(a) in DICTS:
            return all(isinstance(key, (*IMMUTABLE, tuple)) for key in b)
        return (
            getattr(a, "maxlen", None) == getattr(b, "maxlen", None) if type(a) in LISTS else True
        )

    def _look_inside(self, a: Any, b: Any) -> bool:
        if is_numeric(a):
            if memory_of(a) is not a and memory_of(a) is not None:
                return self._stands_for(memory_of(a), memory_of(b))
            is_equal = a.tobytes() == b.tobytes()
            if not is_equal and memory_of(a) is None:
                return False
        elif type(a) is set:
            is_equal = list(a) == list(b)
        elif type(a) in LISTS:
            is_equal = len(a) == len(b) and all(map(self._stands_for, a, b))
        elif (inner := captured(a)) is not None:
            return self._stands_for(inner, captured(b))
        elif type(a) in DICTS or is_plain_class(type(a)):
            if type(a) in DICTS and list(a) != list(b):
                self._world.unordered.add(id(a))
            for name in dict.fromkeys([*own_names(a), *own_names(b)]):
                if not self._stands_for(own_value(a, name), own_value(b, name)):
                    self._found.append((a, name, own_value(b, name)))
            return True
        else:
            return are_equal(a, b)
        if not is_equal:
            self._found.append((a, CONTENTS, value_at(b, CONTENTS)))
        return True


def differences_of(world: World, other: Any) -> list[tuple[Place, Any]]:
    differences = Differences(world, other)
    if not differences.is_alike:
        raise Refusal("This env cannot be compiled. The function makes envs of different classes.")
    return differences.places()


def _layout(array: np.ndarray) -> Any:
    base = memory_of(array)
    start = None if base is None else (array.ctypes.data - base.ctypes.data, base is array)
    return array.shape, array.dtype, array.strides, start


def _copied(value: Any, memo: dict[int, Any]) -> Any:
    kind = type(value)
    is_plain = kind in (*LISTS, *DICTS, np.ndarray) or is_plain_class(kind)
    if not (is_plain or isinstance(value, (*IMMUTABLE, tuple))):
        return memo.get(id(value), UNKNOWN)
    try:
        return copy.deepcopy(value, memo)
    except Exception:
        return UNKNOWN
