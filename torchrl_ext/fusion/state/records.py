"""What one container or reference held, to tell whether it has changed and to put it back."""

from __future__ import annotations

import gc
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import lru_cache, partial
from itertools import compress, count
from operator import is_, is_not
from typing import Any, NamedTuple

import numpy as np

from torchrl_ext.fusion.state.refs import MISSING, AttributeRef, ItemRef, Ref, redirected
from torchrl_ext.fusion.state.words import attribute_word, version_word

_EXACT = (int, str, bytes)
_INEXACT = (float, np.float64, np.float32)


class Edit(NamedTuple):
    """One change to a container."""

    undo: Callable[[], object]
    redo: Callable[[], object]


class Record:
    """The objects in one place. Iterating gives those that are there now.

    Attributes:
        owner: The container, or the object that the place belongs to.
        marked: The objects at `mark`.
        free: The positions among those that may hold anything.
        plain_dict: The dict that they lie in, if native code can read them there.
        changes: How often its `word` has been seen to change.
    """

    owner: Any
    marked: list[Any]
    free: Collection[int] = ()
    plain_dict: dict[Any, Any] | None = None
    changes = 0

    def __init__(self, owner: Any) -> None:
        self._attach(owner)
        self.mark()

    def _attach(self, owner: Any) -> None:
        self.owner = owner

    def __iter__(self) -> Iterator[Any]:
        return iter(self.read())

    def read(self) -> list[Any]:
        raise NotImplementedError

    def mark(self) -> None:
        self.marked = self.read()

    def holds(self) -> bool:
        """Whether all is as marked, but for free places and equal values. It marks those."""
        now, marked = self.read(), self.marked
        if len(now) != len(marked):
            return False
        if all(map(is_, now, marked)):
            return True
        for at in compress(count(), map(is_not, now, marked)):
            if at not in self.free and not _is_equal_value(now[at], marked[at]):
                return False
        self.marked = now
        return True

    def word(self) -> int | None:
        """The address of a word that changes whenever the marked objects do, if there is one."""
        return None

    def position(self, key: Any) -> int | None:
        """Where the value of a key or an attribute lies among the objects."""
        return None

    def move(self, copies: dict[int, Any]) -> None:
        """Follow the owner to its shallow copy."""
        self.owner = copies[id(self.owner)]

    def edits(self) -> Iterator[Edit]:
        return iter(())


class Entries(Record):
    """The keys and then the values of a dict, or of a class."""

    def _attach(self, owner: Any) -> None:
        self.owner = owner
        self.mapping = members_of(owner) if issubclass(type(owner), type) else owner
        base = _builtin(self.mapping)
        self.keys, self._values = base.keys(self.mapping), base.values(self.mapping)
        self.plain_dict = None if base is OrderedDict else self.mapping

    def word(self) -> int | None:
        """An `OrderedDict` keeps an order of its own, which no version covers."""
        is_ordered = self.plain_dict is None and len(self.marked) > 2
        return None if is_ordered else version_word(self.mapping)

    def read(self) -> list[Any]:
        return [*self.keys, *self._values]

    def mark(self) -> None:
        old, self.marked = getattr(self, "marked", None), self.read()
        self._positions: dict[int | str, int] | None = None
        if old is not None and self.free:
            keys = [old[at - len(old) // 2] for at in self.free]
            self.free = {at for at in map(self.position, keys) if at is not None}

    def position(self, key: Any) -> int | None:
        if self._positions is None:
            size = len(self.marked) // 2
            self._positions = dict(zip(map(_handle, self.marked[:size]), count(size)))
        return self._positions.get(_handle(key))

    def move(self, copies: dict[int, Any]) -> None:
        self._attach(copies[id(self.owner)])

    def edits(self) -> Iterator[Edit]:
        old, new, owner = self.marked, self.read(), self.owner
        if _same(old, new):
            return
        before, after = _pairs(old), _pairs(new)
        if owner is not self.mapping:
            for name, value in {**dict.fromkeys(dict(after), MISSING), **dict(before)}.items():
                yield from edit_of(AttributeRef(owner, name), value)
        elif _same(old[: len(before)], new[: len(after)]):
            for key, value in before:
                yield from edit_of(ItemRef(owner, key), value)
        else:
            yield Edit(partial(_refill_dict, owner, before), partial(_refill_dict, owner, after))


class Items(Record):
    """Those of a list, a set or the like. It runs no method that a subclass overrides."""

    def __init__(self, owner: Any) -> None:
        self.owner, self._builtin = owner, _builtin(owner)
        self.mark()

    def __len__(self) -> int:
        return self._builtin.__len__(self.owner)

    @property
    def view(self) -> Any:
        """The quickest thing to iterate over and to take the length of."""
        return self.owner if type(self.owner) is self._builtin else self

    def read(self) -> list[Any]:
        return [*self._builtin.__iter__(self.owner)]

    def position(self, key: Any) -> int | None:
        return key if type(key) is int and key < len(self.marked) else None

    def edits(self) -> Iterator[Edit]:
        if not _same(self.marked, new := self.read()):
            refill = partial(_refill, self.owner)
            yield Edit(partial(refill, list(self.marked)), partial(refill, new))


class Values(Record):
    """The values of some keys of a dict. The list of those may grow before `mark`."""

    def __init__(self, owner: dict[str, Any], names: list[str]) -> None:
        self.owner = self.plain_dict = owner
        self.names = names
        self.mark()

    def word(self) -> int | None:
        return version_word(self.owner)

    def read(self) -> list[Any]:
        return [*map(self.owner.get, self.names)]


class Size(Record):
    """The length of a container, to notice only when it grows or shrinks."""

    def word(self) -> int | None:
        return version_word(self.owner)

    def read(self) -> list[Any]:
        return [len(self.owner)]


class Referent(Record):
    """What one reference leads to."""

    def _attach(self, ref: Any) -> None:
        self.ref = ref
        self._key: Any
        self.owner, self._key = ref if isinstance(ref, tuple) and len(ref) == 2 else (ref, None)

    def word(self) -> int | None:
        if type(self.ref) is ItemRef:
            return version_word(self.owner)
        if type(self.ref) is not AttributeRef:
            return None
        if issubclass(type(self.owner), type):
            return version_word(members_of(self.owner))
        return attribute_word(self.owner, self._key, self.marked[0])

    def read(self) -> list[Any]:
        return [self.ref.get()]

    def position(self, key: Any) -> int | None:
        return 0 if _handle(key) == _handle(self._key) else None

    def move(self, copies: dict[int, Any]) -> None:
        self._attach(redirected(self.ref, copies))

    def edits(self) -> Iterator[Edit]:
        return edit_of(self.ref, self.marked[0])


class Probe(Record):
    """An attribute such as `__class__`, which is never put back."""

    def __init__(self, owner: object, name: str) -> None:
        self.owner, self._name = owner, name
        self.mark()

    def read(self) -> list[Any]:
        return [object.__getattribute__(self.owner, self._name)]

    def word(self) -> int | None:
        return attribute_word(self.owner, self._name, self.marked[0])


class Array(Record):
    """The shape and the bytes of a NumPy array."""

    def read(self) -> list[Any]:
        return [self.owner.shape, self.owner.tobytes()]

    def holds(self) -> bool:
        shape, contents = self.marked
        return self.owner.tobytes() == contents and self.owner.shape == shape

    def edits(self) -> Iterator[Edit]:
        array, (shape, contents) = self.owner, self.marked
        if array.tobytes() != contents:
            old = np.frombuffer(contents, array.dtype).reshape(shape)
            fill = partial(np.ndarray.__setitem__, array, ...)
            yield Edit(partial(fill, old), partial(fill, np.array(array)))


def contents_of(container: Any) -> Any:
    """A plain dict or list with the same contents. It runs no method of a subclass."""
    base, kind = _builtin(container), type(container)
    return dict(base.items(container)) if issubclass(kind, dict) else list(base.__iter__(container))


def members_of(cls: type) -> dict[str, Any]:
    """The dict behind `vars(cls)`, which is far quicker to read."""
    return gc.get_referents(vars(cls))[0]


def is_equal_container(new: Any, old: Any) -> bool:
    """Whether both are lists, or dicts, of the same objects or of equal values."""
    if type(new) is not type(old) or type(new) not in (list, dict) or len(new) != len(old):
        return False
    values = zip(new.values(), old.values(), strict=True) if type(new) is dict else ()
    return all(_is_same_or_equal(*pair) for pair in (*zip(new, old, strict=True), *values))


def _is_equal_value(new: Any, old: Any) -> bool:
    """Whether a walk would give both the same tokens, and would keep neither."""
    kind = type(new)
    if kind is not type(old):
        return False
    if kind is tuple:
        return len(new) == len(old) and all(map(_is_same_or_equal, new, old))
    if kind in _INEXACT:  # 0.0 is not -0.0.
        return new == old and (new != 0 or repr(new) == repr(old))
    return kind in _EXACT and new == old


def _is_same_or_equal(new: Any, old: Any) -> bool:
    return new is old or _is_equal_value(new, old)


def _handle(key: Any) -> int | str:
    """Stands for a key, without running its `__eq__`."""
    return key if type(key) is str else id(key)


def _builtin(container: Any) -> Any:
    kind: Any = type(container)
    return _base_of(kind)


@lru_cache(maxsize=256)
def _base_of(kind: Any) -> Any:
    bases = (OrderedDict, dict, list, tuple, deque, set, frozenset, bytearray)
    return next(base for base in bases if issubclass(kind, base))


def _pairs(objects: list[Any]) -> list[tuple[Any, Any]]:
    size = len(objects) // 2
    return list(zip(objects[:size], objects[size:], strict=True))


def edit_of(ref: Ref, old: Any) -> Iterator[Edit]:
    if (new := ref.get()) is not old:
        yield Edit(partial(ref.set, old), partial(ref.set, new))


def _same(left: list[Any], right: list[Any]) -> bool:
    return len(left) == len(right) and all(map(is_, left, right))


def _refill_dict(container: Any, pairs: Iterable[tuple[Any, Any]]) -> None:
    container.clear()
    for key, value in pairs:
        container[key] = value


def _refill(container: Any, items: list[Any]) -> None:
    container.clear()
    (container.update if isinstance(container, set) else container.extend)(items)
