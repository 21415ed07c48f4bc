"""Values that differ from env to env and cannot be changed in place, and how two are merged."""

from __future__ import annotations

import enum
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from torchrl_ext.envs.compiled.errors import Reason, TooLarge
from torchrl_ext.envs.compiled.graph import build
from torchrl_ext.envs.compiled.graph.nodes import BOOL, DOUBLE, FALSE, FLOAT, INT, TRUE, Node

MAX_ALTERNATIVES = 600
MAX_INTEGER = 2**62 - 1  # Of a Python int within a step, so that no sum of two overflows.
PYTHON_NUMBERS = (bool, int, float)
NUMPY_NUMBERS = tuple(np.dtype(code).type for code in "?bhilqBHILQfd")
NUMBERS = frozenset(PYTHON_NUMBERS + NUMPY_NUMBERS)


class Missing(enum.Enum):
    MISSING = "The value of a variable, an attribute or a key that does not exist"


MISSING = Missing.MISSING


@dataclass(frozen=True, slots=True)
class Number:
    """A number of one exact type, such as `int` or `np.float32`."""

    node: Node
    type: type


@dataclass(frozen=True, slots=True, eq=False)
class Union:
    """A value whose type or identity differs, with conditions that exclude each other."""

    alternatives: list[tuple[Node, Any]]


@dataclass(frozen=True, slots=True, eq=False)
class Opaque:
    """A value that is not computed, such as a log's text. It may be stored, but not used."""

    reason: Reason
    is_text: bool = False


def storage(dtype: Any) -> np.dtype:
    """The dtype of the nodes for a type. All integers are held in 64 bits."""
    dtype = np.dtype(dtype)
    return {"b": BOOL, "i": INT, "u": INT}.get(dtype.kind) or (FLOAT if dtype == FLOAT else DOUBLE)


def is_number(value: Any) -> bool:
    if type(value) is int:
        return abs(value) <= MAX_INTEGER
    return type(value) is Number or type(value) in NUMBERS


def number_type(value: Any) -> type:
    return value.type if isinstance(value, Number) else type(value)


def node_of(value: Any) -> Node:
    return value.node if isinstance(value, Number) else build.constant(value, storage(type(value)))


def number(node: Node, kind: type) -> Any:
    """The plain number, if the node is constant."""
    return kind(node.detail[0]) if node.is_constant else Number(node, kind)


def alternatives(value: Any) -> list[tuple[Node, Any]]:
    return value.alternatives if isinstance(value, Union) else [(TRUE, value)]


def merge(condition: Node, then: Any, otherwise: Any) -> Any:
    return union([(condition, then), (build.negate(condition), otherwise)])


def union(options: Iterable[tuple[Node, Any]]) -> Any:
    """One value for several. Numbers of one type become one, as do tuples of one length."""
    options = list(options)
    if all(value is options[0][1] for _, value in options):
        return options[0][1]
    families: dict[Any, list[tuple[Node, Any]]] = {}
    for condition, value in _flattened(options):
        families.setdefault(family(value), []).append((condition, value))
    if len(families) > MAX_ALTERNATIVES:
        raise TooLarge(f"a value can be more than {MAX_ALTERNATIVES} different objects or texts")
    if len(families) < 2:
        return _joined(*families.values()) if families else options[0][1]
    return Union([(build.any_of(c for c, _ in each), _joined(each)) for each in families.values()])


def family(value: Any) -> Any:
    """Equal for values that merge into one."""
    if is_number(value):
        return number_type(value)
    if isinstance(value, tuple):
        return type(value), len(value)
    if isinstance(value, str | bytes | int | range):
        return type(value), value
    return Opaque if isinstance(value, Opaque) else id(value)


def like(model: tuple[Any, ...], items: Iterable[Any]) -> tuple[Any, ...]:
    """A tuple of the same class, which may be a named one."""
    return tuple.__new__(type(model), items)


def compacted(options: list[tuple[Node, Any]]) -> tuple[list[Any], Node] | None:
    """The values whose condition holds, moved to the front, and their count.

    None unless all are numbers of one type, or tuples of such.
    """
    count, flags = len(options), build.concat([condition for condition, _ in options], BOOL)
    order = build.argsort(build.cast(build.apply("logical_not", flags), INT), count)

    def column(values: list[Any]) -> list[Any] | None:
        first = values[0]
        if any(family(value) != family(first) for value in values):
            return None
        if isinstance(first, tuple) and first:
            columns: list[Any] = [column(list(each)) for each in zip(*values, strict=True)]
            return None if None in columns else [like(first, x) for x in zip(*columns, strict=True)]
        if not is_number(first):
            return None
        kind = number_type(first)
        moved = build.take(build.concat(list(map(node_of, values)), storage(kind)), order)
        return [number(build.take(moved, build.constant(i)), kind) for i in range(count)]

    items = column([value for _, value in options])
    return None if items is None else (items, build.reduce("add", build.cast(flags, INT), count))


def _flattened(options: list[tuple[Node, Any]]) -> Iterator[tuple[Node, Any]]:
    for outer, value in options:
        for inner, each in alternatives(value):
            if (condition := build.both(outer, inner)) is not FALSE:
                yield condition, each


def _joined(options: list[tuple[Node, Any]]) -> Any:
    first = options[0][1]
    if len(options) == 1:
        return first
    if isinstance(first, tuple):
        return like(first, (union((c, x[i]) for c, x in options) for i in range(len(first))))
    if is_number(first):
        return number(build.chosen([(c, node_of(x)) for c, x in options]), number_type(first))
    return first
