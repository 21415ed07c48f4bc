"""Cuts a stage into tiles of rows. A tile stays in the cache, and any thread can take it.

The size of a tile depends on the work alone, and sums over rows add their tiles in order. So
results are the same on any number of threads.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from torchrl_ext.fusion.backends.base import Kernel
from torchrl_ext.fusion.backends.cpp.groups import Group, join
from torchrl_ext.fusion.backends.cpp.kernels import CppKernel, write_kernel
from torchrl_ext.fusion.backends.cpp.primitives import Primitive, narrow, unsqueeze
from torchrl_ext.fusion.backends.cpp.reductions import reduction
from torchrl_ext.fusion.backends.cpp.stages import MIN_CYCLES, Stage, form_stages, row_bytes
from torchrl_ext.fusion.ir.ops import Buffer, View

LINE = 64  # Bytes in a line of the cache.
ROW_MULTIPLE = 16  # Whole vectors, on any CPU.
# A tile does at least so many cycles of work for each function that it calls, and for each element
# of a sum that it hands on.
CYCLES_PER_CALL, CYCLES_PER_SUMMED = 1000, 24
SCRATCH = -1

Temporary = Callable[[torch.dtype, tuple[int, ...], str], View]


class Pointer(NamedTuple):
    """For tile `i`, it points `offset + i * step` bytes into an operand, or into `SCRATCH`."""

    operand: int
    offset: int
    step: int


class TileCall(NamedTuple):
    kernel: CppKernel
    pointers: list[Pointer]


@dataclass(eq=False)
class TiledKernel(Kernel):
    """Functions that are called in turn for each tile.

    Attributes:
        last_calls: What takes the place of `calls` for the last tile, which may be shorter.
        scratch_bytes: What each thread needs for temporaries that never leave a tile.
    """

    tiles: int = 0
    cycles: float = 0
    calls: list[TileCall] = field(default_factory=list)
    last_calls: list[TileCall] = field(default_factory=list)
    operands: list[View] = field(default_factory=list)
    scratch_bytes: int = 0

    @property
    def functions(self) -> list[CppKernel]:
        return [call.kernel for call in (*self.calls, *self.last_calls)]

    @property
    def source(self) -> str:
        sources = dict.fromkeys(function.source for function in self.functions)
        return f"// For each of {self.tiles} tiles:\n" + "".join(sources)


def fuse(
    primitives: list[Primitive], needed: set[Buffer], temporary: Temporary
) -> list[CppKernel | TiledKernel]:
    """The kernels for some primitives. Temporaries that are not `needed` later may vanish."""
    groups = join(primitives)
    users = Counter(buffer for group in groups for buffer in group.touched)
    users = Counter({b: n for b, n in users.items() if b.kind == "temp" and b not in needed})
    private = {buffer for buffer, count in users.items() if count == 1}
    stages = form_stages(groups) if sum(group.cycles for group in groups) >= MIN_CYCLES else []
    tiles = {stage: tile for stage in stages if (tile := _tile_rows(stage)) < stage.rows}
    if not tiles:
        return [write_kernel(group.members, private) for group in groups]
    kernels: list[CppKernel | TiledKernel] = []
    for stage in stages:
        if stage in tiles:
            tiler = _Tiler(stage, tiles[stage], users, temporary)
            totals = {view.buffer for each in tiler.sums for view in each.writes}
            kernels += [tiler.kernel, *fuse(tiler.sums, totals, temporary)]
        else:
            kernels += [write_kernel(group.members, private) for group in stage.groups]
    return kernels


def _tile_rows(stage: Stage) -> int:
    """The fewest rows that are worth their overhead. If it can, it leaves no shorter last tile."""
    if not stage.rows:
        return 0
    summed = sum(
        view.numel
        for group, split in stage.members
        for (view, writes), dim in zip(group.views, split.dims, strict=True)
        if writes and dim is None
    )
    total, for_sums = sum(group.cycles for group in stage.groups), CYCLES_PER_SUMMED * summed
    for_sums = min(for_sums, max(for_sums // 3, int(0.4 * total)))  # Two tiles are worth more.
    cycles = max(MIN_CYCLES / 2, CYCLES_PER_CALL * len(stage.members), for_sums)
    enough = math.ceil(stage.rows * cycles / total)
    least = _round_up(max(enough, *(split.least for _, split in stage.members)), ROW_MULTIPLE)
    if 2 * least > stage.rows:
        return stage.rows
    even = (rows for rows in range(least, 2 * least, ROW_MULTIPLE) if stage.rows % rows == 0)
    return next(even, least)


def _round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


class _Tiler:
    """Writes a stage's functions for its first tile, and says how their pointers move on.

    Attributes:
        sums: What adds up the tiles' shares of each sum, after `kernel`.
    """

    def __init__(
        self, stage: Stage, tile: int, users: Counter[Buffer], temporary: Temporary
    ) -> None:
        self._stage, self._tile, self._users, self._temporary = stage, tile, users, temporary
        tiles, cycles = -(-stage.rows // tile), sum(group.cycles for group in stage.groups)
        self.kernel = kernel = TiledKernel(tiles=tiles, cycles=cycles)
        self.sums: list[Primitive] = []
        self._operands: dict[Buffer, int] = {}
        self._scratch = self._place_scratch()
        self._shares: dict[Group, View] = {}
        kernel.calls = kernel.last_calls = list(self._calls(tile))
        if stage.rows % tile:
            kernel.last_calls = list(self._calls(stage.rows % tile))
        kernel.may_fail = any(function.may_fail for function in kernel.functions)
        kernel.writes = {view.buffer for g in stage.groups for view, writes in g.views if writes}

    def _place_scratch(self) -> dict[Buffer, int]:
        """An offset for each temporary that is made and used up in this stage, row by row."""
        cuts: dict[Buffer, list[tuple[View, int | None]]] = defaultdict(list)
        first: dict[Buffer, Group] = {}
        last: dict[Buffer, Group] = {}
        for group, split in self._stage.members:
            for (view, _), dim in zip(group.views, split.dims, strict=True):
                cuts[view.buffer].append((view, dim))
                first.setdefault(view.buffer, group)
                last[view.buffer] = group
        here = Counter(buffer for group in self._stage.groups for buffer in group.touched)
        sizes = {}
        for buffer, each in cuts.items():
            row, *others = {0 if dim is None else row_bytes(view, dim) for view, dim in each}
            nbytes = row * self._stage.rows
            if (
                here[buffer] == self._users[buffer]
                and not others
                and all(view.extent <= nbytes for view, _ in each)
                and _fills(first[buffer], buffer, nbytes)
            ):
                sizes[buffer] = _round_up(row * self._tile, LINE)
        offsets: dict[Buffer, int] = {}
        free: dict[int, list[int]] = defaultdict(list)
        for group in self._stage.groups:
            own = [buffer for buffer in group.touched if buffer in sizes]
            for buffer in own:
                if first[buffer] is group and free[sizes[buffer]]:
                    offsets[buffer] = free[sizes[buffer]].pop()
                elif first[buffer] is group:
                    offsets[buffer] = self.kernel.scratch_bytes
                    self.kernel.scratch_bytes += sizes[buffer]
            for buffer in own:
                if last[buffer] is group:
                    free[sizes[buffer]].append(offsets[buffer])
        return offsets

    def _calls(self, rows: int) -> Iterator[TileCall]:
        for group, split in self._stage.members:
            views, whole, private = [], defaultdict(list), set()
            for (view, writes), dim in zip(group.views, split.dims, strict=True):
                part, step = view, 0
                if dim is not None:
                    part, step = narrow(view, dim, 0, rows), view.stride[dim] * self._tile
                elif writes:
                    view = self._shares_of(group, view)
                    part = view._replace(size=view.size[1:], stride=view.stride[1:])
                    step = view.stride[0]
                # Views of one buffer need pointers of their own if they move at different rates.
                step_bytes = step * view.dtype.itemsize
                moving = Buffer("tile", (view.buffer, step_bytes), view.buffer.device)
                if self._users[view.buffer] == 1:
                    private.add(moving)
                views.append(part._replace(buffer=moving))
                whole[moving].append((view, step_bytes))
            function = write_kernel(group.with_views(views), private)
            pointers = [self._pointer(view, whole[view.buffer]) for view in function.operands]
            yield TileCall(function, pointers)

    def _pointer(self, operand: View, whole: list[tuple[View, int]]) -> Pointer:
        view, step = whole[0]
        if view.buffer in self._scratch:
            return Pointer(SCRATCH, self._scratch[view.buffer] + operand.byte_offset, 0)
        self.kernel.views += [each for each, _ in whole]
        if view.buffer not in self._operands:
            self._operands[view.buffer] = len(self.kernel.operands)
            self.kernel.operands.append(view)
        index = self._operands[view.buffer]
        return Pointer(index, operand.byte_offset - self.kernel.operands[index].byte_offset, step)

    def _shares_of(self, group: Group, total: View) -> View:
        """A copy of a sum for each tile, each in cache lines of its own."""
        if group not in self._shares:
            pitch = _round_up(total.numel, LINE // total.dtype.itemsize)
            buffer = self._temporary(total.dtype, (self.kernel.tiles, pitch), "temp").buffer
            stride = (pitch, *View.dense(buffer, total.dtype, total.size).stride)
            shares = View(buffer, total.dtype, (self.kernel.tiles, *total.size), stride, 0)
            self._shares[group] = shares
            code = reduction("sum", unsqueeze(total, 0), shares, [0])
            code.splits = [split for split in code.splits if split.dims[0] is not None]
            self.sums.append(code)
        return self._shares[group]


def _fills(group: Group, buffer: Buffer, nbytes: int) -> bool:
    """Whether the group writes all these bytes of a buffer before it reads any."""
    view, writes, _ = group.touched[buffer][0]
    return writes and view.numel * view.dtype.itemsize == nbytes
