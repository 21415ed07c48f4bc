"""Lists, deques, tuples and ranges."""

from __future__ import annotations

import operator
from collections import deque
from functools import partial
from typing import Any

from torchrl_ext.envs.compiled.graph import build
from torchrl_ext.envs.compiled.graph.nodes import FALSE, TRUE, Node
from torchrl_ext.envs.compiled.python import flow
from torchrl_ext.envs.compiled.python.context import now, refuse
from torchrl_ext.envs.compiled.python.dispatch import call, method, rule, type_of
from torchrl_ext.envs.compiled.python.heap import Varies, known
from torchrl_ext.envs.compiled.python.loops import (
    collect,
    iterate,
    truth,
    where_present,
    with_items,
)
from torchrl_ext.envs.compiled.python.objects import Array, List, Range
from torchrl_ext.envs.compiled.python.values import (
    Number,
    Opaque,
    Union,
    alternatives,
    is_number,
    merge,
    node_of,
    number,
    union,
)
from torchrl_ext.envs.compiled.rules import indexing, logs
from torchrl_ext.envs.compiled.rules.arrays import with_constants
from torchrl_ext.envs.compiled.rules.constants import on_constants
from torchrl_ext.envs.compiled.rules.tables import checked_index, pick, pick_real
from torchrl_ext.envs.compiled.rules.written import python as written

ORDERED = (list, deque)
FEW_ITEMS = 3
add = partial(call, operator.add)


@method((*ORDERED, set), "__len__")
def _length(items: List) -> Any:
    lengths = items.lengths()
    length = lengths[0][1] if len(lengths) == 1 else flow.narrow(items.length)
    return add(length, items.forgotten) if logs.is_log(items) else length


method(tuple, "__len__")(len)
method(range, "__len__")(lambda span: span.count if isinstance(span, Range) else len(span))


def _index(key: Any) -> Any:
    if is_number(key) or isinstance(key, Array | int | Union):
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
    items.append(value)
    if items.maxlen is not None and logs.is_log(items):
        room = call(operator.sub, items.maxlen, items.length)
        items.forgotten = items.written(call(min, items.forgotten, room), items.forgotten)


@method(ORDERED, "__delitem__")
def _delete(items: List, key: Any) -> None:
    if isinstance(key, slice):
        return _edit(items, key, operator.delitem)
    logs.need_whole(items)
    delete(items, flow.narrow(_position(items, key)))


def delete(items: List, position: Any) -> None:
    lengths = items.lengths()
    for i, (own, following) in enumerate(zip(items.items[:], items.items[1:], strict=False)):
        items.write(i, merge(truth(call(operator.ge, i, position)), following, own))
    items.resize(union((c, max(count - 1, 0)) for c, count in lengths))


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
    return present_items(items)


def _with_conditions(items: List) -> list[tuple[Node, Any]]:
    """Each item, with the condition under which it is there."""
    lengths, found, is_longer = items.lengths(), [], FALSE
    conditions = {n: condition for condition, n in lengths}
    for i in reversed(range(lengths[-1][1])):
        is_longer = (
            TRUE if i < lengths[0][1] else build.either(is_longer, conditions.get(i + 1, FALSE))
        )
        found.append((is_longer, items.items[i]))
    return found[::-1]


def present_items(items: List) -> Any:
    return where_present(_with_conditions(items))


def is_among(items: Any, wanted: Any) -> Node:
    """Of the items that a list keeps, or those of a tuple."""
    pairs = [(TRUE, x) for x in items] if isinstance(items, tuple) else _with_conditions(items)
    if not (_is_simple(wanted) and all(_is_simple(item) for _, item in pairs)):
        return truth(call(written.contains, where_present(pairs), wanted))
    tests = ((is_there, truth(call(written.same, item, wanted))) for is_there, item in pairs)
    if len(pairs) <= FEW_ITEMS:
        return build.any_of(build.both(*test) for test in tests)
    return build.unrelated("logical_or", (build.unrelated("logical_and", test) for test in tests))


def _is_simple(value: Any) -> bool:
    """Whether comparing it runs none of the env's code and raises nothing."""
    options = [each for _, each in alternatives(value)]
    return all(
        all(map(_is_simple, x)) if type(x) is tuple else is_number(x) or isinstance(x, str | None)
        for x in options
    )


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
        tests = (truth(call(written.same, *pair)) for pair in pairs)
        return len(a) == len(b) and number(build.unrelated("logical_and", tests), bool)
    return call(written.equal_items, a, b)


for _name in ("eq", "lt", "le", "gt", "ge"):
    method((*ORDERED, tuple), f"__{_name}__")(partial(_compare, getattr(operator, _name)))
_function: Any
for _function in (written.index, written.count):
    method((*ORDERED, tuple), _function.__name__)(partial(call, _function))
for _function in (written.insert, written.remove):
    method(ORDERED, _function.__name__)(partial(call, _function))
method(deque, "rotate")(partial(call, written.rotate))


@method((*ORDERED, tuple), "__contains__")
def _contains(items: Any, wanted: Any) -> Any:
    return logs.unread(items) or number(is_among(items, wanted), bool)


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
