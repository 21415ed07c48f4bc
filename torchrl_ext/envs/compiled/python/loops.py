"""Loops over all that can be looped over. Each round runs for the envs that have its item."""

from __future__ import annotations

import enum
import itertools
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from torchrl_ext.envs.compiled.graph import build
from torchrl_ext.envs.compiled.graph.nodes import TRUE, Node
from torchrl_ext.envs.compiled.python import flow
from torchrl_ext.envs.compiled.python.context import now, refuse
from torchrl_ext.envs.compiled.python.dispatch import METHODS, call, find, type_of
from torchrl_ext.envs.compiled.python.heap import fresh, is_pandas, known
from torchrl_ext.envs.compiled.python.objects import Array, Instance, Iterator, List, Range
from torchrl_ext.envs.compiled.python.values import Number, alternatives, node_of

Body = Callable[[Any], None]
SHORT_RANGE = 32


def truth(value: Any) -> Node:
    if type(value) is bool or (isinstance(value, Number) and value.type is bool):
        return node_of(value)
    return node_of(call(bool, value))


def iterate(iterable: Any, body: Body) -> None:
    if all(_has_indices(each) for _, each in alternatives(iterable)):
        _by_index(iterable, body)
    else:
        flow.each(partial(_iterate_one, body), iterable)


def collect(iterable: Any, kind: Any = list) -> List:
    """A new list of its items."""
    items = List((), kind)
    if isinstance(iterable, tuple | range | str) and kind is list:
        items.replace(iterable)
    else:
        add = find(METHODS, items, "add" if kind is set else "append")
        iterate(iterable, partial(add, items))
    return items


def with_items(iterable: Any, function: Callable[[tuple[Any, ...]], Any]) -> Any:
    """Call the function with a tuple of the items, once for each length that there may be."""
    if isinstance(iterable, tuple):
        return function(iterable)
    is_plain = isinstance(iterable, List) and iterable.type is not set and iterable.forgotten == 0
    items = iterable if is_plain else collect(iterable)

    def first(count: int) -> Any:
        return function(tuple(map(flow.narrow, items.items[:count])))

    return flow.branch((condition, partial(first, n)) for condition, n in items.lengths())


def _has_indices(value: Any) -> bool:
    if isinstance(value, List):
        return value.type is not set and value.forgotten == 0
    return isinstance(value, tuple | Array | str | bytes | range | Range)


def _by_index(sequence: Any, body: Body) -> None:
    """As Python does it, so that a list may change on the way."""
    end = flow.Target()
    counts = [x.count for _, x in alternatives(sequence) if isinstance(x, Range)]
    is_open = any(n.high > SHORT_RANGE and not build.cases(n) for n in map(node_of, counts))
    unrolling = flow.Unrolling() if is_open else None

    def rounds() -> None:
        for index in itertools.count():
            length = call(len, sequence)
            is_over = index >= length if type(length) is int else call(operator.ge, index, length)
            flow.jump(end, None, truth(is_over))
            if unrolling is not None:
                unrolling.begin_round()
            body(flow.narrow(call(operator.getitem, sequence, index)))

    flow.region(end, rounds)


def _iterate_one(body: Body, iterable: Any) -> None:
    if _has_indices(known(iterable)):
        _by_index(iterable, body)
    elif isinstance(iterable, Iterator):
        _drain(iterable, body)
    elif (items := find(METHODS, iterable, "__iter__")) is not None:
        iterate(items(iterable), body)
    elif isinstance(iterable, Instance):
        iterate(call(call(getattr, iterable, "__iter__")), body)
    elif isinstance(iterable, frozenset | enum.EnumMeta) or _is_real_table(iterable):
        _by_index(tuple(map(fresh, iterable)), body)
    elif isinstance(iterable, Number | int | float | None):
        flow.throw(TypeError, "the object is not iterable")
    else:
        refuse(f"There is no rule for a loop over a {type_of(iterable).__name__}. Use a list.")


def _is_real_table(value: Any) -> bool:
    return type(value).__name__ == "ndarray" or is_pandas(value)


def _drain(iterator: Iterator, body: Body) -> None:
    context = now()
    if flow.possible(build.any_of(iterator.uses)):
        refuse("An iterator is used a second time. Make a list of it, and keep an index.")
    iterator.uses.append(context.path)
    outer = list(context.stack), list(context.handlers)

    def in_place(item: Any) -> None:
        """The loop's body is not inside the calls and the `try` of the generator."""
        inner = context.stack, context.handlers
        context.stack, context.handlers = list(outer[0]), list(outer[1])
        try:
            body(item)
        finally:
            context.stack, context.handlers = inner

    iterator.run(in_place)


def where_present(pairs: list[tuple[Node, Any]]) -> Any:
    """The items whose condition holds, to loop over."""
    if all(condition is TRUE for condition, _ in pairs):
        return tuple(item for _, item in pairs)

    def run(body: Body) -> None:
        for condition, item in pairs:
            flow.fork(condition, partial(body, item))

    return Iterator(run)
