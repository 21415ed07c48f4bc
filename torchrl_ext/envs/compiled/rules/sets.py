"""Sets: lists without repeats whose order may not matter, and bitmaps once they keep growing."""

from __future__ import annotations

import operator
from functools import partial
from typing import Any

from torchrl_ext.envs.compiled.graph import build
from torchrl_ext.envs.compiled.graph.nodes import FALSE, Node
from torchrl_ext.envs.compiled.python import flow
from torchrl_ext.envs.compiled.python.context import now, refuse
from torchrl_ext.envs.compiled.python.dispatch import call, method, rule, type_of
from torchrl_ext.envs.compiled.python.heap import Varies, fresh, known, real_of
from torchrl_ext.envs.compiled.python.loops import iterate, truth
from torchrl_ext.envs.compiled.python.objects import Array, Dict, Iterator, List
from torchrl_ext.envs.compiled.python.values import Opaque, number
from torchrl_ext.envs.compiled.rules import logs
from torchrl_ext.envs.compiled.rules.sequences import append, delete, is_among, present_items
from torchrl_ext.envs.compiled.rules.written import python as written


def members(iterable: Any) -> Any:
    """For a loop whose result does not depend on the order."""
    if not (isinstance(iterable, List) and iterable.type is set):
        return iterable
    logs.need_whole(iterable)
    return present_items(iterable)


def unordered(iterable: Any) -> Any:
    return flow.each(lambda each: Iterator(partial(iterate, members(each))), iterable)


@method(set, "__iter__")
def _iterate(items: List) -> Any:
    if items.real is not None and not now().world.is_state(items.real):
        return tuple(items.items)
    try:
        return tuple(map(fresh, real_of(items)))
    except Varies:
        refuse("The order of a set is not defined. Loop over sorted(...) of it, or use a list.")


def _bit(items: List, value: Any) -> tuple[Any, Any] | None:
    bitmap = now().facts.bitmaps.get(items.path)
    coordinates = bitmap and bitmap.coordinates(value)
    return (bitmap, coordinates) if coordinates and items.bits is not None else None


def _is_forgotten(items: List, value: Any) -> Node:
    found = _bit(items, value) if logs.is_log(items) else None
    return FALSE if found is None else found[0].has(items.bits, found[1])


@method(set, "__contains__")
def _contains(items: List, value: Any) -> Any:
    def one(each: Any) -> Any:
        if isinstance(each, List | Array | Dict):
            flow.throw(TypeError, "unhashable type")
        if isinstance(each, Opaque):
            return each
        if logs.is_log(items) and _bit(items, each) is None:
            return logs.unread(items)
        is_listed = is_among(items, each)
        return number(build.either(_is_forgotten(items, each), is_listed), bool)

    return flow.each(one, value)


@method(set, "add")
def _add(items: List, value: Any) -> None:
    is_new = build.negate(truth(known(_contains(items, value))))
    flow.fork(is_new, partial(append, items, value))


@method(set, "discard")
def _discard(items: List, value: Any) -> None:
    def from_bits(each: Any) -> None:
        bitmap, coordinates = _bit(items, each)  # type: ignore[misc]
        items.begin_write()
        items.bits = bitmap.flipped(items.bits, coordinates, now().path)
        items.forgotten = items.written(call(operator.sub, items.forgotten, 1), items.forgotten)

    def from_list(each: Any) -> None:
        listed = items.copy()
        listed.type, listed.forgotten = list, 0
        delete(items, call(written.index, listed, each))

    def one(each: Any) -> None:
        ways = (partial(way, each) for way in (from_bits, from_list))
        flow.fork(
            truth(_contains(items, each)), partial(flow.fork, _is_forgotten(items, each), *ways)
        )

    flow.each(one, value)


@method(set, "remove")
def _remove(items: List, value: Any) -> None:
    flow.throw_if(build.negate(truth(_contains(items, value))), KeyError)
    _discard(items, value)


@method(set, "__ior__")
def _update(items: List, *iterables: Any) -> List:
    for iterable in iterables:
        iterate(unordered(iterable), partial(_add, items))
    return items


@rule(set)
def _set(iterable: Any = ()) -> Any:
    return iterable.copy() if type_of(iterable) is set else _update(List((), set), iterable)


def _filtered(keeps: bool, items: List, other: Any) -> List:
    result, other = List((), set), _set(other)

    def one(item: Any) -> None:
        is_in = truth(call(operator.contains, other, item))
        flow.fork(is_in if keeps else build.negate(is_in), partial(append, result, item))

    iterate(members(items), one)
    return result


def _is_subset(a: Any, b: Any) -> Any:
    return call(written.is_subset, unordered(a), _set(b))


@method(set, "__eq__")
def _equal(a: List, b: Any) -> Any:
    if type_of(b) not in (set, frozenset):
        return False
    is_as_long = call(operator.eq, call(len, a), call(len, b))
    return call(operator.and_, is_as_long, _is_subset(*((b, a) if logs.is_log(a) else (a, b))))


method(set, "update")(lambda items, *more: _update(items, *more) and None)
method(set, "union", "__or__")(lambda items, *more: _update(items.copy(), *more))
method(set, "intersection", "__and__")(partial(_filtered, True))
method(set, "difference", "__sub__")(partial(_filtered, False))
method(set, "issubset", "__le__")(_is_subset)
method(set, "issuperset", "__ge__")(lambda a, b: _is_subset(b, a))
for _name, _keeps in (("__iand__", True), ("__isub__", False)):
    method(set, _name)(lambda a, b, keeps=_keeps: _become(a, _filtered(keeps, a, b)))


def _become(items: List, other: List) -> List:
    items.replace(())
    iterate(members(other), partial(append, items))
    return items
