"""Objects whose state Python cannot read, such as iterators, and whether a step can get at one."""

from __future__ import annotations

import sys
import types
from collections import defaultdict
from typing import Any, NamedTuple

from torchrl_ext.fusion.state.names import Names

_LIST_ITERATOR: type = type(iter([]))
_FIXED_ITERATORS = {type(iter(each)) for each in ((), range(0), "", "\xe9", b"")}


class Way(NamedTuple):
    """How one object leads to another.

    Attributes:
        owner: The id of the first; None for a root.
        name: The attribute. None if it takes no name, as for the items of a list.
        of_user: Whether the user's code might compute that name.
    """

    owner: int | None = None
    name: str | None = None
    of_user: bool = False


class HiddenObjects:
    """A step can use one if it mentions each attribute on some way to it from a root."""

    def __init__(self) -> None:
        self._ways: dict[int, list[tuple[Way, str]]] = defaultdict(list)
        self._kinds: dict[int, str] = {}

    def link(self, way: Way, value: object, path: str) -> None:
        self._ways[id(value)].append((way, path))

    def add(self, value: object) -> None:
        if not is_spent(value):
            self._kinds[id(value)] = type(value).__name__

    def in_reach(self, names: Names) -> tuple[str, str] | None:
        """The path and the type's name of the first that the step can use."""
        closed: set[int] = set()
        for key, kind in self._kinds.items():
            for way, path in self._ways[key]:
                # Libraries say "lock" often, but never of one that the user has made.
                is_unused = "lock" in kind.lower() and way.of_user and way.name not in names.by_user
                if (names.reflective or not is_unused) and self._is_open(way, names, closed):
                    return path, kind
        return None

    def _is_open(self, last: Way, names: Names, closed: set[int]) -> bool:
        pending = [last]
        while pending:
            owner, name, of_user = pending.pop()
            if name is None or name in names.mentioned or (of_user and names.reflective):
                if owner is None:
                    return True
                if owner not in closed:
                    closed.add(owner)
                    pending += [way for way, _ in self._ways[owner]]
        return False


def is_spent(iterator: Any) -> bool:
    """Whether it can never give another item, and so has no state left to hide."""
    kind = type(iterator)
    if kind is types.GeneratorType:
        return iterator.gi_frame is None
    if kind is not _LIST_ITERATOR:
        return kind in _FIXED_ITERATORS and not iterator.__length_hint__()
    # At the end of a list, it would go on if anything else could still add to that.
    return not iterator.__length_hint__() and _holders(iterator) <= _holders(iter([None]))


def _holders(iterator: Any) -> int:
    """The reference count of its list."""
    _, (items,), *_ = iterator.__reduce__()
    return sys.getrefcount(items) if type(items) is list else 0
