"""From a tree to a flat list of instructions, with every buffer given a place in memory."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from torchrl_ext.fusion import schemas
from torchrl_ext.fusion.ir import Buffer, Ending, Guard, Layout, Op, Unfusable, View
from torchrl_ext.fusion.native.kernels import Kernel, fuse
from torchrl_ext.fusion.native.lowering import Lowering
from torchrl_ext.fusion.native.primitives import Primitive, is_host
from torchrl_ext.fusion.tree import Block, Tree

aten = torch.ops.aten

# State that is written in place is copied first, so that a step can be taken back.
FREE_BACKUP_BYTES = 4 << 20


class Cell(NamedTuple):
    """A piece of memory. By `kind`:

    anchor: the storage of a slot that the step never rebinds, used where it lies;
    own: the storage of slots that it does rebind, copied in before a run and out after it;
    carry, const, rng, host: the buffer of that name;
    backup: the copy of another cell; work: shared by short-lived buffers.
    """

    kind: str
    name: Hashable
    device: torch.device


Cells = dict[Buffer, Cell]


class Backup(NamedTuple):
    cell: Cell
    spare: Cell
    nbytes: int


@dataclass(eq=False)
class Run:
    """Ops in a row. With `kernels` they run as native code, and `checked` is compared once."""

    ops: list[Op]
    block: Block
    kernels: list[Kernel] | None = None
    checked: list[View] = field(default_factory=list)
    cells: Cells = field(default_factory=dict)


@dataclass(eq=False)
class Begin:
    """The start of a step: takes the backups."""

    layout: Layout
    backups: list[Backup]


@dataclass(eq=False)
class Branch:
    block: Block
    guard: Guard
    cells: Cells = field(default_factory=dict)


@dataclass(eq=False)
class Store:
    row: list[View]
    cells: Cells = field(default_factory=dict)


@dataclass(eq=False)
class Finish:
    layout: Layout


Instruction = Begin | Run | Branch | Store | Finish


def crosses(op: Op) -> bool:
    """Whether an op only copies between the host and a device."""
    return (
        op.target is aten._to_copy.default
        and is_host(op.reads[0].buffer) != is_host(op.outputs[0].buffer)
        and op.reads[0].numel > 0
    )


def route(op: Op) -> tuple[frozenset[torch.device], ...]:
    """The devices that an op uses; for a crossing, where it comes from and where it goes."""
    sides = (op.reads, op.outputs) if crosses(op) else ((*op.reads, *op.outputs),)
    return tuple(frozenset(view.buffer.device for view in side) for side in sides)


class Schedule:
    """The instructions for a tree.

    Args:
        tree: The traces.
        lowering: Turns ops into native code; None to leave them all to torch.
        steady: Whether tensors that the step does not write stay the same throughout a run.

    Attributes:
        entries: The first instruction of each layout and of each block.
        prologue: Kernels to run once before the first step.
        sizes: The bytes of each cell that a program has to allocate.
    """

    def __init__(self, tree: Tree, lowering: Lowering | None, steady: bool) -> None:
        self.tree = tree
        self.instructions: list[Instruction] = []
        self.entries: dict[Layout | Block, int] = {}
        self.block_cells: dict[Block, Cells] = {}
        self.prologue: list[tuple[Kernel, Cells]] = []
        self.sizes: dict[Cell, int] = {}
        self._lowering = lowering
        self._steady = steady
        self._serial = itertools.count()
        self._capacity = dict(tree.capacity)
        self._bodies: dict[Block, list[Instruction]] = {}
        self._needs: dict[Block, set[Buffer]] = {}
        self._ops = {root: [o for b in root.walk() for o in b.ops] for root in tree.roots.values()}
        self._written = {
            layout: self._cells_written(layout, root) for layout, root in tree.roots.items()
        }
        for layout, root in tree.roots.items():
            self._emit_step(layout, root)

    def registers(self, layout: Layout) -> Cells:
        """The cell of each buffer that holds state between two steps."""
        cells: Cells = {}
        for i, view in enumerate(layout.slots):
            if i not in self.tree.rebound:
                cells.setdefault(view.buffer, Cell("anchor", i, view.buffer.device))
        for view, nbytes in zip(layout.slots, layout.nbytes, strict=True):
            cell = cells.setdefault(view.buffer, Cell("own", view.buffer.name, view.buffer.device))
            if cell.kind == "own":
                self._reserve(cell, nbytes)
        for view in layout.carry.carried:
            cells[view.buffer] = self._reserve(Cell(*view.buffer), view.extent)
        return cells

    def _reserve(self, cell: Cell, nbytes: int) -> Cell:
        self.sizes[cell] = max(self.sizes.get(cell, 0), nbytes)
        return cell

    def _cells_written(self, layout: Layout, root: Block) -> dict[Cell, int]:
        cells = self.registers(layout)
        nbytes = dict(zip((view.buffer for view in layout.slots), layout.nbytes, strict=True))
        buffers = (view.buffer for op in self._ops[root] for view in op.writes)
        return {
            cells[b]: nbytes.get(b) or self.sizes.get(cells[b], 0) for b in buffers if b in cells
        }

    def _emit_step(self, layout: Layout, root: Block) -> None:
        cells = self.registers(layout)
        written = self._written[layout]
        work = sum(v.numel * v.dtype.itemsize for op in self._ops[root] for v in op.outputs)
        if sum(written.values()) > FREE_BACKUP_BYTES + 4 * work:
            raise Unfusable("the step writes a small part of a very large tensor")
        backups = [
            Backup(cell, self._reserve(Cell("backup", cell, cell.device), nbytes), nbytes)
            for cell, nbytes in written.items()
        ]
        changing = {cell for each in self._written.values() for cell in each}
        steady = {b for b, cell in cells.items() if cell.kind == "anchor" and cell not in changing}
        self._plan(root, cells, steady if self._steady else set())
        self.entries[layout] = len(self.instructions)
        self.instructions.append(Begin(layout, backups))
        self._emit(root, cells, defaultdict(list))

    def _plan(self, block: Block, registers: Cells, steady: set[Buffer]) -> None:
        """Drop dead ops and choose the instructions, from the leaves up."""
        for child in block.branches:
            self._plan(child, registers, steady)
        live = {buffer for child in block.branches for buffer in self._needs[child]}
        body: list[Instruction]
        if isinstance(block.end, Guard):
            ops, body = block.ops, [Branch(block, block.end)]
            live.update(block.end.op.buffers)
        else:
            staging, row, commits = self._conclude(block.end, registers)
            ops = [*block.ops, *staging]
            runs = self._runs(commits, block, live, set())
            body = [Store(row), *runs, Finish(block.end.layout)]
            live.update(view.buffer for view in row)
        self._bodies[block] = [*self._runs(ops, block, live, steady), *body]
        self._needs[block] = live

    def _runs(
        self, ops: list[Op], block: Block, live: set[Buffer], steady: set[Buffer]
    ) -> list[Run]:
        """Group the ops that matter by who runs them. `live` becomes what is needed before them."""
        groups: list[tuple[list[Op], list[Primitive] | None, set[Buffer]]] = []
        lowering = self._lowering
        for op in reversed(ops):
            lasting = (v.buffer in live or v.buffer.kind != "temp" for v in op.outputs)
            if op.outputs and op.rng is None and not any(lasting):
                continue
            primitives = None
            if lowering and op not in block.variants and (lowering.after_sizes or not block.sized):
                primitives = lowering.lower(op, steady)
            if (
                not groups
                or (primitives is None) != (groups[-1][1] is None)
                or (primitives is None and route(op) != route(groups[-1][0][0]))
            ):
                groups.append(([], None if primitives is None else [], set(live)))
            groups[-1][0].insert(0, op)
            if groups[-1][1] is not None and primitives is not None:
                groups[-1][1][:0] = primitives
            live.update(op.buffers)
            live.difference_update(view.buffer for view in op.results if view is not None)
        runs = []
        for members, primitives, needed in reversed(groups):
            run = Run(members, block)
            if primitives is not None:
                run.kernels = fuse(primitives, needed)
                run.checked = [
                    view
                    for op in members
                    if not schemas.only_allocates(op.target)
                    for view in op.outputs
                    if view.buffer in needed or view.buffer.kind != "temp"
                ]
            runs.append(run)
        return runs

    def _conclude(self, ending: Ending, registers: Cells) -> tuple[list[Op], list[View], list[Op]]:
        """The ops that prepare a step's results, its row, and the ops that commit its state."""
        staging: list[Op] = []

        def staged(view: View) -> View:
            temp = Buffer("temp", ("staged", next(self._serial)), view.buffer.device)
            copy = View.dense(temp, view.dtype, view.size)
            staging.append(Op(aten.clone.default, (view,), results=(copy,)))
            return copy

        following, layout = self.registers(ending.layout), ending.layout
        moves = dict(zip(layout.carry.carried, ending.carry, strict=True))
        for view, buffer, nbytes in zip(layout.slots, ending.sources, layout.nbytes, strict=True):
            if following[view.buffer].kind == "own":
                whole = view.whole(nbytes)
                moves[whole] = whole._replace(buffer=buffer)
                self._capacity[buffer] = max(self._capacity.get(buffer, 0), nbytes)
        commits = []
        for target, source in moves.items():
            cell = following[target.buffer]
            if registers.get(source.buffer) == cell and source[1:] == target[1:]:
                continue
            if source.buffer in registers:  # Another commit may overwrite it first.
                source = staged(source)
            target = target._replace(buffer=Buffer("next", cell, cell.device))
            commits.append(Op(aten.copy_.default, (target, source), writes=(target,)))
        row = [view if view.contiguous else staged(view) for view in ending.row]
        return staging, row, commits

    def _emit(self, block: Block, cells: Cells, free: dict[object, list[Cell]]) -> None:
        """Place the block's buffers and append its instructions, then those of its branches."""
        self.entries[block] = len(self.instructions)
        self.block_cells[block] = cells
        body = self._bodies[block]
        uses = [use for instruction in body for use in self._uses(instruction, cells)]
        for use in uses:
            self._capacity.update({b: max(n, self._capacity.get(b, 0)) for b, n in use.items()})
        if block.ops and block.ops[0].target is schemas.RECEIVE:
            uses.insert(0, self._extents(block.ops[0].outputs))
        last = {buffer: i for i, use in enumerate(uses) for buffer in use}
        later = {buffer for child in block.branches for buffer in self._needs[child]}
        for i, use in enumerate(uses):
            for buffer in use:
                if buffer not in cells:
                    cells[buffer] = self._place(buffer, self._capacity[buffer], free)
            for buffer in use:
                cell = cells[buffer]
                if cell.kind == "work" and last[buffer] == i and buffer not in later:
                    free[cell.device, self.sizes[cell]].append(cell)
        for instruction in body:
            if isinstance(instruction, Run | Branch | Store):
                instruction.cells = cells
        self.instructions += body
        for child in block.branches:
            self._emit(child, dict(cells), defaultdict(list, {k: [*v] for k, v in free.items()}))

    def _uses(self, instruction: Instruction, cells: Cells) -> Iterable[dict[Buffer, int]]:
        """The buffers that must exist at once, for each part of an instruction."""
        if isinstance(instruction, Branch):
            yield self._extents(instruction.guard.op.reads)
        elif isinstance(instruction, Store):
            yield self._extents(instruction.row)
        elif isinstance(instruction, Run) and instruction.kernels is None:
            parts = [(*op.reads, *op.outputs) for op in instruction.ops]
            together = crosses(instruction.ops[0])  # They are packed into one copy.
            yield from map(self._extents, [itertools.chain(*parts)] if together else parts)
        elif isinstance(instruction, Run) and instruction.kernels is not None:
            # The check reads the inputs before the kernels run, and the outputs after.
            made = {view.buffer for op in instruction.ops for view in op.results if view}
            reads = (view for op in instruction.ops for view in op.reads)
            yield self._extents(view for view in reads if view.buffer not in made)
            for kernel in instruction.kernels:
                if kernel.once:
                    self.prologue.append((kernel, cells))
                yield self._extents(kernel.views)
            instruction.kernels = [kernel for kernel in instruction.kernels if not kernel.once]
            yield self._extents(instruction.checked)

    def _extents(self, views: Iterable[View]) -> dict[Buffer, int]:
        extents: dict[Buffer, int] = {}
        for view in views:
            extents[view.buffer] = max(extents.get(view.buffer, 0), view.extent)
        return extents

    def _place(self, buffer: Buffer, nbytes: int, free: dict[object, list[Cell]]) -> Cell:
        if buffer.kind == "next":
            assert isinstance(buffer.name, Cell)
            return buffer.name
        if buffer.kind in ("const", "rng"):
            return Cell(*buffer)
        nbytes = -(-nbytes // 64) * 64
        if buffer.kind != "temp":
            return self._reserve(Cell(buffer.kind, next(self._serial), buffer.device), nbytes)
        if free[buffer.device, nbytes]:
            return free[buffer.device, nbytes].pop()
        return self._reserve(Cell("work", next(self._serial), buffer.device), nbytes)
