"""Remembers what some containers hold, to tell quickly whether it changed and to put it back."""

from __future__ import annotations

from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from itertools import chain, compress, count
from operator import is_, is_not
from typing import Any, NamedTuple

import numpy as np

from torchrl_ext.fusion.state.dict_versions import AVAILABLE, dict_behind, version_reader
from torchrl_ext.fusion.state.refs import MISSING, AttributeRef, ItemRef, Ref, redirected

Places = list[tuple[int, int]]  # A position among all that a log watches, and an index.


class Edit(NamedTuple):
    """One change to a container."""

    undo: Callable[[], object]
    redo: Callable[[], object]


def scan_in_python(
    empty: list[Collection[Any]],
    sized: list[Collection[Any]],
    lengths: list[int],
    views: list[Iterable[Any]],
    dicts: list[dict[Any, Any] | None],
    names: list[list[str] | None],
    contents: list[Any],
) -> int:
    """How many objects some containers hold, or -1 if they are not as recorded.

    Args:
        empty: Those that were empty.
        sized: Those that had `lengths`.
        lengths: One for each of them.
        views: What they hold. One after the other, it has to be how `contents` begins.
        dicts: For a view of a dict, that dict, in which native code reads it quicker.
        names: For a view of only some of that dict's values, their keys.
        contents: The record.
    """
    if any(empty) or list(map(len, sized)) != lengths:
        return -1
    found = [*chain.from_iterable(views)]
    return len(found) if len(found) <= len(contents) and all(map(is_, found, contents)) else -1


Scan = Callable[..., int]  # As `scan_in_python`.


SCANS_BEFORE_VERSIONS = 3  # Marks that last repay sorting the dicts from the rest.
DICTS_PER_OBJECT = 16  # Reading so many versions takes as long as comparing one object in Python.


class _Glance:
    """A scan that passes over all dicts for as long as their versions stay the same.

    Its arguments are those of a scan that has just succeeded, and the ids of the dicts that have a
    place which may hold anything. Those are scanned each time, as their versions keep changing.

    Attributes:
        versions: Reads those of the dicts.
        end: How many objects all containers hold.
    """

    def __init__(
        self,
        empty: list[Collection[Any]],
        sized: list[Collection[Any]],
        views: list[Iterable[Any]],
        dicts: list[dict[Any, Any] | None],
        loose: Collection[int],
    ) -> None:
        def versioned(container: object) -> dict[Any, Any] | None:
            found = dict_behind(container)
            return None if id(found) in loose else found

        behind = list(map(versioned, (*empty, *sized, *dicts)))
        self._alive = [each for each in behind if each is not None]
        self.versions = version_reader(self._alive)
        self._seen: bytes | None = None
        self._empty = [each for each in empty if versioned(each) is None]
        self._sized = [each for each in sized if versioned(each) is None]
        self._lengths = list(map(len, self._sized))
        self._views: list[Iterable[Any]] = []
        self._dicts: list[dict[Any, Any] | None] = []
        self._positions: list[int] = []
        self.end = 0
        for view, mapping in zip(views, dicts, strict=True):
            start = self.end
            self.end += len(list(view))
            if mapping is None or id(mapping) in loose:
                self._views.append(view)
                self._dicts.append(mapping)
                self._positions += range(start, self.end)
        self._names = [None] * len(self._views)

    def accept(self, versions: bytes) -> None:
        """A full scan, begun at these versions, has found the containers as recorded."""
        self._seen = versions

    def forget(self) -> None:
        self._seen = None

    def passes(self, versions: bytes, scan: Scan, contents: list[Any]) -> bool:
        """Whether all is as at `accept`."""
        if versions != self._seen:
            return False
        others = self._empty, self._sized, self._lengths, self._views, self._dicts, self._names
        return scan(*others, [contents[at] for at in self._positions]) >= 0


class UndoLog:
    """Watches dicts, lists, sets, deques, NumPy arrays, classes and single references.

    It answers two questions. `untouched` says whether anything has changed since `mark`; it runs
    before every batch, so it only compares identities. `edits` lists the changes since the
    containers were added or `save` was called, each with a way to undo and to redo it.

    Attributes:
        scan: Does most of the work of `untouched`. A driver has a quicker one.
    """

    def __init__(self) -> None:
        self.scan: Scan = scan_in_python
        self._saved: list[tuple[Any, Any]] = []
        self._free: dict[int, list[Any]] = {}  # By the id of a container, the keys to pass over.
        self._free_refs: list[int] = []
        self._loose: list[tuple[int, Ref]] = []  # Where those are in the record.
        self._refs: list[Ref] = []
        self._referents: list[Any] = []
        self._probed: list[Any] = []
        self._probes: list[str] = []
        self._measured: list[Collection[Any]] = []
        self._sized: list[Collection[Any]] = []
        self._empty: list[Collection[Any]] = []  # Most are: the hooks of modules.
        self._saved_at_mark = False
        self._views: list[Iterable[Any]] = []
        self._viewed: list[Any] = []
        self._names: list[list[str] | None] = []
        self._dicts: list[dict[Any, Any] | None] = []
        self._arrays: list[np.ndarray] = []
        self._marked: tuple[list[int], list[Any], list[Any]] = ([], [], [])
        self._glance: _Glance | None = None
        self._scans = self._in_dicts = 0

    def __len__(self) -> int:
        """How many objects `untouched` looks at, or as many as would take that long."""
        objects = len(self._marked[1]) + len(self._saved)
        if AVAILABLE:
            objects += len(self._saved) // DICTS_PER_OBJECT - self._in_dicts
        return objects + sum(array.nbytes for array in self._arrays) // 512

    def add(self, container: Any, skip: Collection[str] = ()) -> None:
        """Watch a container or a class. `skip` are keys to `pass_over`."""
        kind: Any = type(container)
        self._glance = None
        self._saved.append((container, contents := contents_of(container)))
        if issubclass(kind, np.ndarray):
            self._arrays.append(container)
            return
        view: Any
        if issubclass(kind, type):
            sized = vars(container)
            view = _Entries(sized.items())
        elif issubclass(kind, dict):
            sized = _builtin(kind).items(container)
            view = _Entries(sized)
        else:
            sized = view = container if kind is _builtin(kind) else _Items(container)
        if not contents:
            self._empty.append(sized)
            return
        self._sized.append(sized)
        self._views.append(view)
        self._viewed.append(container)
        self._names.append(None)
        self._dicts.append(container if issubclass(kind, dict) and _builtin(kind) is dict else None)
        for name in skip:
            if name in contents:
                self._free.setdefault(id(container), []).append(name)

    def pass_over(self, ref: Ref) -> None:
        """Let `untouched` accept any value in a container's place, or in the latest `add_ref`."""
        if isinstance(ref, ItemRef | AttributeRef):
            self._free.setdefault(id(ref[0]), []).append(ref[1])
        if self._refs and self._refs[-1] is ref:
            self._free_refs.append(len(self._refs) - 1)

    def add_names(self, space: dict[str, Any], names: list[str]) -> None:
        """Notice when some names mean other objects. The list may grow before `mark`."""
        self._glance = None
        self._views.append(_Values(space, names))
        self._viewed.append(names)
        self._dicts.append(space)
        self._names.append(names)

    def add_probe(self, owner: object, name: str) -> None:
        """Notice when an attribute such as `__class__` is replaced. That cannot be undone."""
        self._probed.append(owner)
        self._probes.append(name)

    def add_size(self, container: Collection[Any]) -> None:
        """Notice only when a container grows or shrinks."""
        self._glance = None
        self._measured.append(container)
        self._sized.append(container)

    def redirect(self, copies: dict[int, Any]) -> None:
        """Watch the copy of each object that has one, by its id, from now on."""
        entries, self._saved, self._sized = self._saved, [], list(self._measured)
        self._empty, self._views, self._viewed, self._dicts, self._arrays = [], [], [], [], []
        self._names = []
        for container, _ in entries:
            self.add(copies.get(id(container), container))
        self._free = {id(copies[k]) if k in copies else k: v for k, v in self._free.items()}
        self._probed = [copies.get(id(owner), owner) for owner in self._probed]
        self._refs = [redirected(ref, copies) for ref in self._refs]

    def add_ref(self, ref: Ref) -> None:
        self._refs.append(ref)
        self._referents.append(ref.get())

    def mark(self) -> None:
        self._saved_at_mark, self._glance, self._scans = False, None, 0
        sizes = (dict.__len__(each) for each in self._dicts if each is not None)
        self._in_dicts = len(self._empty) + sum(2 * size + 1 for size in sizes)
        contents: list[Any] = []
        self._loose = []
        for container, view in zip(self._viewed, self._views, strict=True):
            start = len(contents)
            contents += view
            for key in self._free.get(id(container), ()):
                self._loose += _locate(container, key, contents[start:], start)
        first = len(contents) + len(self._probed)
        self._loose += [(first + i, self._refs[i]) for i in self._free_refs]
        contents += self._attributes()
        self._marked = (list(map(len, self._sized)), contents, self._bytes())

    def mark_expecting(self, expected: dict[int, int]) -> tuple[bool, Places | None]:
        """`mark`, and say whether all that is new is a tuple or an expected object.

        Args:
            expected: An index for each such object, by its id.

        Returns:
            That, and where those objects are. None if anything else is new.
        """
        lengths, contents, arrays = self._marked
        self._accept_loose()
        self.mark()
        now = self._marked[1]
        new = list(compress(count(), map(is_not, now, contents)))
        places = [(at, expected[id(now[at])]) for at in new if id(now[at]) in expected]
        tuples = sum(issubclass(type(now[at]), tuple) for at in new)
        sound = (lengths, arrays) == self._marked[::2] and len(places) + tuples == len(new)
        return sound, places if sound and not tuples else None

    def mark_places(self, places: Places, objects: Sequence[Any]) -> None:
        """`mark`, as if only these places had changed. Each has the object of its index."""
        self._saved_at_mark, contents = False, self._marked[1]
        for at, index in places:
            contents[at] = objects[index]
        if self._glance is not None:
            self._glance.forget()

    def untouched(self) -> bool:
        """Whether every container holds the same objects as at `mark`."""
        _, contents, arrays = self._marked
        self._accept_loose()
        at = self._scan()
        return (
            at >= 0 and all(map(is_, self._attributes(), contents[at:])) and self._bytes() == arrays
        )

    def save(self) -> None:
        """Make `edits` count from now. Nothing may have changed since `mark`."""
        if self._saved_at_mark:
            return
        self._saved_at_mark = True
        self._saved = [(container, contents_of(container)) for container, _ in self._saved]
        self._referents = [ref.get() for ref in self._refs]

    def edits(self) -> list[Edit]:
        """What has changed since each container was added or saved."""
        edits = [edit for container, old in self._saved for edit in _edits(container, old)]
        for ref, old in zip(self._refs, self._referents, strict=True):
            edits += _edit(ref, old)
        return edits

    def edited(self) -> set[int]:
        """The ids of the containers that have `edits`."""
        return {id(each) for each, old in self._saved if next(_edits(each, old), None)}

    def _scan(self) -> int:
        (lengths, contents, _), glance = self._marked, self._glance
        versions = b"" if glance is None else glance.versions()
        if glance is not None and glance.passes(versions, self.scan, contents):
            return glance.end
        watched = self._views, self._dicts, self._names
        at = self.scan(self._empty, self._sized, lengths, *watched, contents)
        if at >= 0:
            self._scans += 1
            if glance is not None:
                glance.accept(versions)
            elif AVAILABLE and self._scans >= SCANS_BEFORE_VERSIONS:
                self._glance = _Glance(
                    self._empty, self._sized, self._views, self._dicts, self._free
                )
        return at

    def _accept_loose(self) -> None:
        contents = self._marked[1]
        with suppress(IndexError):  # A list has shrunk, which the scan finds.
            for at, ref in self._loose:
                contents[at] = ref.get()

    def _attributes(self) -> list[Any]:
        return [
            *map(object.__getattribute__, self._probed, self._probes),
            *[ref.get() for ref in self._refs],
        ]

    def _bytes(self) -> list[Any]:
        return [(array.shape, array.tobytes()) for array in self._arrays]


class _Items:
    """A subclass of list, set or the like, without the methods that it overrides."""

    def __init__(self, container: Any) -> None:
        kind: Any = type(container)
        self._container, self._builtin = container, _builtin(kind)

    def __iter__(self) -> Iterator[Any]:
        return self._builtin.__iter__(self._container)

    def __len__(self) -> int:
        return self._builtin.__len__(self._container)


class _Values:
    """The values of some keys of a dict, as they are whenever it is read."""

    def __init__(self, space: dict[str, Any], names: list[str]) -> None:
        self._get, self._names = space.get, names

    def __iter__(self) -> Iterator[Any]:
        return map(self._get, self._names)


class _Entries:
    """Each key of a mapping and then its value, as they are whenever it is read."""

    def __init__(self, items: Iterable[tuple[Any, Any]]) -> None:
        self._items = items

    def __iter__(self) -> Iterator[Any]:
        return chain.from_iterable(self._items)


def _locate(container: Any, key: Any, record: list[Any], start: int) -> Iterator[tuple[int, Ref]]:
    """Where a container's value lies, given the container's part of the record and its start."""
    if not issubclass(type(container), dict | type):
        yield start + key, ItemRef(container, key)
    elif key in (keys := record[::2]):
        make_ref = ItemRef if issubclass(type(container), dict) else AttributeRef
        yield start + 2 * keys.index(key) + 1, make_ref(container, key)


def contents_of(container: Any) -> Any:
    """A plain dict, list or array with the same contents. It runs no method of a subclass."""
    kind: Any = type(container)
    if issubclass(kind, np.ndarray):
        return np.array(container)
    if issubclass(kind, type):
        return dict(vars(container))
    base = _builtin(kind)
    return dict(base.items(container)) if issubclass(kind, dict) else list(base.__iter__(container))


@lru_cache(maxsize=256)
def _builtin(kind: Any) -> Any:
    """An `OrderedDict` keeps an order of its own, which the methods of `dict` do not see."""
    bases = (OrderedDict, dict, list, tuple, deque, set, frozenset, bytearray)
    return next(base for base in bases if issubclass(kind, base))


def _edit(ref: Ref, old: Any) -> Iterator[Edit]:
    if (new := ref.get()) is not old:
        yield Edit(partial(ref.set, old), partial(ref.set, new))


def _edits(container: Any, old: Any) -> Iterator[Edit]:
    new = contents_of(container)
    if issubclass(type(container), type):
        for name in {**old, **new}:
            yield from _edit(AttributeRef(container, name), old.get(name, MISSING))
    elif isinstance(old, dict) and _same(old, new):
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
