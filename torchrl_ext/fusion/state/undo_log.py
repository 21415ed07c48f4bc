"""Remembers what some containers hold, to tell quickly whether it changed and to put it back."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from itertools import chain
from operator import is_
from typing import Any, NamedTuple

import numpy as np

from torchrl_ext.fusion.state.refs import MISSING, AttributeRef, ItemRef, Ref


class Edit(NamedTuple):
    """One change to a container."""

    undo: Callable[[], None]
    redo: Callable[[], None]


class UndoLog:
    """Watches dicts, lists, sets, deques, NumPy arrays, classes and single references.

    It answers two questions. `untouched` says whether anything has changed since `mark`; it runs
    before every batch, so it only compares identities. `edits` lists the changes since the
    containers were added or `save` was called, each with a way to undo and to redo it.
    """

    def __init__(self) -> None:
        self._saved: list[tuple[Any, Any]] = []
        self._refs: list[Ref] = []
        self._referents: list[Any] = []
        self._sized: list[Collection[Any]] = []
        self._empty: list[Collection[Any]] = []  # Most are: the hooks of modules.
        self._saved_at_mark = False
        self._views: list[Iterable[Any]] = []
        self._arrays: list[np.ndarray] = []
        self._marked: tuple[list[int], list[Any], list[bytes]] = ([], [], [])

    def __bool__(self) -> bool:
        return bool(self._saved or self._refs)

    def add(self, container: Any, keys: bool = False) -> None:
        """Watch a container. `keys` also watches the keys of a dict, and not just its values."""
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

    def add_ref(self, ref: Ref) -> None:
        self._refs.append(ref)
        self._referents.append(ref.get())

    def mark(self) -> None:
        self._saved_at_mark = False
        self._marked = (list(map(len, self._sized)), self._contents(), self._bytes())

    def untouched(self) -> bool:
        """Whether every container holds the same objects as at `mark`."""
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
        self._referents = [ref.get() for ref in self._refs]

    def edits(self) -> list[Edit]:
        """What has changed since each container was added or saved."""
        edits = [edit for container, old in self._saved for edit in _edits(container, old)]
        for ref, old in zip(self._refs, self._referents, strict=True):
            edits += _edit(ref, old)
        return edits

    def _contents(self) -> list[Any]:
        return [*chain.from_iterable(self._views), *[ref.get() for ref in self._refs]]

    def _bytes(self) -> list[bytes]:
        return [array.tobytes() for array in self._arrays]


def _copy(container: Any) -> Any:
    if isinstance(container, np.ndarray):
        return container.copy()
    if isinstance(container, type):
        return dict(vars(container))
    return dict(dict.items(container)) if isinstance(container, dict) else list(container)


def _edit(ref: Ref, old: Any) -> Iterator[Edit]:
    if (new := ref.get()) is not old:
        yield Edit(partial(ref.set, old), partial(ref.set, new))


def _edits(container: Any, old: Any) -> Iterator[Edit]:
    new = _copy(container)
    if isinstance(container, type):
        for name in {**old, **new}:
            yield from _edit(AttributeRef(container, name), old.get(name, MISSING))
    elif isinstance(container, dict) and _same(old, new):
        for key, value in old.items():
            yield from _edit(ItemRef(container, key), value)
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
