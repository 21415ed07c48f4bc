"""Remembers what some containers hold, to tell quickly whether it changed and to put it back."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from itertools import chain
from operator import is_
from typing import Any, NamedTuple

import numpy as np

from torchrl_ext.fusion.places import MISSING, Attribute, Item, Place


class Edit(NamedTuple):
    undo: Callable[[], None]
    redo: Callable[[], None]


class Ledger:
    """Dicts, lists, sets, deques, arrays, classes and single places."""

    def __init__(self) -> None:
        self._saved: list[tuple[Any, Any]] = []
        self._places: list[Place] = []
        self._occupants: list[Any] = []
        self._sized: list[Collection[Any]] = []
        self._empty: list[Collection[Any]] = []  # Most are: the hooks of modules.
        self._saved_at_mark = False
        self._views: list[Iterable[Any]] = []
        self._arrays: list[np.ndarray] = []
        self._marked: tuple[list[int], list[Any], list[bytes]] = ([], [], [])

    def __bool__(self) -> bool:
        return bool(self._saved or self._places)

    def add(self, container: Any, keys: bool = False) -> None:
        self._saved.append((container, _copy(container)))
        if isinstance(container, np.ndarray):
            self._arrays.append(container)
            return
        live: Any = vars(container) if isinstance(container, type) else container
        (self._sized if live else self._empty).append(live)
        if keys and live:
            self._views.append(dict.keys(live))
        if live:
            values = dict.values(live) if isinstance(live, dict) else live
            self._views.append(live.values() if isinstance(container, type) else values)

    def add_place(self, place: Place) -> None:
        self._places.append(place)
        self._occupants.append(place.get())

    def mark(self) -> None:
        self._saved_at_mark = False
        self._marked = (list(map(len, self._sized)), self._contents(), self._bytes())

    def untouched(self) -> bool:
        """Whether each place holds the same object as at `mark`."""
        lengths, contents, arrays = self._marked
        return (
            not any(self._empty)
            and list(map(len, self._sized)) == lengths
            and all(map(is_, self._contents(), contents))
            and self._bytes() == arrays
        )

    def save(self) -> None:
        """Make `edits` count from now. Nothing may have changed since `mark`."""
        if self._saved_at_mark:
            return
        self._saved_at_mark = True
        self._saved = [(container, _copy(container)) for container, _ in self._saved]
        self._occupants = [place.get() for place in self._places]

    def edits(self) -> list[Edit]:
        """What has changed since each container was added or saved."""
        edits = [edit for container, old in self._saved for edit in _edits(container, old)]
        for place, old in zip(self._places, self._occupants, strict=True):
            edits += _edit(place, old)
        return edits

    def _contents(self) -> list[Any]:
        return [*chain.from_iterable(self._views), *[place.get() for place in self._places]]

    def _bytes(self) -> list[bytes]:
        return [array.tobytes() for array in self._arrays]


def _copy(container: Any) -> Any:
    if isinstance(container, np.ndarray):
        return container.copy()
    if isinstance(container, type):
        return dict(vars(container))
    return dict(dict.items(container)) if isinstance(container, dict) else list(container)


def _edit(place: Place, old: Any) -> Iterator[Edit]:
    if (new := place.get()) is not old:
        yield Edit(partial(place.set, old), partial(place.set, new))


def _edits(container: Any, old: Any) -> Iterator[Edit]:
    new = _copy(container)
    if isinstance(container, type):
        for name in {**old, **new}:
            yield from _edit(Attribute(container, name), old.get(name, MISSING))
    elif isinstance(container, dict) and _same(old, new):
        for key, value in old.items():
            yield from _edit(Item(container, key), value)
    elif old.tobytes() != new.tobytes() if isinstance(old, np.ndarray) else not _same(old, new):
        yield Edit(partial(_refill, container, old), partial(_refill, container, new))


def _same(left: Iterable[Any], right: Iterable[Any]) -> bool:
    return list(map(id, left)) == list(map(id, right))


def _refill(container: Any, contents: Any) -> None:
    if isinstance(container, np.ndarray):
        container[...] = contents
        return
    container.clear()
    if isinstance(container, dict):
        for key, value in contents.items():
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(contents)
