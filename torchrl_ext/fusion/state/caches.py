"""What an `lru_cache` holds. It shows that only to the garbage collector."""

from __future__ import annotations

import gc
from itertools import chain, islice, pairwise
from operator import is_
from typing import Any

from torchrl_ext.fusion.state.refs import ConstantRef

OLDEST_ENTRIES = 32  # So many of a cache are compared before each call.


class ResultRef(ConstantRef):
    """Something that a cache holds. A checkpoint leaves it out, as another process may lack it."""


class CacheRef:
    """Gives the same object until a cache is cleared, after which it may give other values."""

    def __init__(self, function: Any) -> None:
        self._function, self._table, self._epoch = function, _table_of(function), object()
        self._counts = (0, 0)
        self._oldest: list[Any] = []

    def get(self) -> object:
        hits, misses, _, size = self._function.cache_info()
        # Until one is evicted, the oldest entries stay. They tell if it has been filled again.
        entries = islice(self._table.items(), OLDEST_ENTRIES if misses == size else 0)
        oldest = list(chain.from_iterable(entries))
        are_kept = all(map(is_, oldest, self._oldest))
        if hits < self._counts[0] or misses < self._counts[1] or not are_kept:
            self._epoch = object()
        self._counts, self._oldest = (hits, misses), oldest
        return self._epoch

    def set(self, value: object) -> None:
        """It is filled again as it is used."""


def results_of(function: Any) -> list[Any]:
    table = _table_of(function)
    if function.cache_info().maxsize is None:
        return list(table.values())
    # Its entries come first, each as a key, a result and their link's type.
    entries = gc.get_referents(function)[: 3 * len(table) + 1]
    pairs = pairwise(entries)
    keys = set(map(id, table))
    return [result for key, result in pairs if id(key) in keys]


def _table_of(function: Any) -> dict[Any, Any]:
    parts = reversed(gc.get_referents(function))
    return next(each for each in parts if type(each) is dict and each is not vars(function))
