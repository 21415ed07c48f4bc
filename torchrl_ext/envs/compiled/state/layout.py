"""Where each place of the state lies in the rows of floats and of integers."""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from torchrl_ext.envs.compiled.errors import TooLarge
from torchrl_ext.envs.compiled.graph import build
from torchrl_ext.envs.compiled.graph.nodes import DOUBLE, INT, TRUE, Node
from torchrl_ext.envs.compiled.graph.program import FLOATS, INTEGERS, Column, Key
from torchrl_ext.envs.compiled.python.context import now, reason
from torchrl_ext.envs.compiled.python.heap import (
    DICTS,
    IMMUTABLE,
    LISTS,
    is_numeric,
    is_plain_class,
    known,
    lift,
    own_names,
    own_value,
)
from torchrl_ext.envs.compiled.python.objects import CONTENTS, Array, Dict, Instance, List
from torchrl_ext.envs.compiled.python.values import Opaque, like
from torchrl_ext.envs.compiled.state.differences import UNKNOWN
from torchrl_ext.envs.compiled.state.forms import readable
from torchrl_ext.envs.compiled.state.placeholders import Unknown
from torchrl_ext.envs.compiled.state.rows import Loader, Row, Span, Spans, Storer, key_for
from torchrl_ext.envs.compiled.state.slots import Slot
from torchrl_ext.envs.compiled.state.world import Place, World

MAX_COLUMNS = 1 << 18
COUNTER = "the counter of the stream"

Writes = list[tuple[Key, int, Node]]


class Layout:
    """The forms that the state of the envs can have at one stage.

    Attributes:
        spans: The columns of each form.
        columns: The two rows.
    """

    def __init__(self, world: World) -> None:
        self._world = world
        self._slots: dict[str, tuple[Place, Slot]] = {}
        self.spans: Spans = {}
        self.columns: dict[Key, Column] = {}
        self._arrange()

    def fingerprint(self) -> str:
        """Equal for layouts in which rows mean the same."""
        slots = (slot for _, slot in self._slots.values())
        described = [(slot.path, slot.describe()) for slot in slots if any(slot.columns())]
        return hashlib.sha256(repr((described, self.spans)).encode()).hexdigest()[:16]

    def load(self) -> None:
        """Put nodes that read the rows into all its places."""
        loader = Loader(self.spans)
        now().counter = loader.node(COUNTER)
        for place, slot in self._slots.values():
            _put(place, slot.load(loader))

    @contextmanager
    def keeping(self) -> Iterator[None]:
        """Afterwards, the places for which it has columns hold what they did before."""
        kept = [(place, _get(place)) for place, slot in self._slots.values() if any(slot.columns())]
        yield
        for place, value in kept:
            _put(place, value)

    def store(self, storer: Storer, varied: Collection[str] = ()) -> Writes:
        """What writes the world's places into the rows. It is incomplete if a slot has grown."""
        values = [(place, _get(place)) for place in list(self._world.places.values())]
        self.take_in(values, storer, varied)
        writes: Writes = [(INTEGERS, 0, now().counter)]
        for name, options in storer.nodes.items():
            if (span := self.spans.get(name)) is not None:
                node = build.cast(build.chosen(options), DOUBLE if span.key == FLOATS else INT)
                writes.append((span.key, span.start, node))
        return writes

    def take_in(
        self, values: Iterable[tuple[Place, Any]], storer: Storer, varied: Collection[str] = ()
    ) -> None:
        for place, value in sorted(values, key=lambda pair: pair[0].path):
            if place.path not in self._slots:
                storer.grow()
                self._slots = dict(
                    sorted([*self._slots.items(), (place.path, (place, Slot(place.path)))])
                )
            storer.varies = place.path in varied
            self._slots[place.path][1].store(value, TRUE, storer)
        if storer.has_grown:
            self._arrange()

    def restore(
        self, floats: np.ndarray, integers: np.ndarray, unknowns: list[Unknown] | None = None
    ) -> None:
        """Give the real env the state of one row. See `Row` for `unknowns`."""
        row = Row(self.spans, floats, integers, self._world)
        row.unknowns = unknowns
        self._world.rewind(but=self._slots.keys())
        self._world.stand_ins.stream.counter = int(integers[0])
        for place, slot in self._slots.values():
            place.set(slot.read(row))

    def capture(self, floats: np.ndarray, integers: np.ndarray, values: Any = None) -> None:
        """Write the real env's state into a row, or else these values by path.

        Raises:
            Misfit: It has a form that the layout lacks.
        """
        row = Row(self.spans, floats, integers, self._world)
        integers[0] = self._world.stand_ins.stream.counter
        for path, (place, slot) in self._slots.items():
            slot.write(place.get() if values is None else values[path], row)

    def name_of(self, key: Key, column: int) -> str:
        spans = self.spans.items()
        return next(
            readable(n) for n, x in spans if x.key == key and 0 <= column - x.start < x.size
        )

    def _arrange(self) -> None:
        widths, self.spans = {FLOATS: 0, INTEGERS: 1}, {COUNTER: Span(INTEGERS, 0, 1, None)}
        for _, slot in self._slots.values():
            for name, size, dtype in slot.columns():
                if name not in self.spans:
                    self.spans[name] = Span(key := key_for(dtype), widths[key], size, dtype)
                    widths[key] += size
        if sum(widths.values()) > MAX_COLUMNS:
            raise TooLarge(f"its state has more than {MAX_COLUMNS:,} numbers")
        self.columns = {
            FLOATS: Column((max(widths[FLOATS], 1),), DOUBLE),
            INTEGERS: Column((widths[INTEGERS],), INT),
        }


def _get(place: Place) -> Any:
    owner = lift(place.owner)
    if place.key is not CONTENTS:
        return owner.peek(place.key)
    if isinstance(owner, Array):
        return Array.of(owner.buffer.node, owner.dtype, (owner.buffer.node.size,))
    return owner.copy()


def _put(place: Place, value: Any) -> None:
    owner = lift(place.owner)
    if place.key is not CONTENTS:
        owner.cells[place.key] = value
    elif isinstance(owner, Array):
        owner.buffer.node = known(value).read()
    else:
        owner.take_over(known(value))


def as_value(real: Any, path: str, memo: dict[int, Any], unknown: Any = None) -> Any:
    """For what a newly built env holds in a place. Objects of its own are copied.

    `unknown` gives what stands for a part that has no form, if it comes from elsewhere.
    """
    world, kind = now().world, type(real)

    def inner(item: Any) -> Any:
        return as_value(item, path, memo, unknown)

    def opaque() -> Any:
        return _unknown(path) if unknown is None else unknown(path, real)

    if id(real) in memo:
        return memo[id(real)]
    if isinstance(real, tuple):
        return like(real, map(inner, real))
    if isinstance(real, IMMUTABLE) or id(real) in world.owned or id(real) in world.shared:
        return lift(real) if kind is not int or abs(real) < 2**53 else opaque()
    made: Any
    if is_numeric(real):
        made = memo[id(real)] = Array.constant(real)
    elif kind in LISTS:
        made = memo[id(real)] = List((), kind, None, getattr(real, "maxlen", None))
        made.replace(map(inner, real))
    elif real is not UNKNOWN and (kind in DICTS or is_plain_class(kind)):
        made = memo[id(real)] = (Dict if kind in DICTS else Instance)(kind)
        made.cells = {name: inner(own_value(real, name)) for name in own_names(real)}
        if kind in DICTS:
            made.default = lift(getattr(real, "default_factory", None))
    else:
        return lift(world.stand_ins.of(real)) or opaque()
    return made


def _unknown(path: str) -> Opaque:
    return Opaque(
        reason(
            f"{readable(path)} differs from env to env, and is no number, text, array or plain "
            "object. Make it an array, or build it once and give it to all envs."
        )
    )
