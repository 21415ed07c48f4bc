"""Remembers what some containers hold, to tell quickly whether it changed and to put it back."""

from __future__ import annotations

from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import lru_cache, partial
from itertools import chain, compress, count
from operator import is_, is_not
from typing import Any, NamedTuple

import numpy as np

from torchrl_ext.fusion.state.refs import MISSING, AttributeRef, ItemRef, Ref, redirected

Places = list[tuple[int, int]]  # A position among all that a log watches, and an index.

_DICT_VALUES: type = type({}.values())


class Edit(NamedTuple):
    """One change to a container."""

    undo: Callable[[], None]
    redo: Callable[[], None]


def scan_in_python(
    empty: list[Collection[Any]],
    sized: list[Collection[Any]],
    lengths: list[int],
    views: list[Iterable[Any]],
    dicts: list[dict[Any, Any] | None],
    contents: list[Any],
) -> int:
    """How many objects some containers hold, or -1 if they are not as recorded.

    Args:
        empty: Those that were empty.
        sized: Those that had `lengths`.
        lengths: One for each of them.
        views: What they hold. One after the other, it has to be how `contents` begins.
        dicts: For a view of a dict's values, that dict, in which native code reads them quicker.
        contents: The record.
    """
    if any(empty) or list(map(len, sized)) != lengths:
        return -1
    found = [*chain.from_iterable(views)]
    return len(found) if len(found) <= len(contents) and all(map(is_, found, contents)) else -1


Scan = Callable[..., int]  # As `scan_in_python`.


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
        self._options: list[tuple[bool, Collection[str]]] = []
        self._refs: list[Ref] = []
        self._referents: list[Any] = []
        self._probed: list[Any] = []
        self._probes: list[str] = []
        self._measured: list[Collection[Any]] = []
        self._sized: list[Collection[Any]] = []
        self._empty: list[Collection[Any]] = []  # Most are: the hooks of modules.
        self._saved_at_mark = False
        self._views: list[Iterable[Any]] = []
        self._dicts: list[dict[Any, Any] | None] = []
        self._arrays: list[np.ndarray] = []
        self._marked: tuple[list[int], list[Any], list[Any]] = ([], [], [])

    def __len__(self) -> int:
        """How many objects `untouched` looks at."""
        return len(self._marked[1]) + len(self._saved) + sum(a.nbytes for a in self._arrays) // 512

    def add(self, container: Any, keys: bool = False, skip: Collection[str] = ()) -> None:
        """Watch a container.

        Args:
            container: The container, or a class.
            keys: Also watch the keys of a dict, and not just its values.
            skip: Keys whose values `untouched` passes over.
        """
        kind: Any = type(container)
        self._saved.append((container, contents_of(container)))
        self._options.append((keys, skip))
        if issubclass(kind, np.ndarray):
            self._arrays.append(container)
            return
        views: list[Any]
        if issubclass(kind, type):
            live, views = vars(container), [vars(container).values()]
        elif issubclass(kind, dict):
            live, views = container, [_base(kind).values(container), _base(kind).keys(container)]
        else:
            live, views = {}, [container if kind is _base(kind) else _Items(container)]
        (self._sized if views[0] else self._empty).append(views[0])
        if skip and any(name in live for name in skip):
            views = [_Values(live, [key for key in live if key not in skip])]
        elif not views[0]:
            return
        for view in views if keys else views[:1]:
            self._views.append(view)
            self._dicts.append(
                container if type(view) is _DICT_VALUES and live is container else None
            )

    def add_probe(self, owner: object, name: str) -> None:
        """Notice when an attribute such as `__class__` is replaced. That cannot be undone."""
        self._probed.append(owner)
        self._probes.append(name)

    def add_size(self, container: Collection[Any]) -> None:
        """Notice only when a container grows or shrinks."""
        self._measured.append(container)
        self._sized.append(container)

    def redirect(self, copies: dict[int, Any]) -> None:
        """Watch the copy of each object that has one, by its id, from now on."""
        entries = zip(self._saved, self._options, strict=True)
        self._saved, self._options, self._sized = [], [], list(self._measured)
        self._empty, self._views, self._dicts, self._arrays = [], [], [], []
        for (container, _), options in entries:
            self.add(copies.get(id(container), container), *options)
        self._probed = [copies.get(id(owner), owner) for owner in self._probed]
        self._refs = [redirected(ref, copies) for ref in self._refs]

    def add_ref(self, ref: Ref) -> None:
        self._refs.append(ref)
        self._referents.append(ref.get())

    def mark(self) -> None:
        self._saved_at_mark = False
        contents = [*chain.from_iterable(self._views), *self._attributes()]
        self._marked = (list(map(len, self._sized)), contents, self._bytes())

    def mark_expecting(self, expected: dict[int, int]) -> tuple[bool, Places | None]:
        """`mark`, and say whether all that is new is a tuple or an expected object.

        Args:
            expected: An index for each such object, by its id.

        Returns:
            That, and where those objects are. None if anything else is new.
        """
        lengths, contents, arrays = self._marked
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

    def untouched(self) -> bool:
        """Whether every container holds the same objects as at `mark`."""
        lengths, contents, arrays = self._marked
        at = self.scan(self._empty, self._sized, lengths, self._views, self._dicts, contents)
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
        self._container, self._base = container, _base(kind)

    def __iter__(self) -> Iterator[Any]:
        return self._base.__iter__(self._container)

    def __len__(self) -> int:
        return self._base.__len__(self._container)


class _Values:
    """The values of some keys of a mapping, as they are whenever it is read."""

    def __init__(self, mapping: Any, keys: list[str]) -> None:
        self._get, self._keys = mapping.get, keys

    def __iter__(self) -> Iterator[Any]:
        return map(self._get, self._keys)


def contents_of(container: Any) -> Any:
    """A plain dict, list or array with the same contents. It runs no method of a subclass."""
    kind: Any = type(container)
    if issubclass(kind, np.ndarray):
        return np.array(container)
    if issubclass(kind, type):
        return dict(vars(container))
    base = _base(kind)
    return dict(base.items(container)) if issubclass(kind, dict) else list(base.__iter__(container))


@lru_cache(maxsize=256)
def _base(kind: Any) -> Any:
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
