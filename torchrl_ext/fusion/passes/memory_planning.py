"""Gives every buffer of a schedule its memory. Temporaries whose lives do not overlap share it."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator

import torch

from torchrl_ext.fusion.ir import schemas
from torchrl_ext.fusion.ir.ops import Buffer, View
from torchrl_ext.fusion.ir.traces import Layout, StepResult
from torchrl_ext.fusion.ir.tree import Block
from torchrl_ext.fusion.passes.instructions import (
    Allocation,
    Allocations,
    Branch,
    MemoryPlan,
    Run,
    Schedule,
    Store,
    state_allocations,
)

ALIGNMENT = 64

FreeLists = dict[tuple[torch.device, int], list[Allocation]]  # By device and size.


def plan_memory(schedule: Schedule) -> MemoryPlan:
    planner, tree = _Planner(schedule), schedule.tree
    for block in tree.blocks():
        if isinstance(block.end, StepResult):  # No trace may begin in its layout yet.
            planner.reserve_state(block.end.layout)
    for layout, root in tree.roots.items():
        for backup in schedule.begins[layout].backups:
            planner.reserve(backup.spare, backup.nbytes)
        planner.visit(root, planner.reserve_state(layout), defaultdict(list))
    return planner.plan


class _Planner:
    def __init__(self, schedule: Schedule) -> None:
        self.plan = MemoryPlan(schedule)
        self._serial = itertools.count()
        self._uses = {block: list(_uses(schedule, block)) for block in schedule.tree.blocks()}
        # These share no memory, so that a device graph can be checked by what it has drawn.
        ops = (op for run in schedule.runs() if run.accelerator for op in run.ops)
        self._random = {view.buffer for op in ops if op.rng for view in op.outputs}
        self._capacity = dict(schedule.tree.capacity)
        for view in (view for uses in self._uses.values() for use in uses for view in use):
            self._capacity[view.buffer] = max(view.extent, self._capacity.get(view.buffer, 0))

    def reserve(self, allocation: Allocation, nbytes: int) -> Allocation:
        self.plan.sizes[allocation] = max(self.plan.sizes.get(allocation, 0), nbytes)
        return allocation

    def reserve_state(self, layout: Layout) -> Allocations:
        state = state_allocations(self.plan.schedule.tree, layout)
        return {
            buffer: allocation if allocation.kind == "external" else self.reserve(allocation, size)
            for buffer, (allocation, size) in state.items()
        }

    def visit(self, block: Block, placed: Allocations, free: FreeLists) -> None:
        """Place a block's buffers, and then those of each branch, as if it were the only one."""
        self.plan.allocations[block] = placed
        uses = [dict.fromkeys(view.buffer for view in use) for use in self._uses[block]]
        last = {buffer: i for i, use in enumerate(uses) for buffer in use}
        live_out = {b for branch in block.branches for b in self.plan.schedule.live_in[branch]}
        for i, use in enumerate(uses):
            for buffer in use:
                if buffer not in placed:
                    placed[buffer] = self._place(buffer, free)
            for buffer in use:
                self.plan.used.add(allocation := placed[buffer])
                if allocation.kind == "work" and last[buffer] == i and buffer not in live_out:
                    free[allocation.device, self.plan.sizes[allocation]].append(allocation)
        for branch in block.branches:
            self.visit(branch, dict(placed), defaultdict(list, {k: [*v] for k, v in free.items()}))

    def _place(self, buffer: Buffer, free: FreeLists) -> Allocation:
        if isinstance(buffer.name, Allocation):  # The write-back names its target.
            return buffer.name
        if buffer.kind in ("const", "rng"):
            return Allocation(*buffer)
        nbytes = -(-self._capacity[buffer] // ALIGNMENT) * ALIGNMENT
        if buffer.kind == "uploaded":
            return self.reserve(Allocation(*buffer), nbytes)
        kind = "random" if buffer in self._random else buffer.kind.replace("temp", "work")
        if kind == "work" and free[buffer.device, nbytes]:
            return free[buffer.device, nbytes].pop()
        return self.reserve(Allocation(kind, next(self._serial), buffer.device), nbytes)


def _uses(schedule: Schedule, block: Block) -> Iterator[Iterable[View]]:
    """In the order of execution, the views that have to exist at the same time."""
    if block.ops and block.ops[0].target is schemas.RECEIVE:
        yield block.ops[0].outputs  # The callback has written them before the block begins.
    for instruction in schedule.bodies[block]:
        if isinstance(instruction, Branch):
            yield instruction.guard.op.reads
        elif isinstance(instruction, Store):
            yield instruction.row
        elif isinstance(instruction, Run):
            # Generated code is checked: its inputs are read before it runs, and its outputs after.
            ops = instruction.ops if instruction.backend.generates_code else []
            made = {view.buffer for op in ops for view in op.results if view}
            yield [view for op in ops for view in op.reads if view.buffer not in made]
            yield from (kernel.views for kernel in instruction.kernels)
            yield instruction.checked
