"""Remembers what some containers hold, to tell quickly whether it changed and to put it back."""

from __future__ import annotations

import copy
from collections.abc import Collection
from typing import Any

import numpy as np

from torchrl_ext.fusion.state.glance import Glance, Scan, scan_in_python
from torchrl_ext.fusion.state.records import (
    Array,
    Edit,
    Entries,
    Items,
    Probe,
    Record,
    Referent,
    Size,
    Values,
)
from torchrl_ext.fusion.state.refs import AttributeRef, ItemRef, TupleItemRef
from torchrl_ext.fusion.state.words import AVAILABLE

LOOKS_BEFORE_GLANCE = 2  # Marks that last repay sorting the records.
WORDS_PER_OBJECT = 8  # Reading so many takes as long as comparing one object in Python.


class UndoLog:
    """Watches dicts, lists, sets, deques, NumPy arrays, classes and single references.

    It answers two questions, each since a container was added or since `mark`. `untouched` says
    whether anything has changed. `edits` lists the changes, each with a way to undo and to redo it.

    Attributes:
        scan: Compares many containers. A driver has a quicker one.
    """

    def __init__(self) -> None:
        self.scan: Scan = scan_in_python
        self._records: list[Record] = []
        self._by_owner: dict[int, list[Record]] = {}
        self._restless: set[int] = set()
        self._glance: Glance | None = None
        self._looks = 0
        self._size: int | None = None

    def __len__(self) -> int:
        """How many objects `untouched` looks at, or as many as would take that long."""
        if self._size is None:
            worded = (Entries, Probe, Referent, Size, Values) if AVAILABLE else ()
            plain = [each for each in self._records if type(each) not in worded]
            arrays = sum(each.owner.nbytes for each in plain if type(each) is Array) // 512
            objects = sum(1 + len(each.marked) for each in plain)
            self._size = objects + arrays + len(self._records) // WORDS_PER_OBJECT
        return self._size

    def add(self, container: Any, skip: Collection[str] = ()) -> None:
        """Watch a container or a class. `skip` are keys to `pass_over`."""
        kind = type(container)
        if issubclass(kind, dict | type):
            self.watch(record := Entries(container))
            if skip:
                record.free = {at for at in map(record.position, skip) if at is not None}
        else:
            self.watch(Array(container) if issubclass(kind, np.ndarray) else Items(container))

    def watch(self, record: Record) -> None:
        self._records.append(record)
        self._by_owner.setdefault(id(record.owner), []).append(record)
        self._glance = self._size = None

    def pass_over(self, ref: ItemRef | AttributeRef) -> None:
        """Let `untouched` accept any value in this place."""
        for record in self._by_owner.get(id(ref[0]), ()):
            if (at := record.position(ref[1])) is not None:
                record.free = {*record.free, at}

    def mark(self) -> None:
        for record in self._records:
            record.mark()
        self._glance, self._looks, self._size = None, 0, None

    def mark_place(self, ref: Any, value: object) -> None:
        """`mark` one place, which the caller has given this value."""
        while type(ref) is TupleItemRef:
            value = (ref := ref.holder).get()
        for record in self._by_owner.get(id(ref[0]), ()):
            if (at := record.position(ref[1])) is not None:
                record.marked[at] = value
                self._set_apart(record)

    def redirect(self, copies: dict[int, Any]) -> None:
        """Watch the shallow copy of each object that has one, by its id, from now on."""
        for old, new in copies.items():
            self._by_owner[id(new)] = records = self._by_owner.pop(old, [])
            for record in records:
                record.move(copies)
                record.marked = [copies.get(id(each), each) for each in record.marked]
                self._set_apart(record)

    def untouched(self) -> bool:
        """Whether every container holds the same objects, or equal numbers and strings."""
        if (glance := self._glance) is not None:
            restless = len(self._restless)
            passes = glance.passes(self.scan, self._restless)
            if len(self._restless) != restless:
                self._glance = None
            return passes
        for record in self._records:
            if not record.holds():
                return False
        self._looks += 1
        if self._looks >= LOOKS_BEFORE_GLANCE:
            self._glance = Glance(self._records, self._restless)
        return True

    def from_now(self) -> UndoLog:
        """Another log of the same containers, whose `edits` count from here."""
        log = UndoLog()
        log._records = list(map(copy.copy, self._records))
        log.mark()
        return log

    def edits(self) -> list[Edit]:
        return [edit for record in self._records for edit in record.edits()]

    def edited(self) -> set[int]:
        """The ids of the containers that have `edits`."""
        containers = (each for each in self._records if type(each) is not Referent)
        return {id(each.owner) for each in containers if next(each.edits(), None)}

    def _set_apart(self, record: Record) -> None:
        if id(record) not in self._restless:
            self._restless.add(id(record))
            self._glance = None
