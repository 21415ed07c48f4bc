"""The form of lists, deques and sets, whose lengths may vary."""

from __future__ import annotations

from typing import Any

import numpy as np

from torchrl_ext.envs.compiled.errors import Restart
from torchrl_ext.envs.compiled.graph import build
from torchrl_ext.envs.compiled.graph.nodes import TRUE, Node
from torchrl_ext.envs.compiled.python import flow
from torchrl_ext.envs.compiled.python.context import now, refuse
from torchrl_ext.envs.compiled.python.objects import List
from torchrl_ext.envs.compiled.python.values import node_of, number, union
from torchrl_ext.envs.compiled.rules.bitmaps import Bitmap
from torchrl_ext.envs.compiled.rules.logs import MAX_ITEMS, why_not_whole
from torchrl_ext.envs.compiled.state.forms import (
    Columns,
    Form,
    MakeSlot,
    Scalar,
    exclusive,
    readable,
)
from torchrl_ext.envs.compiled.state.placeholders import ANYTHING, example_of
from torchrl_ext.envs.compiled.state.rows import Loader, Misfit, Row, Storer

GROWTHS = 2  # A list that has outgrown its slots this often is taken to go on growing.
WIDENING = 4

Lengths = list[tuple[Node, int]]


class ListForm(Form):
    """One that keeps growing is first taken for a log. If it is read whole, it gets more slots.

    Attributes:
        lengths: Those that it may have, apart from what a log has forgotten.
        log: The path under which it counts as a log, if it is one.
        bitmap: For the members that a set has forgotten.
    """

    def __init__(self, path: str, slot: MakeSlot, kind: Any, maxlen: int | None) -> None:
        super().__init__(path)
        self.kind, self._slot, self.maxlen = kind, slot, maxlen
        self.slots: list[Any] = []
        self.lengths: list[int] = []
        self.forgotten = Scalar(f"{path}<forgotten>", f"{path}<forgotten>", int)
        self.log, self._growths = readable(path), 0
        self.bitmap: Bitmap | None = None
        self._bits = f"{path}<bits>"
        self._example: Any = ANYTHING

    def inner(self) -> list[Any]:
        return self.slots

    def columns(self) -> Columns:
        if len(self.lengths) > 1:
            yield self.path, 1, None
        if self.bitmap is not None:
            yield self._bits, self.bitmap.words, None
        yield from ((name, size, None) for name, size, _ in self.forgotten.columns())
        yield from super().columns()

    def load(self, loader: Loader) -> Any:
        loader.objects[self.path] = items = List((), self.kind, None, self.maxlen)
        tests = exclusive(loader.node(self.path), self.lengths) if len(self.lengths) > 1 else [TRUE]
        length = union(zip(tests, self.lengths, strict=True))
        items.hold([slot.load(loader) for slot in self.slots], length)
        items.forgotten, items.path = self.forgotten.load(loader), self.log
        items.bits = None if self.bitmap is None else loader.node(self._bits)
        items.frozen = self.frozen
        return items

    def store(self, value: List, condition: Node, storer: Storer) -> None:
        facts = now().facts
        self.freeze(value.frozen, storer)
        if value.forgotten != 0 and value.path != self.log:
            storer.grow()
            self.log = value.path
        lengths = [
            (c, n) for c, n in value.all_lengths() if flow.possible(build.both(condition, c))
        ]
        if not lengths:
            return
        items, forgotten = value.items[: lengths[-1][1]], value.forgotten
        if (tail := facts.tails.get(self.log)) is not None:
            self._store_bits(value, lengths, condition, storer)
            if len(items) > tail:
                self._example = example_of(items[-1])
            items = [_of_tail(items, lengths, tail, i) for i in range(min(tail, len(items)))]
            cut = union((c, max(n - tail, 0)) for c, n in lengths)
            forgotten = number(build.apply("add", node_of(forgotten), node_of(cut)), int)
            lengths = [(c, min(n, tail)) for c, n in lengths]
        known = len(self.slots)
        self._make_room({n for _, n in lengths}, items, storer)
        storer.add(self.path, condition, node_of(union(lengths)))
        varies, storer.varies = storer.varies, False  # Setting a list does not make it a log.
        self.forgotten.store(forgotten, condition, storer)
        storer.varies = varies
        for i, slot in enumerate(self.slots):
            if i < len(items):
                slot.store(items[i], build.both(condition, _is_longer(lengths, i)), storer)
            elif i >= known:  # A slot that is made in advance takes after the last item.
                is_longest = build.both(condition, _is_longer(lengths, len(items) - 1))
                slot.store(items[-1], is_longest, Storer(is_start=True))

    def _store_bits(self, value: List, lengths: Lengths, condition: Node, storer: Storer) -> None:
        if (bitmap := now().facts.bitmaps.get(self.log)) is None:
            return
        if self.bitmap is None:
            storer.grow()
            self.bitmap = bitmap
        words = build.constant(np.zeros(bitmap.words)) if value.bits is None else value.bits
        for i in range(lengths[-1][1]):
            if (coordinates := bitmap.coordinates(value.items[i])) is None:
                refuse(why_not_whole(self.log))
            words = bitmap.flipped(
                words, coordinates, build.both(condition, _is_longer(lengths, i))
            )
        storer.add(self._bits, condition, words)

    def _make_room(self, lengths: set[int], items: list[Any], storer: Storer) -> None:
        if lengths <= set(self.lengths):
            return
        storer.grow()
        context, longest = now(), max(lengths)
        facts, is_longer = context.facts, longest > len(self.slots)
        self._growths += is_longer and bool(self.lengths) and not storer.is_start
        if is_longer and self._growths >= GROWTHS:
            ahead = facts.tails.get(self.log, self.maxlen or min(WIDENING * longest, MAX_ITEMS))
            is_endless = max(longest, ahead) > MAX_ITEMS
            if self.log not in facts.tails and (is_endless or self.log not in facts.whole):
                facts.tails[self.log] = 0
                if self.kind is set and (bitmap := Bitmap.like(items[-1], context.world.sizes())):
                    facts.bitmaps[self.log] = bitmap
                raise Restart
            facts.growing = self.log
            lengths |= set(range(longest, ahead + 1))
        self.lengths = sorted({*self.lengths, *lengths})
        more = range(len(self.slots), self.lengths[-1])
        self.slots += (self._slot(f"{self.path}[{i}]") for i in more)

    def read(self, row: Row) -> Any:
        made = self.kind() if self.maxlen is None else self.kind(maxlen=self.maxlen)
        row.objects[self.path] = made
        length = row[self.path][0] if len(self.lengths) > 1 else self.lengths[0]
        if self.bitmap is None:
            items = [row.forgotten(self.log, self._example)] * self.forgotten.read(row)
        else:
            items = self.bitmap.members(row[self._bits])
        items += (slot.read(row) for slot in self.slots[:length])
        (made.update if self.kind is set else made.extend)(items)
        return made

    def accepts(self, real: Any, row: Row) -> bool:
        is_alike = type(real) is self.kind and getattr(real, "maxlen", None) == self.maxlen
        return is_alike and self.may_copy(real, row)

    def write(self, real: Any, row: Row) -> None:
        row.objects.setdefault(id(real), (self.path, real))
        length = min(len(real), len(self.slots))
        if not self.forgotten.varies:
            length = len(real) - self.forgotten.read(row)
        if length not in self.lengths:
            raise Misfit(f"{readable(self.path)} has {len(real)} items, which was not foreseen")
        if self.bitmap is not None:
            try:
                row[self._bits][:] = self.bitmap.packed(real)
            except (TypeError, ValueError):
                raise Misfit(f"{readable(self.path)} has a member that was not foreseen") from None
        items = list(real)[len(real) - length :]
        if self.kind is set:
            items = self._in_the_rows_order(items, row)
        if len(self.lengths) > 1:
            row[self.path][0] = length
        self.forgotten.write(len(real) - length, row)
        for slot, item in zip(self.slots, items, strict=False):
            slot.write(item, row)

    def _in_the_rows_order(self, items: list[Any], row: Row) -> list[Any]:
        """A set's order is free, so one that equals the row's should leave the row as it is."""
        try:
            listed = [slot.read(row) for slot in self.slots[: len(items)]]
        except (IndexError, KeyError, OverflowError):  # The row is that of a fault.
            return items
        return sorted(items, key=lambda item: listed.index(item) if item in listed else len(listed))


def _is_longer(lengths: Lengths, count: int) -> Node:
    return build.any_of(condition for condition, n in lengths if n > count)


def _of_tail(items: list[Any], lengths: Lengths, tail: int, i: int) -> Any:
    return union((condition, items[max(n - tail, 0) + i]) for condition, n in lengths if n > i)
