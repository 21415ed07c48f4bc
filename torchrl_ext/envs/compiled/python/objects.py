"""Objects that can change in place. Each keeps its identity, so aliases behave as in Python.

A write takes effect only for the envs that have reached it.
"""

from __future__ import annotations

import enum
import types
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from torchrl_ext.envs.compiled.errors import Reason
from torchrl_ext.envs.compiled.graph import build
from torchrl_ext.envs.compiled.graph.nodes import TRUE, Node
from torchrl_ext.envs.compiled.python import flow
from torchrl_ext.envs.compiled.python.context import now, refuse
from torchrl_ext.envs.compiled.python.values import (
    MISSING,
    Number,
    alternatives,
    compacted,
    merge,
    number,
    storage,
    union,
)


class Contents(enum.Enum):
    CONTENTS = "In place of a key: all that a list or an array holds"


CONTENTS = Contents.CONTENTS
SMALL_BUFFER = 16
FEW_APPENDS = 8  # Under different conditions. More are placed all at once.


class Mutable:
    """The base of these objects.

    Attributes:
        type: The class of the real object.
        real: The object that it stands for, if that was there before the first reset.
        birth: The condition under which it exists.
        frozen: Why it may not be changed, if it is only a copy of what the real env has.
    """

    def __init__(self, kind: Any, real: Any = None) -> None:
        self.type, self.real = kind, real
        self.birth = now().path if real is None else TRUE
        self.frozen: Reason | None = None

    def begin_write(self, key: Any = CONTENTS) -> None:
        if self.frozen is not None:
            refuse(self.frozen)
        if self.real is not None:
            now().world.note_write(self.real, key)

    def written(self, new: Any, old: Any) -> Any:
        return new if flow.covers(self.birth) else merge(now().path, new, old)


class Table(Mutable):
    """Values by constant keys: the variables of a call, and the base of dicts and instances.

    Args:
        kind: As for `Mutable`.
        real: Likewise.
        fetch: Gives the real object's value for a key, when that is first needed.
    """

    def __init__(
        self, kind: Any, real: Any = None, fetch: Callable[[Any], Any] | None = None
    ) -> None:
        super().__init__(kind, real)
        self.cells: dict[Any, Any] = {}
        self._fetch = fetch

    def peek(self, key: Any) -> Any:
        """The value for all envs, which may be `MISSING`."""
        if key not in self.cells:
            if self._fetch is None or (value := self._fetch(key)) is MISSING:
                return MISSING
            self.cells[key] = value
        return self.cells[key]

    def get(self, key: Any) -> Any:
        return flow.narrow(self.peek(key))

    def set(self, key: Any, value: Any) -> None:
        self.begin_write(key)
        self.cells[key] = self.written(value, self.peek(key))


class Instance(Table):
    """An object of a class that is written in Python."""


class Dict(Table):
    """A dict.

    Attributes:
        default: The `default_factory` of a defaultdict.
        is_ordered: Whether `keys` gives the order of every env.
    """

    default: Any = None
    is_ordered = True

    def keys(self) -> list[Any]:
        """All that some env has."""
        return list(dict.fromkeys([*(self.real or ()), *self.cells]))

    def set(self, key: Any, value: Any) -> None:
        may_be_new = any(each is MISSING for _, each in alternatives(self.get(key)))
        if may_be_new and self.real is not None:
            now().world.unordered.add(id(self.real))
        elif may_be_new and key in self.cells and key != next(reversed(self.cells)):
            self.is_ordered = False
        super().set(key, value)


class List(Mutable):
    """A list, a deque, or a set as a list without repeats.

    Attributes:
        items: As many as the longest has.
        length: How many of them count.
        forgotten: How many come before them, in a log.
        bits: For a set, the node that says which members those are.
        path: Where that log lies in the state.
        maxlen: That of a deque.
    """

    def __init__(
        self, items: Iterable[Any], kind: Any = list, real: Any = None, maxlen: int | None = None
    ) -> None:
        super().__init__(kind, real)
        self._items, self.maxlen = list(items), maxlen
        self._length: Any = len(self._items)
        self._appended: list[tuple[Node, Any]] = []  # Not yet in their places.
        self.forgotten: Any = 0
        self.bits: Any = None
        self.path = ""

    @property
    def items(self) -> list[Any]:
        self._place_appended()
        return self._items

    @property
    def length(self) -> Any:
        self._place_appended()
        return self._length

    def hold(self, items: Iterable[Any], length: Any) -> None:
        """For all envs."""
        self._items, self._length, self._appended = list(items), length, []

    def append(self, value: Any) -> None:
        self.begin_write()
        self._appended.append((now().path, value))

    def copy(self) -> List:
        made = List((), self.type, None, self.maxlen)
        made.take_over(self)
        return made

    def take_over(self, other: List) -> None:
        """All that it holds, for all envs."""
        self.hold(other.items, other.length)
        self.forgotten, self.bits, self.path = other.forgotten, other.bits, other.path

    def lengths(self) -> list[tuple[Node, int]]:
        """Each length that it may have here, with its condition."""
        return [(c, n) for c, n in self.all_lengths() if flow.possible(c)]

    def all_lengths(self) -> list[tuple[Node, int]]:
        if not isinstance(self.length, Number):
            return [(TRUE, self.length)]
        known = flow.few_values(self.length, len(self.items) + 2)
        assert known is not None
        return sorted(known.alternatives, key=lambda pair: pair[1])

    def write(self, index: int, value: Any) -> None:
        """For the envs that are here. The length stays."""
        self.begin_write()
        if index < len(self.items):
            self.items[index] = self.written(value, self.items[index])
        else:
            self._items += [value] * (index + 1 - len(self.items))

    def resize(self, length: Any) -> None:
        self.begin_write()
        self._length = self.written(length, self.length)
        del self.items[self.all_lengths()[-1][1] :]

    def replace(self, items: Iterable[Any]) -> None:
        items = list(items)
        for index, item in enumerate(items):
            self.write(index, item)
        self.resize(len(items))
        self.forgotten = self.written(0, self.forgotten)
        if self.bits is not None:
            self.bits = build.select(now().path, build.constant(0), self.bits)

    def _place_appended(self) -> None:
        if not self._appended:
            return
        context, appended, self._appended = now(), self._appended, []
        is_long = len({path for path, _ in appended}) > FEW_APPENDS and self.maxlen is None
        if is_long and type(self._length) is int and (packed := compacted(appended)) is not None:
            self._items = self._items[: self._length] + packed[0]
            self._length = number(build.apply("add", packed[1], build.constant(self._length)), int)
            return
        entry = context.path
        for path, value in appended:
            context.path = path
            lengths = self.lengths()
            for condition, count in lengths:
                context.path = build.both(path, condition) if len(lengths) > 1 else path
                shifted = [*self._items, value][1:] if count == self.maxlen else None
                for index, item in [(count, value)] if shifted is None else enumerate(shifted):
                    self.write(index, item)
            context.path = path
            if lengths:
                self.resize(union((c, min(n + 1, len(self._items))) for c, n in lengths))
        context.path = entry


class Buffer(Mutable):
    """The memory of one or more arrays.

    Attributes:
        has_any_order: Whether the real array's strides are unknown.
    """

    has_any_order = False

    def __init__(self, node: Node, dtype: np.dtype, real: Any = None) -> None:
        super().__init__(np.ndarray, real)
        self.node, self.dtype = node, dtype


class Array:
    """A NumPy array.

    Attributes:
        positions: Where each element lies in the buffer. It has the real array's strides, so
            NumPy itself tells which operations give views.
        offset: Is added to those, for a view whose place differs from env to env.
        real: The array that it stands for, if that was there before the first reset.
    """

    type = np.ndarray

    def __init__(
        self, buffer: Buffer, positions: np.ndarray, offset: Node | None = None, real: Any = None
    ) -> None:
        self.buffer, self.positions, self.offset, self.real = buffer, positions, offset, real
        self.dtype, self.shape, self.size = buffer.dtype, positions.shape, positions.size

    @classmethod
    def of(cls, node: Node, dtype: Any, shape: tuple[int, ...], like: Any = None) -> Array:
        """A new array. Its strides are in the order of those of `like`, or else in C's."""
        positions = np.arange(np.prod(shape, dtype=int)).reshape(shape)
        node = build.spread(node, positions.size)
        if like is not None and not like.flags.c_contiguous:
            positions = np.empty_like(like, np.int64)
            positions.ravel("K")[:] = np.arange(positions.size)
            node = build.take(node, build.constant(positions.ravel().argsort()))
        return cls(Buffer(node, np.dtype(dtype)), positions)

    @classmethod
    def constant(cls, values: np.ndarray) -> Array:
        node = build.constant(values, storage(values.dtype))
        return cls.of(node, values.dtype, values.shape, values)

    def places(self) -> Node:
        places = build.constant(self.positions)
        return places if self.offset is None else build.apply("add", places, self.offset)

    def read(self) -> Node:
        """Its elements in C's order."""
        return build.take(flow.narrow_node(self.buffer.node), self.places())

    def write(self, values: Node, places: Node | None = None) -> None:
        """Into all of its elements, or into other places of its buffer."""
        if not self.positions.flags.writeable:
            flow.throw(ValueError, "assignment destination is read-only")
        buffer, path = self.buffer, now().path
        buffer.begin_write()
        places = self.places() if places is None else places
        if flow.covers(buffer.birth):
            buffer.node = build.put(flow.narrow_node(buffer.node), places, values)
        elif buffer.node.size <= SMALL_BUFFER or places.size == buffer.node.size:
            new = build.put(flow.narrow_node(buffer.node), places, values)
            buffer.node = build.select(path, new, buffer.node)
        else:
            values = build.select(path, values, build.take(buffer.node, places))
            buffer.node = build.put(buffer.node, places, values)


class Iterator:
    """What can be looped over once. `run` calls its argument with each item."""

    type = types.GeneratorType

    def __init__(self, run: Callable[[Callable[[Any], None]], None]) -> None:
        self.run = run
        self.uses: list[Node] = []


@dataclass(frozen=True, eq=False)
class Range:
    """A range whose start or length is not constant."""

    start: Any
    count: Any
    step: int
    type = range


@dataclass(frozen=True, eq=False)
class Method:
    """A function with its first argument."""

    function: Any
    receiver: Any
    type = types.MethodType
