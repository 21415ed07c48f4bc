"""Python's built-in functions and methods that follow from simpler ones."""

from __future__ import annotations

import builtins
import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

NOTHING: Any = ...
SPLITTER = 2.0**27 + 1


def same(a: Any, b: Any) -> bool:
    """How containers compare their items. It has a rule."""
    return a is b or bool(a == b)


def contains(items: Any, wanted: Any) -> bool:
    found = False
    for item in items:
        found |= same(item, wanted)
    return found


def index(items: Any, wanted: Any) -> int:
    for i in range(len(items)):
        if same(items[i], wanted):
            return i
    raise ValueError


def count(items: Any, wanted: Any) -> int:
    total = 0
    for item in items:
        total += same(item, wanted)
    return total


def equal_items(a: Any, b: Any) -> bool:
    if len(a) != len(b):
        return False
    is_equal = True
    for i in range(len(a)):
        is_equal &= same(a[i], b[i])
    return is_equal


def ordered(compare: Any, a: Any, b: Any) -> Any:
    for i in range(builtins.min(len(a), len(b))):
        if not same(a[i], b[i]):
            return compare(a[i], b[i])
    return compare(len(a), len(b))


def is_subset(a: Any, b: Any) -> bool:
    return all(item in b for item in a)


def extreme(is_better: Any, args: Any, key: Any = None, default: Any = NOTHING) -> Any:
    best: Any = NOTHING
    score = None
    for item in args[0] if len(args) == 1 else args:
        own = item if key is None else key(item)
        if best is NOTHING or is_better(own, score):
            best, score = item, own
    if best is not NOTHING:
        return best
    if default is NOTHING:
        raise ValueError
    return default


def sum(iterable: Any, start: Any = 0) -> Any:
    for item in iterable:
        start = start + item
    return start


def prod(iterable: Any, *, start: Any = 1) -> Any:
    for item in iterable:
        start = start * item
    return start


def any(iterable: Any) -> bool:
    for item in iterable:  # noqa: SIM110
        if item:
            return True
    return False


def all(iterable: Any) -> bool:
    for item in iterable:  # noqa: SIM110
        if not item:
            return False
    return True


def next(iterator: Any, default: Any = NOTHING) -> Any:
    for item in iterator:
        return item
    if default is NOTHING:
        raise StopIteration
    return default


def iter(iterable: Any) -> Iterator[Any]:
    yield from iterable


def enumerate(iterable: Any, start: Any = 0) -> Iterator[Any]:
    for item in iterable:
        yield start, item
        start += 1


def zip(*iterables: Any, strict: bool = False) -> Iterator[Any]:
    rows = [x if isinstance(x, list | tuple | np.ndarray) else list(x) for x in iterables]
    lengths = [len(row) for row in rows]
    for i in range(builtins.min(lengths, default=0)):
        yield tuple([row[i] for row in rows])
    if strict and builtins.min(lengths, default=0) != builtins.max(lengths, default=0):
        raise ValueError


def reversed(sequence: Any) -> Iterator[Any]:
    last = len(sequence) - 1
    for i in range(len(sequence)):
        yield sequence[last - i]


def map(function: Any, *iterables: Any) -> Iterator[Any]:
    for row in builtins.zip(*iterables):  # noqa: B905
        yield function(*row)


def filter(function: Any, iterable: Any) -> Iterator[Any]:
    for item in iterable:
        if item if function is None else function(item):
            yield item


def sorted(iterable: Any, *, key: Any = None, reverse: bool = False) -> list[Any]:
    """Each item's rank is the number of those that come before it."""
    items = list(iterable)
    keys = items if key is None else [key(item) for item in items]
    ranks = [0 for _ in items]
    for i in range(len(items)):
        if isinstance(keys[i], float | np.floating) and math.isnan(keys[i]):
            raise NotImplementedError
        for j in range(i):
            swaps = bool(keys[j] < keys[i] if reverse else keys[i] < keys[j])
            ranks[j] += swaps
            ranks[i] += not swaps
    result = list(items)
    for i in range(len(items)):
        result[ranks[i]] = items[i]
    return result


def divmod(a: Any, b: Any) -> tuple[Any, Any]:
    return a // b, a % b


def product(*iterables: Any, repeat: int = 1) -> Iterator[Any]:
    rows: list[Any] = [()]
    for pool in [list(each) for each in iterables] * repeat:
        rows = [(*row, item) for row in rows for item in pool]
    yield from rows


def combinations(iterable: Any, r: int) -> Iterator[Any]:
    pool = list(iterable)
    if r == 0:
        yield ()
        return
    for i in range(len(pool)):
        for rest in combinations(pool[i + 1 :], r - 1):
            yield (pool[i], *rest)


def chain(*iterables: Any) -> Iterator[Any]:
    for iterable in iterables:
        yield from iterable


def dist(p: Any, q: Any) -> float:
    return math.hypot(*[float(a) - float(b) for a, b in builtins.zip(p, q, strict=True)])


def isclose(a: Any, b: Any, *, rel_tol: float = 1e-9, abs_tol: float = 0.0) -> bool:
    a, b = float(a), float(b)
    if a == b or math.isinf(a) or math.isinf(b):
        return a == b
    return abs(a - b) <= builtins.max(rel_tol * abs(a), rel_tol * abs(b), abs_tol)


def _halves(x: float) -> tuple[float, float]:
    scaled = SPLITTER * x
    high = scaled - (scaled - x)
    return high, x - high


def round_to_digits(x: float, scale: float) -> float:
    """As `round`, which goes by the exact value. Dekker's product tells which ties are true."""
    scaled = x * scale
    if not abs(scaled) < 2.0**52:
        return x
    (a, b), (c, d) = _halves(x), _halves(scale)
    error = ((a * c - scaled) + a * d + b * c) + b * d
    whole = float(np.rint(scaled))
    if abs(scaled - whole) == 0.5 and error != 0:
        whole = scaled + math.copysign(0.5, error)
    return whole / scale


def insert(items: Any, at: Any, item: Any) -> None:
    at = builtins.max(at + len(items), 0) if at < 0 else at
    items.append(item)
    for i in range(len(items)):
        if i >= at:
            items[i], item = item, items[i]


def remove(items: Any, wanted: Any) -> None:
    del items[index(items, wanted)]


def rotate(items: Any, n: Any = 1) -> None:
    before = list(items)
    for i in range(len(before)):
        items[i] = before[(i - n) % len(before)]


def dict_get(table: Any, key: Any, default: Any = None) -> Any:
    return table[key] if key in table else default  # noqa: SIM401


def dict_setdefault(table: Any, key: Any, default: Any = None) -> Any:
    if key not in table:
        table[key] = default
    return table[key]


def dict_pop(table: Any, key: Any, default: Any = NOTHING) -> Any:
    if key not in table and default is not NOTHING:
        return default
    value = table[key]
    del table[key]
    return value


def dict_fromkeys(keys: Any, value: Any = None) -> dict[Any, Any]:
    return {key: value for key in keys}  # noqa: C420


FUNCTIONS: dict[Any, Any] = {
    getattr(builtins, each.__name__): each
    for each in (sum, any, all, next, iter, enumerate, zip, reversed, map, filter, sorted, divmod)
}
FUNCTIONS |= {math.prod: prod, math.dist: dist, math.isclose: isclose}
FUNCTIONS |= {getattr(itertools, each.__name__): each for each in (product, combinations, chain)}
