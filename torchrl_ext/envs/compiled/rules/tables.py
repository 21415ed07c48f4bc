"""Picks one of many items by an index that varies."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from torchrl_ext.envs.compiled.graph import build
from torchrl_ext.envs.compiled.graph.build import apply
from torchrl_ext.envs.compiled.graph.nodes import BOOL, TRUE, Node
from torchrl_ext.envs.compiled.python import flow
from torchrl_ext.envs.compiled.python.context import now, reason
from torchrl_ext.envs.compiled.python.heap import (
    DICTS,
    is_numeric,
    is_plain_class,
    lift,
    own_names,
    own_value,
)
from torchrl_ext.envs.compiled.python.objects import Array, Dict, Instance, List
from torchrl_ext.envs.compiled.python.values import (
    Number,
    family,
    is_number,
    like,
    node_of,
    number,
    number_type,
    storage,
    union,
)

FEW = 8  # Among so many items, each keeps its identity.
MAX_DEPTH = 6


class _Changes(Exception):
    """Something in the table is state."""


def checked_index(index: Node, length: Node, text: str = "an index is out of range") -> Node:
    """Counted from the start, as a negative index counts from the end."""
    is_negative = apply("less", index, build.constant(0))
    index = build.select(is_negative, apply("add", index, length), index)
    is_beyond = apply("logical_not", apply("less", index, length))
    is_outside = apply("logical_or", apply("less", index, build.constant(0)), is_beyond)
    flow.throw_if(build.anywhere(is_outside), IndexError, text)
    return build.clamp(index, 0, max(length.high - 1, 0))


def pick(index: Node, items: Any) -> Any:
    """Of values. The index lies in range."""
    if index.is_constant:
        return items[index.detail[0]]
    if len(items) > 2 and all(map(is_number, items)) and len(set(map(number_type, items))) == 1:
        kind = number_type(items[0])
        table = build.concat(list(map(node_of, items)), storage(kind))
        return number(build.take(table, index), kind)
    first = items[0]
    if isinstance(first, tuple) and all(family(item) == family(first) for item in items):
        return like(first, (pick(index, column) for column in zip(*items, strict=True)))
    groups: dict[Any, list[int]] = {}
    for i, item in enumerate(items):
        groups.setdefault(family(item), []).append(i)
    options = []
    for condition, members in _conditions(index, list(groups.values()), len(items)):
        group = [items[i] for i in members]
        merges = len(group) > 1 and (is_number(group[0]) or isinstance(group[0], tuple))
        if merges and len(groups) > 1:
            group[0] = pick(_index_within(index, members, len(items)), group)
        elif merges:
            group[0] = union(
                zip((c for c, _ in _conditions(index, [[0], [1]], 2)), group, strict=True)
            )
        options.append((condition, group[0]))
    return flow.narrow(union(options))


def pick_real(index: Node, reals: list[Any], table: Any) -> Any:
    """Of a real container's items. If none of them is state, they become columns to look up in."""
    facts = now().facts
    if len(reals) <= FEW or id(table) in facts.by_reference or index.is_constant:
        return None
    why = reason("", lambda: facts.by_reference.add(id(table)))
    try:
        return _column(index, reals, why, 0)
    except _Changes:
        return None


def _conditions(index: Node, groups: list[list[int]], count: int) -> list[tuple[Node, list[int]]]:
    found, rest = [], TRUE
    for members in groups[:-1]:
        if len(members) == 1:
            test = apply("equal", index, build.constant(members))
        else:
            test = build.take(build.constant(np.isin(np.arange(count), members), BOOL), index)
        found.append((build.both(rest, test), members))
        rest = build.both(rest, build.negate(test))
    return [*found, (rest, groups[-1])]


def _index_within(index: Node, members: list[int], count: int) -> Node:
    if len(members) == count:
        return index
    ranks = np.zeros(count, int)
    ranks[members] = np.arange(len(members))
    return build.take(build.constant(ranks), index)


def _form(real: Any) -> Any:
    kind, world = type(real), now().world
    if is_number(real) or isinstance(real, tuple | str):
        return family(real)
    if world.is_state(real):
        raise _Changes
    if kind is list:
        return kind, len(real)
    if is_numeric(real):
        return real.dtype, real.shape
    if kind is DICTS[0] or (is_plain_class(kind) and isinstance(lift(real), Instance)):
        return kind, *own_names(real)
    return id(real)


def _column(index: Node, reals: list[Any], why: Any, depth: int) -> Any:
    if depth > MAX_DEPTH:
        raise _Changes
    groups: dict[Any, list[int]] = {}
    for i, real in enumerate(reals):
        groups.setdefault(_form(real), []).append(i)
    return union(
        (
            condition,
            _alike(
                _index_within(index, members, len(reals)), [reals[i] for i in members], why, depth
            ),
        )
        for condition, members in _conditions(index, list(groups.values()), len(reals))
    )


def _alike(index: Node, reals: list[Any], why: Any, depth: int) -> Any:
    first, kind = reals[0], type(reals[0])
    if all(real is first for real in reals) or isinstance(first, str | bytes | range):
        return lift(first)
    if is_number(first):
        table = build.constant(reals, storage(kind))
        return first if len(set(reals)) == 1 else Number(build.take(table, index), kind)

    def column(get: Any, key: Any) -> Any:
        return _column(index, [get(real, key) for real in reals], why, depth + 1)

    if is_numeric(first):
        start = apply("multiply", index, build.constant(first.size))
        places = apply("add", start, build.constant(np.arange(first.size)))
        values = build.take(build.constant(np.stack(reals), storage(first.dtype)), places)
        array = Array.of(values, first.dtype, first.shape)
        array.buffer.frozen = why
        return array
    copy: Any
    if isinstance(first, tuple | list):
        items = [column(operator.getitem, i) for i in range(len(first))]
        if kind is not list:
            return like(first, items)  # type: ignore[arg-type]
        copy = List(items)
    else:
        copy = Dict(kind) if kind is dict else Instance(kind)
        copy.cells = {key: column(own_value, key) for key in own_names(first)}
    copy.frozen = why
    return copy
