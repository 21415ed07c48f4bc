"""Lists, deques, sets, tuples and ranges."""

from __future__ import annotations

import operator
from collections import deque
from functools import partial
from typing import Any

from torchrl_ext.envs.compiled.graph import build
from torchrl_ext.envs.compiled.graph.nodes import TRUE
from torchrl_ext.envs.compiled.python import flow
from torchrl_ext.envs.compiled.python.context import now, reason, refuse
from torchrl_ext.envs.compiled.python.dispatch import call, method, rule, type_of
from torchrl_ext.envs.compiled.python.heap import Varies, fresh, known, real_of
from torchrl_ext.envs.compiled.python.loops import (
    collect,
    iterate,
    truth,
    where_present,
    with_items,
)
from torchrl_ext.envs.compiled.python.objects import Array, Iterator, List, Range
from torchrl_ext.envs.compiled.python.values import (
    Number,
    Opaque,
    is_number,
    merge,
    node_of,
    number,
)
from torchrl_ext.envs.compiled.rules import indexing, logs
from torchrl_ext.envs.compiled.rules.arrays import with_constants
from torchrl_ext.envs.compiled.rules.constants import on_constants
from torchrl_ext.envs.compiled.rules.tables import checked_index, pick, pick_real
from torchrl_ext.envs.compiled.rules.written import python as written

ORDERED = (list, deque)
add = partial(call, operator.add)


@method((*ORDERED, set), "__len__")
def _length(items: List) -> Any:
    lengths = items.lengths()
    length = lengths[0][1] if len(lengths) == 1 else flow.narrow(items.length)
    return add(length, items.forgotten) if logs.is_log(items) else length


method(tuple, "__len__")(len)
method(range, "__len__")(lambda span: span.count if isinstance(span, Range) else len(span))


def _index(key: Any) -> Any:
    if is_number(key) or isinstance(key, Array | int | flow.Union):
        return call(operator.index, key)
    return (
        known(key) if isinstance(key, Opaque) else flow.throw(TypeError, "an index is no integer")
    )


def _position(items: List, key: Any) -> Any:
    """Among the items that it has."""
    index = _index(key)
    if logs.is_log(items) and not (type(index) is int and index < 0):
        logs.need_whole(items)
    if logs.is_log(items) and (opaque := logs.lacks_tail(items, -index)) is not None:
        refuse(opaque.reason)
    return number(checked_index(node_of(index), node_of(flow.narrow(items.length))), int)


@method(ORDERED, "__getitem__")
def _get_item(items: List, key: Any) -> Any:
    if isinstance(key, Opaque):
        return key
    if isinstance(key, slice):
        if items.type is deque:
            flow.throw(TypeError, "a deque cannot be sliced")
        return _get_slice(items, key)
    if type(key) is int and logs.is_log(items):
        opaque = logs.lacks_tail(items, -key) if key < 0 else logs.unread(items)
        if opaque is not None:
            return opaque
    if type(key) is int and key >= 0 and key < items.all_lengths()[0][1]:
        return items.items[key]
    position = flow.narrow(_position(items, key))
    if items.real is not None and not now().world.is_state(items.real):
        found = pick_real(node_of(position), list(items.real), items.real)
        if found is not None:
            return found
    return pick(node_of(position), items.items)


def _get_slice(items: List, part: slice) -> Any:
    if logs.is_log(items):
        is_tail = type(part.start) is int and part.start < 0 and part.step is None
        is_tail &= part.stop is None or (type(part.stop) is int and part.stop < 0)
        opaque = logs.lacks_tail(items, -part.start) if is_tail else logs.unread(items)
        if opaque is not None:
            return opaque
    result = List(())

    def fill(count: int) -> None:
        flow.each(result.replace, _sliced(tuple(items.items[:count]), part))

    flow.branch((condition, partial(fill, count)) for condition, count in items.lengths())
    return result


def _sliced(items: Any, part: slice) -> Any:
    def one(found: Any) -> Any:
        if isinstance(found, slice):
            return tuple(flow.really(operator.getitem, items, found))
        places = (build.constant(i * found.step) for i in range(found.count))
        return tuple(pick(build.apply("add", found.start, i), items) for i in places)

    return flow.each(one, indexing.window(part, len(items)))


@method((tuple, str, bytes), "__getitem__")
def _get_of_tuple(items: Any, key: Any) -> Any:
    if isinstance(key, Opaque):
        return key
    if isinstance(key, slice):
        if isinstance(items, tuple):
            return _sliced(items, key)
        return with_constants((key.start, key.stop, key.step), lambda ends: items[slice(*ends)])
    if type(key) is int:
        return flow.really(operator.getitem, items, key)
    return pick(checked_index(node_of(_index(key)), build.constant(len(items))), items)


@method(ORDERED, "__setitem__")
def _set_item(items: List, key: Any, value: Any) -> None:
    if isinstance(key, slice):
        return with_items(value, lambda new: _edit(items, key, partial(_assign_slice, new)))
    position = flow.narrow(_position(items, key))
    if not isinstance(position, Number):
        return items.write(position, value)
    for i in range(max(position.node.low, 0), min(position.node.high + 1, len(items.items))):
        flow.fork(truth(call(operator.eq, position, i)), partial(items.write, i, value))


def _assign_slice(new: tuple[Any, ...], items: list[Any], part: slice) -> None:
    items[part] = new


def _edit(items: List, part: slice, change: Any) -> None:
    def one(old: tuple[Any, ...], ends: Any) -> None:
        flow.really(change, edited := list(old), slice(*ends))
        items.replace(edited)

    logs.need_whole(items)
    with_items(
        items, lambda old: with_constants((part.start, part.stop, part.step), partial(one, old))
    )


@method(ORDERED, "append")
def append(items: List, value: Any) -> None:
    items.begin_write()
    lengths, path = items.lengths(), now().path
    for condition, count in lengths:
        if count == items.maxlen:
            flow.fork(condition, partial(_shift, items, value))
        else:
            flow.fork(condition if len(lengths) > 1 else TRUE, partial(items.write, count, value))
    now().path = path
    limit = items.maxlen if items.maxlen is not None else len(items.items)
    items.resize(flow.union((c, min(count + 1, limit)) for c, count in lengths))
    if items.maxlen is not None and logs.is_log(items):
        room = call(operator.sub, items.maxlen, items.length)
        items.forgotten = items.written(call(min, items.forgotten, room), items.forgotten)


def _shift(items: List, value: Any) -> None:
    for i, item in enumerate([*items.items, value][1:]):
        items.write(i, item)


@method((*ORDERED, set), "__delitem__")
def _delete(items: List, key: Any) -> None:
    if isinstance(key, slice):
        return _edit(items, key, operator.delitem)
    logs.need_whole(items)
    position, lengths = flow.narrow(_position(items, key)), items.lengths()
    for i, (own, following) in enumerate(zip(items.items[:], items.items[1:], strict=False)):
        items.write(i, merge(truth(call(operator.ge, i, position)), following, own))
    items.resize(flow.union((c, max(count - 1, 0)) for c, count in lengths))


@method(ORDERED, "pop")
def _pop(items: List, index: Any = -1) -> Any:
    logs.need_whole(items)
    item = flow.narrow(_get_item(items, index))
    _delete(items, index)
    return item


method(deque, "popleft")(partial(_pop, index=0))


@method(deque, "appendleft")
def _append_left(items: List, value: Any) -> None:
    logs.need_whole(items)
    with_items(items, lambda old: items.replace((value, *old)[: items.maxlen]))


@method((*ORDERED, set), "clear")
def _clear(items: List) -> None:
    items.replace(())


@method(ORDERED, "extend", "__iadd__")
def _extend(items: List, more: Any) -> Any:
    iterate(items.copy() if more is items else more, partial(append, items))
    return items


method(ORDERED, "extend")(lambda items, more: _extend(items, more) and None)


method((*ORDERED, set), "copy")(List.copy)


@method(list, "sort")
def _sort(items: List, **options: Any) -> None:
    with_items(call(sorted, items, **options), items.replace)


@method(ORDERED, "reverse")
def _reverse(items: List) -> None:
    logs.need_whole(items)
    with_items(items, lambda old: items.replace(old[::-1]))


@method(ORDERED, "__iter__")
def _iterate_log(items: List) -> Any:
    logs.need_whole(items)
    return _present(items)


def _present(items: List) -> Any:
    lengths = items.lengths()
    conditions = (build.any_of(c for c, n in lengths if n > i) for i in range(lengths[-1][1]))
    pairs = zip(conditions, items.items, strict=False)
    return where_present([(TRUE if flow.certain(c) else c, item) for c, item in pairs])


@method((*ORDERED, tuple), "__add__")
def _concatenate(a: Any, b: Any) -> Any:
    if isinstance(a, tuple):
        return (*a, *b) if isinstance(b, tuple) else NotImplemented
    if type_of(b) is not a.type:
        return NotImplemented
    return logs.unread(b) or _extend(a.copy(), b)


@method((list, tuple), "__mul__", "__rmul__")
def _repeat(items: Any, times: Any) -> Any:
    logs.need_whole(items)
    count = flow.as_constants(_index(times))
    if isinstance(items, tuple):
        return flow.each(lambda n: tuple(items) * n, count)
    result = List(())
    with_items(items, lambda row: flow.each(lambda n: result.replace(row * n), count))
    return result


method(list, "__imul__")(
    lambda items, times: with_items(_repeat(items, times), items.replace) or items
)


def _compare(function: Any, a: Any, b: Any) -> Any:
    if type_of(a) is not type_of(b) and not (isinstance(a, tuple) and isinstance(b, tuple)):
        return NotImplemented
    if (opaque := logs.unread(a) or logs.unread(b)) is not None:
        return opaque
    if function is not operator.eq:
        return call(written.ordered, function, a, b)
    if isinstance(a, tuple):
        pairs = zip(a, b, strict=False)
        return len(a) == len(b) and number(
            build.all_of(truth(call(written.same, *x)) for x in pairs), bool
        )
    return call(written.equal_items, a, b)


for _name in ("eq", "lt", "le", "gt", "ge"):
    method((*ORDERED, tuple), f"__{_name}__")(partial(_compare, getattr(operator, _name)))
for _function in (written.index, written.count):
    method((*ORDERED, tuple), _function.__name__)(partial(call, _function))
for _function in (written.insert, written.remove):
    method(ORDERED, _function.__name__)(partial(call, _function))
method(deque, "rotate")(partial(call, written.rotate))


@method((*ORDERED, set, tuple), "__contains__")
def _contains(items: Any, wanted: Any) -> Any:
    if isinstance(items, tuple):
        return call(written.contains, items, wanted)
    if items.type is set and isinstance(wanted, List | Array):
        flow.throw(TypeError, "unhashable type")
    return logs.unread(items) or call(written.contains, _present(items), wanted)


@rule(list)
def _list(iterable: Any = ()) -> Any:
    if isinstance(iterable, List) and iterable.type is not set:
        copy = iterable.copy()
        copy.type, copy.maxlen = list, None
        return copy
    return iterable if isinstance(iterable, Opaque) else collect(iterable)


@rule(tuple)
def _tuple(iterable: Any = ()) -> Any:
    opaque = iterable if isinstance(iterable, Opaque) else logs.unread(iterable)
    return opaque or with_items(iterable, tuple)


@rule(deque)
def _deque(iterable: Any = (), maxlen: Any = None) -> Any:
    return with_constants((maxlen,), lambda n: _extend(List((), deque, None, n[0]), iterable))


@rule(range)
def _range(*args: Any) -> Any:
    ends = [call(operator.index, known(each)) for each in args]
    if not any(isinstance(end, Number) for end in map(known, ends)):
        return flow.really(range, *ends)
    start, stop, step = [0, *ends, 1] if len(ends) == 1 else [*ends, 1][:3]

    def one(step: int) -> Range:
        if step == 0:
            flow.throw(ValueError, "the step of a range is zero")
        span = indexing.difference(node_of(stop), node_of(start))
        span = call(operator.sub, stop, start) if span is None else span
        count = node_of(call(operator.floordiv, add(span, step - (1 if step > 0 else -1)), step))
        return Range(start, number(build.apply("maximum", count, build.constant(0)), int), step)

    return flow.each(one, flow.as_constants(step))


@method(range, "__getitem__")
def _get_of_range(span: Any, key: Any) -> Any:
    if isinstance(key, slice):
        return _get_item(collect(span), key)
    if isinstance(span, range) and type(key) is int:
        return flow.really(operator.getitem, span, key)
    index = (
        number(checked_index(node_of(_index(key)), node_of(call(len, span))), int)
        if type(key) is not int or key < 0
        else _within(span, key)
    )
    return add(span.start, call(operator.mul, index, span.step))


def _within(span: Range, index: int) -> int:
    """The index stays a constant, so that a loop's variable does."""
    flow.throw_if(truth(call(operator.ge, index, span.count)), IndexError)
    return index


@method(range, "__contains__")
def _in_range(span: Any, value: Any) -> Any:
    try:
        return on_constants(operator.contains, span, value)
    except Varies:
        steps = call(operator.truediv, call(operator.sub, value, span.start), span.step)
        tests = (operator.ge, 0), (operator.lt, call(len, span)), (operator.eq, call(int, steps))
        return number(build.all_of(truth(call(test, steps, x)) for test, x in tests), bool)


@rule(set)
def _set(iterable: Any = ()) -> Any:
    return _set_update(List((), set), iterable)


def _members(iterable: Any) -> Any:
    """For a loop whose result does not depend on the order."""
    is_set = isinstance(iterable, List) and iterable.type is set
    if is_set:
        logs.need_whole(iterable)
    return _present(iterable) if is_set else iterable


@method(set, "add")
def _add(items: List, value: Any) -> None:
    flow.fork(truth(known(_contains(items, value))), type(None), partial(append, items, value))


@method(set, "__ior__")
def _set_update(items: List, *iterables: Any) -> List:
    for iterable in iterables:
        flow.each(lambda each: iterate(_members(each), partial(_add, items)), iterable)
    return items


method(set, "update")(lambda items, *more: _set_update(items, *more) and None)
method(set, "union", "__or__")(lambda items, *more: _set_update(items.copy(), *more))


@method(set, "remove")
def _remove(items: List, value: Any) -> None:
    flow.throw_if(build.negate(truth(_contains(items, value))), KeyError)
    as_list = items.copy()
    as_list.type = list
    _delete(items, call(written.index, as_list, value))


@method(set, "discard")
def _discard(items: List, value: Any) -> None:
    flow.fork(truth(_contains(items, value)), partial(_remove, items, value))


def _filtered(keeps: bool, items: List, other: Any) -> List:
    result, other = List((), set), _set(other)

    def one(item: Any) -> None:
        is_in = truth(_contains(other, item))
        flow.fork(is_in if keeps else build.negate(is_in), partial(append, result, item))

    iterate(_members(items), one)
    return result


method(set, "intersection", "__and__")(partial(_filtered, True))
method(set, "difference", "__sub__")(partial(_filtered, False))
method(set, "issubset", "__le__")(lambda a, b: call(written.is_subset, _members(a), _set(b)))
method(set, "issuperset", "__ge__")(lambda a, b: call(written.is_subset, _members(b), a))


@method(set, "__eq__")
def _equal_sets(a: List, b: Any) -> Any:
    if type_of(b) not in (set, frozenset):
        return False
    is_as_long = call(operator.eq, call(len, a), call(len, b))
    return call(operator.and_, is_as_long, call(written.is_subset, _members(a), b))


@method(set, "__iter__")
def _iterate_set(items: List) -> Any:
    if items.real is not None and not now().world.is_state(items.real):
        return tuple(items.items)
    try:
        return tuple(map(fresh, real_of(items)))
    except Varies:
        refuse(
            reason(
                "The order of a set that changes is unknown. Loop over sorted(...) of it, or use a list."
            )
        )


def unordered(iterable: Any) -> Any:
    return flow.each(lambda each: Iterator(partial(iterate, _members(each))), iterable)
