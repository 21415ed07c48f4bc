"""Gathers groups into stages, in which each row can go its way without waiting for another.

Most of a step treats each env alone, and most of an update each row of the minibatch. What looks
at all rows, such as `any(done)`, ends a stage. Groups move up as far as their inputs allow, so
that there are few stages.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from torchrl_ext.fusion.backends.cpp.groups import Group
from torchrl_ext.fusion.backends.cpp.primitives import Split
from torchrl_ext.fusion.ir.ops import Buffer, View

MIN_ROWS = 32
MIN_CYCLES = 16_000  # Less work is not worth handing to another thread.


@dataclass(eq=False)
class Stage:
    """Groups in the order in which they run, each with the way in which it is cut.

    Attributes:
        level: It needs only stages of lower levels, and the uncut one of its own.
        rows: The length of what is cut. With 0, the groups run whole.
    """

    level: int
    rows: int
    members: list[tuple[Group, Split]] = field(default_factory=list)

    @property
    def groups(self) -> list[Group]:
        return [group for group, _ in self.members]


class _Access(NamedTuple):
    start: int
    end: int
    writes: bool
    stage: Stage
    ownership: Hashable


def form_stages(groups: list[Group]) -> list[Stage]:
    """Stages that do what the groups do, if they run in this order."""
    splits = {group: list(_usable(group)) for group in groups}
    cycles: dict[int, float] = defaultdict(float)
    for group in groups:
        for rows, _ in splits[group][:1]:
            cycles[rows] += group.cycles
    stages: dict[tuple[int, int], Stage] = {}
    accesses: dict[Buffer, list[_Access]] = defaultdict(list)
    for group in groups:
        worthwhile = [(rows, split) for rows, split in splits[group] if cycles[rows] >= MIN_CYCLES]
        level, rows, split = _place(group, worthwhile, accesses)
        stage = stages.setdefault((level, rows), Stage(level, rows))
        stage.members.append((group, split))
        for (view, writes), dim in zip(group.views, split.dims, strict=True):
            access = _Access(view.byte_offset, view.extent, writes, stage, _ownership(view, dim))
            accesses[view.buffer].append(access)
    return [stages[key] for key in sorted(stages)]


def _place(
    group: Group, splits: list[tuple[int, Split]], accesses: dict[Buffer, list[_Access]]
) -> tuple[int, int, Split]:
    """The lowest level for a group, and how it is cut there."""
    earlier = [
        (index, other)
        for index, (view, writes) in enumerate(group.views)
        for other in accesses[view.buffer]
        if (writes or other.writes) and other.start < view.extent and view.byte_offset < other.end
    ]
    level = max((other.stage.level for _, other in earlier), default=0)
    cut = [(i, other) for i, other in earlier if other.stage.level == level and other.stage.rows]
    for rows, split in splits:
        if all(
            other.stage.rows == rows
            and _shared(other.ownership, _ownership(group.views[i][0], split.dims[i]))
            for i, other in cut
        ):
            return level, rows, split
    whole = 0, Split((None,) * len(group.views))
    return level + bool(cut), *next(iter(splits), whole)


def _usable(group: Group) -> Iterator[tuple[int, Split]]:
    """The splits with enough rows, in which no tile touches what another one writes."""
    for split in group.splits:
        cut = [(*each, dim) for each, dim in zip(group.views, split.dims, strict=True)]
        rows, *others = {view.size[dim] for view, _, dim in cut if dim is not None}
        if others or rows < MIN_ROWS:
            continue
        written = [(i, view, dim) for i, (view, writes, dim) in enumerate(cut) if writes]
        if all(dim is None or view.stride[dim] for _, view, dim in written) and all(
            _shared(_ownership(view, dim), _ownership(other, other_dim))
            for i, view, dim in written
            for j, (other, _, other_dim) in enumerate(cut)
            if i != j and _overlap(view, other)
        ):
            yield rows, split


def _overlap(a: View, b: View) -> bool:
    return a.buffer == b.buffer and a.byte_offset < b.extent and b.byte_offset < a.extent


def _shared(a: Hashable, b: Hashable) -> bool:
    return a is not None and a == b


def _ownership(view: View, dim: int | None) -> Hashable:
    """Equal for two views of a buffer if a byte that both have lies in the same row of each."""
    if dim is None or not view.stride[dim]:
        return None
    return row_bytes(view, dim) or (view, dim)


def row_bytes(view: View, dim: int) -> int:
    """The `n` for which row `i` has just the bytes `b` with `b // n % rows == i`, or else 0."""
    step = view.stride[dim]
    period = step * view.size[dim]
    if not period:
        return 0
    others = (each for d, each in enumerate(zip(view.size, view.stride, strict=True)) if d != dim)
    last = view.offset % period + sum((n - 1) * (stride % period) for n, stride in others)
    return step * view.dtype.itemsize if last < step else 0
