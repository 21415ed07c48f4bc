"""Python state that changes at every call: numbers, lists that only grow, and what is only kept.

A replay reads each such number into a tensor, and writes the new value back. Stand-ins take their
places only in a rehearsal, which nothing else can see.
"""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchrl_ext.devices import CPU
from torchrl_ext.fusion import (
    KEPT,
    ConstantRef,
    Kept,
    Snapshot,
    TupleItemRef,
    Unfusable,
    is_number,
    locate,
)
from torchrl_ext.jit.kept import Unread
from torchrl_ext.jit.numbers import Number, StandInType, dtype_of, refuse_operators

MAX_NUMBERS = 1024
KINDS = (int, float, np.float64)

Key = tuple[str, int]  # A path, and the position in its tuple.
Appended = list[tuple[str | int, Any]]  # To the list at a path, or among the arguments' nodes.


class Cell:
    """One number as tensors: its value as an int and as a float, and which of `KINDS` it is.

    Attributes:
        kinds: Those that it has had. With more than one, which it has is a guard.
        loaded: The real number that was last read into it.
    """

    def __init__(self) -> None:
        with torch.inference_mode(False):
            dtypes = (torch.int64, torch.float64, torch.int64)
            self.tensors = [torch.zeros((), dtype=each, device=CPU.torch) for each in dtypes]
        self.kinds: list[type] = []
        self.loaded: Any = None

    def write(self, kind: type, value: Any) -> None:
        self.tensors[dtype_of(kind).is_floating_point].fill_(value)
        if len(self.kinds) > 1:
            self.tensors[2].fill_(KINDS.index(kind))

    def stand_in(self) -> Number:
        kind = self.kinds[0] if len(self.kinds) == 1 else KINDS[int(self.tensors[2])]
        return Number(self.tensors[dtype_of(kind).is_floating_point], kind)


class Followed:
    """What one function follows.

    Attributes:
        paths: Snapshots pass over the values at these.
        tensors: Those of the cells. They have to be among the roots of every snapshot.
        version: Changes when the traces so far are out of date.
    """

    def __init__(self) -> None:
        self.paths: set[str] = set()
        self.tensors: list[Tensor] = []
        self.version = 0
        self.cells: dict[Key, Cell] = {}
        self._read: set[str] = set()  # The paths of objects that have proved to be more than kept.

    def keep(self, found: Iterable[str]) -> bool:
        """Take these not to be read, until a rehearsal shows otherwise. Says if any is new."""
        paths = set(found) - self._read - self.paths
        self.paths.update(paths, (KEPT + path for path in paths))
        self.version += bool(paths)
        return bool(paths)

    def give_up_all_kept(self) -> bool:
        """Says whether there were any."""
        paths = [each.removeprefix(KEPT) for each in self.paths if each.startswith(KEPT)]
        for path in paths:
            self.give_up_kept(path)
        return bool(paths)

    def give_up_kept(self, path: str) -> None:
        self._read.add(path)
        self.paths -= {path, KEPT + path}
        self.version += 1

    def follow_numbers(self, before: Snapshot, after: Snapshot, changed: Iterable[str]) -> bool:
        """Follow the numbers among some paths that differ. Says whether there were any."""
        version, old = self.version, dict(before.tokens)
        for path in changed:
            if path in before.numbers and path in after.numbers:
                if new := self.follow_number(after, path):
                    self._admit(*new)
                self._admit_token(path, old[path])
        return version != self.version

    def follow_number(self, snapshot: Snapshot, path: str) -> tuple[str, tuple[Any, ...]] | None:
        """Gives its path and values, if it is new. It makes no cell, as an undo may follow."""
        ref = snapshot.numbers[path]
        if isinstance(ref, TupleItemRef):
            ref, path = ref.holder, path.rpartition("[")[0]
        values = as_tuple(ref.get())
        if isinstance(ref, ConstantRef | TupleItemRef) or not all(map(_is_numeric, values)):
            return None
        if path in self.paths or len(self.cells) + len(values) > MAX_NUMBERS:
            return None
        self.paths.add(path)
        self.version += 1
        return path, values

    def follow_gradient(self, path: str) -> None:
        self.paths.add(f"{path}.grad")
        self.version += 1

    def follow_logs(self, before: Snapshot, after: Snapshot, changed: list[str]) -> bool:
        """Follow the lists that a call has made longer. Says whether there were any."""
        old, new, known = dict(before.tokens), dict(after.tokens), len(self.paths)
        for path, _, value, _ in before.holders:
            match old.get(path), new.get(path):
                case (kind, int(was)), (same, int(now)) if kind is same and kind in (list, deque):
                    full = kind is deque and now == value.maxlen
                    if now > was or (full and any(p.startswith(path + "[") for p in changed)):
                        places = [each for each in before.holders if each.value is value]
                        if not any(isinstance(p.ref, ConstantRef | TupleItemRef) for p in places):
                            self.paths.update(each.path for each in places)
        self.version += len(self.paths) - known
        return len(self.paths) > known

    def load(self, snapshot: Snapshot) -> bool:
        """Read the numbers into their cells. Says False if one is of a kind that is new to it."""
        version = self.version
        for path, (ref, form) in snapshot.places.items():
            if not isinstance(form, type) and type(form) is not Kept:
                self._admit(path, as_tuple(ref.get()))
        return version == self.version

    def store(self, snapshot: Snapshot, assigned: Mapping[Key, bool]) -> bool:
        """Write numbers back after a replay. Says False if another thread has changed one.

        Args:
            snapshot: The state.
            assigned: For each number that was assigned, whether it was only added to.
        """
        alone = True
        for (path, position), added in assigned.items():
            cell, ref = self.cells[path, position], snapshot.places[path][0]
            if type(ref.get()) is tuple:
                ref = TupleItemRef(ref, position)
            value, present = cell.stand_in().value(), ref.get()
            if present is not cell.loaded:
                alone = False
                if added and is_number(present):
                    value = present + (value - cell.loaded)
            ref.set(value)
        return alone

    def _admit_token(self, path: str, token: Any) -> None:
        """A sum that began as the int 0 is likely to be set to that again."""
        if (cell := self.cells.get((path, 0))) and token[0] in KINDS and token[0] not in cell.kinds:
            cell.kinds.append(token[0])

    def _admit(self, path: str, values: tuple[Any, ...]) -> None:
        for position, value in enumerate(values):
            if (cell := self.cells.get((path, position))) is None:
                cell = self.cells[path, position] = Cell()
                self.tensors += cell.tensors
            if (kind := value.__class__) not in cell.kinds:
                cell.kinds.append(kind)
                self.version += 1
            if type(value) is not Number:
                cell.write(kind, value)
                cell.loaded = value


class StandIns:
    """Takes the followed places of a snapshot, for one rehearsal.

    Attributes:
        appended: The path of a list and an item, for each `append`. After `withdraw`, also the
            path and the new object for each that is kept.
    """

    def __init__(self, followed: Followed, snapshot: Snapshot, appended: Appended) -> None:
        self.appended = appended
        self._followed, self._places = followed, dict(snapshot.places)
        self._real = {path: ref.get() for path, (ref, _) in self._places.items()}
        self._stand_ins: dict[str, Any] = {}
        for path, (ref, form) in self._places.items():
            real = self._real[path]
            if isinstance(form, type):
                self._stand_ins[path] = Log(path, form, self.appended)
            elif type(form) is Kept:
                self._stand_ins[path] = Unread(form.kind, partial(followed.give_up_kept, path))
            else:
                cells = [followed.cells[path, i] for i in range(len(as_tuple(real)))]
                numbers = tuple(cell.stand_in() for cell in cells)
                self._stand_ins[path] = numbers if type(real) is tuple else numbers[0]
            ref.set(self._stand_ins[path])

    def withdraw(self, after: Snapshot) -> dict[Key, Any]:
        """Put the real values back, and return each number that the function has assigned.

        Args:
            after: Taken with the stand-ins in place. The function may have moved their containers.
        """
        assigned: dict[Key, Any] = {}
        for path, stand_in in self._stand_ins.items():
            ref = after.followed_refs.get(path)
            value = None if ref is None else ref.get()
            if ref is None or (value is not stand_in and not _can_replace(value, stand_in)):
                raise Unfusable(
                    f"it changes {path}, which is Python state. Change that outside the function",
                    about=path,
                )
            if value is not stand_in and type(stand_in) is Unread:
                self.appended.append((path, value))
            elif value is not stand_in:
                pairs = enumerate(zip(as_tuple(value), as_tuple(stand_in), strict=True))
                assigned.update({(path, i): new for i, (new, old) in pairs if new is not old})
            self._places[path][0].set(self._real[path])
            ref.set(self._real[path])
        return assigned

    def record(self, assigned: dict[Key, Any]) -> dict[Key, bool]:
        """Write new values into their cells. Says of each whether it was only added to."""
        values = {k: v.tensor.clone() if type(v) is Number else v for k, v in assigned.items()}
        added = {}
        for (path, position), number in assigned.items():
            cell = self._followed.cells[path, position]
            old = as_tuple(self._stand_ins[path])[position]
            if number.__class__ not in cell.kinds:
                raise Unfusable(f"it changes the type of {path}, which is Python state")
            cell.write(number.__class__, values[path, position])
            added[path, position] = type(number) is Number and number.counts_from is old
        return added


class Log(metaclass=StandInType):
    """Stands for a list or a deque, to prove that the function does nothing but append to it."""

    def __init__(self, path: str | int, kind: type, appended: Appended) -> None:
        self._path, self._kind, self._appended = path, kind, appended

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._kind

    def append(self, item: Any) -> None:
        self._appended.append((self._path, item))

    def extend(self, items: Iterable[Any]) -> None:
        for item in items:
            self.append(item)

    def __iadd__(self, items: Iterable[Any]) -> Log:
        self.extend(items)
        return self

    def __getattr__(self, name: str) -> Any:
        what = self._path if type(self._path) is str else "a list among its arguments"
        raise Unfusable(
            f"{locate(sys._getframe())} uses {what}, which it also appends to. "
            "Use it outside the function"
        )


Sequence.register(Log)  # So that `match` asks for its length.
refuse_operators(Log, lambda log, *_: log.__getattr__(""))


def as_tuple(value: Any) -> tuple[Any, ...]:
    return value if type(value) is tuple else (value,)


def _is_numeric(value: Any) -> bool:
    return type(value) is Number or is_number(value)


def _can_replace(value: Any, stand_in: Any) -> bool:
    if type(stand_in) is Unread:
        return True
    if type(stand_in) is Log or (type(value) is tuple) != (type(stand_in) is tuple):
        return False
    items = as_tuple(value)
    return len(items) == len(as_tuple(stand_in)) and all(map(_is_numeric, items))
