"""Joins primitives into groups, each of which becomes one C++ function."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property

from torchrl_ext.fusion.backends.cpp.primitives import (
    Code,
    Map,
    Primitive,
    Split,
    expand,
    outermost_first,
)
from torchrl_ext.fusion.ir.ops import Buffer, View

MAX_MAPS = 48  # In one loop. Longer ones run out of registers and compile slowly.


def join(primitives: Iterable[Primitive]) -> list[Group]:
    groups: list[Group] = []
    for primitive in primitives:
        _join(groups, _squeezed(primitive) if isinstance(primitive, Map) else primitive)
    return groups


def _squeezed(item: Map) -> Map:
    """The same map with every view in the shape of the result, less its dimensions of one."""
    dims = [d for d, n in enumerate(item.out.size) if n > 1]

    def fit(view: View) -> View:
        view = expand(view, item.out.size)
        size, stride = (tuple(values[d] for d in dims) for values in (view.size, view.stride))
        return view._replace(size=size, stride=stride)

    inputs = tuple(fit(x) if isinstance(x, View) else x for x in item.inputs)
    return Map(fit(item.out), item.expression, inputs, item.dtype, item.group)


class Group:
    """The primitives of one kernel: a `Code` alone, or maps that share a loop."""

    def __init__(self) -> None:
        self.members: list[Primitive] = []
        self.touched: dict[Buffer, list[tuple[View, bool, object]]] = {}

    def add(self, primitive: Primitive) -> None:
        self.members.append(primitive)
        for access in _accesses(primitive):
            self.touched.setdefault(access[0].buffer, []).append(access)

    def conflicts(self, primitive: Primitive) -> list[bool]:
        """For each access whose order matters, whether one loop would keep that order."""
        return [
            view == other or (group is not None and group is other_group)
            for view, writes, group in _accesses(primitive)
            for other, other_writes, other_group in self.touched.get(view.buffer, ())
            if writes or other_writes
        ]

    @cached_property
    def views(self) -> list[tuple[View, bool]]:
        """Each view of each member, and whether it is written, in the order of a `Split`."""
        return [
            (view, writes)
            for member in self.members
            for views, writes in ((member.writes, True), (member.reads, False))
            for view in views
        ]

    @cached_property
    def splits(self) -> Sequence[Split]:
        first = self.members[0]
        if isinstance(first, Code):
            return () if first.invariant else first.splits
        return [Split((dim,) * len(self.views)) for dim in outermost_first(first.out)]

    @cached_property
    def cycles(self) -> float:
        return sum(m.cycles if isinstance(m, Code) else _cycles(m) for m in self.members)

    def with_views(self, views: Iterable[View]) -> list[Primitive]:
        """The members, working on these in place of `self.views`."""
        rest, members = iter(views), list[Primitive]()
        for member in self.members:
            if isinstance(member, Code):
                writes, reads = (
                    tuple(next(rest) for _ in v) for v in (member.writes, member.reads)
                )
                members.append(replace(member, writes=writes, reads=reads))
            else:
                out = next(rest)
                inputs = tuple(next(rest) if isinstance(x, View) else x for x in member.inputs)
                members.append(replace(member, out=out, inputs=inputs))
        return members

    def suits(self, item: Map) -> bool:
        first = self.members[0]
        return (
            isinstance(first, Map)
            and first.out.size == item.out.size
            and len(self.members) < MAX_MAPS
        )


def _cycles(item: Map) -> float:
    """Functions take longer than operators, and strided elements longer than adjacent ones.

    A mere copy does not fuse with what made its input, which may lie in another core's cache.
    """
    if item.expression == "{0}" and item.reads and item.reads[0].dtype is item.out.dtype:
        return item.out.numel * max(1, item.out.dtype.itemsize / 4)
    inner = outermost_first(item.out)[-1:]
    adjacent = all(view.stride[dim] <= 1 for view in (item.out, *item.reads) for dim in inner)
    return item.out.numel * ((0.2 if adjacent else 1) + 0.6 * item.expression.count("rx::"))


def _accesses(primitive: Primitive) -> list[tuple[View, bool, object]]:
    group = primitive.group if isinstance(primitive, Map) else None
    return [(v, False, None) for v in primitive.reads] + [
        (v, True, group) for v in primitive.writes
    ]


def _join(groups: list[Group], primitive: Primitive) -> None:
    """Add a map to the latest loop that it can move up to, or start a new group."""
    for group in reversed(groups[-16:]) if isinstance(primitive, Map) else ():
        conflicts = group.conflicts(primitive)
        if isinstance(primitive, Map) and group.suits(primitive) and all(conflicts):
            group.add(primitive)
            return
        if conflicts:
            break
    groups.append(Group())
    groups[-1].add(primitive)
