"""Tells in one go that none of many records has changed."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from itertools import chain
from operator import is_
from typing import Any

import numpy as np

from torchrl_ext.fusion.state.records import Entries, Items, Record, Size, Values
from torchrl_ext.fusion.state.words import reader

NATIVE_OBJECTS = 40  # Python compares fewer in the time that it takes to call native code.
RESTLESS_CHANGES = 8


def scan_in_python(
    empty: list[Collection[Any]],
    sized: list[Collection[Any]],
    lengths: list[int],
    views: list[Iterable[Any]],
    dicts: list[dict[Any, Any] | None],
    names: list[list[str] | None],
    contents: list[Any],
) -> bool:
    """Whether some containers are as recorded.

    Args:
        empty: Those that were empty.
        sized: Those that had `lengths`.
        lengths: One for each of them.
        views: What they hold. One after the other, it has to be `contents`.
        dicts: For a view of a dict's keys and then its values, that dict, for native code.
        names: For a view of only some of that dict's values, their keys.
        contents: The record.
    """
    if any(empty) or [*map(len, sized)] != lengths:
        return False
    return not views or all(map(is_, chain(*views), contents))


Scan = Callable[..., int]  # As `scan_in_python`.


class Glance:
    """Passes over the records whose words stay the same, and scans other containers together.

    Args:
        records: They hold at present.
        restless: The ids of those that are known to change often, and so are asked one by one.

    Attributes:
        alone: The records that are asked one by one.
        scanned: Those that are scanned together. If one's marks change, it has to be `restless`.
    """

    def __init__(self, records: list[Record], restless: Collection[int]) -> None:
        self.alone: list[Record] = []
        self.scanned: list[Record] = []
        self._arguments: tuple[list[Any], ...] = [], [], [], [], [], [], []
        by_word: dict[int, list[Record]] = {}
        for record in records:
            if id(record) in restless:
                self.alone.append(record)
            elif (word := record.word()) is not None:
                by_word.setdefault(word, []).append(record)
            elif not record.free and self._add_to_scan(record):
                self.scanned.append(record)
            else:
                self.alone.append(record)
        self._groups, self._read = list(by_word.values()), reader(list(by_word))
        self._seen = b"\xff" * 8 * len(by_word)  # No word has this value.
        self._is_large = len(self._arguments[0]) + len(self._arguments[-1]) > NATIVE_OBJECTS
        self._looks = 0

    def passes(self, scan: Scan, restless: set[int]) -> bool:
        """Whether all records hold. It adds those that keep changing to `restless`."""
        self._looks += 1
        if (words := self._read()) != self._seen and not self._changed_hold(words, restless):
            return False
        for record in self.alone:
            if not record.holds():
                return False
        if not self.scanned or (scan if self._is_large else scan_in_python)(*self._arguments):
            return True
        for record in self.scanned:
            marked = record.marked
            if not record.holds():
                return False
            if record.marked is not marked:
                restless.add(id(record))
        return True

    def _changed_hold(self, words: bytes, restless: set[int]) -> bool:
        changed = np.frombuffer(words, np.uint64) != np.frombuffer(self._seen, np.uint64)
        for i in changed.nonzero()[0].tolist():
            for record in self._groups[i]:
                if not record.holds():
                    self._forget(changed)
                    return False
                record.changes += 1
                if record.changes > RESTLESS_CHANGES + self._looks // 2:
                    restless.add(id(record))
        self._seen = words
        return True

    def _forget(self, changed: np.ndarray) -> None:
        """Some of these records may have marked new objects, so their old words prove nothing."""
        seen = np.frombuffer(self._seen, np.uint8).reshape(-1, 8).copy()
        seen[changed] = 0xFF
        self._seen = seen.tobytes()

    def _add_to_scan(self, record: Record) -> bool:
        empty, sized, lengths, views, dicts, names, contents = self._arguments
        if type(record) is Size:
            sized.append(record.owner)
            lengths += record.marked
            return True
        if isinstance(record, Items | Entries):
            measured = record.view if isinstance(record, Items) else record.keys
            if not record.marked:
                empty.append(measured)
                return True
            sized.append(measured)
            lengths.append(len(record.marked) // (2 if isinstance(record, Entries) else 1))
        elif not isinstance(record, Values):
            return False
        views.append(record.view if isinstance(record, Items) else record)
        dicts.append(record.plain_dict)
        names.append(record.names if isinstance(record, Values) else None)
        contents += record.marked
        return True
