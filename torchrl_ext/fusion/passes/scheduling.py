"""From a tree to instructions: chooses a back end for each op, and adds the write-back of state."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from torchrl_ext.fusion.backends.base import Backend
from torchrl_ext.fusion.errors import Unfusable
from torchrl_ext.fusion.ir import schemas
from torchrl_ext.fusion.ir.ops import Buffer, Guard, Op, View, accelerator_of, on_cpu, route
from torchrl_ext.fusion.ir.traces import Layout, StepResult
from torchrl_ext.fusion.ir.tree import Block, Tree
from torchrl_ext.fusion.passes.dead_code import step_back
from torchrl_ext.fusion.passes.instructions import (
    Backup,
    Begin,
    Branch,
    Finish,
    Instruction,
    Run,
    Schedule,
    Store,
    invariant_buffers,
    state_allocations,
    state_moves,
    written_state,
)

aten = torch.ops.aten

# Backups of this size cost little. Larger ones are made only if the step does as much work anyway.
# Otherwise the CPU keeps a journal of what is overwritten, and an accelerator refuses the step.
FREE_BACKUP_BYTES, FREE_CARD_BACKUP_BYTES = 1 << 20, 4 << 20


def schedule(
    tree: Tree,
    backends: Sequence[Backend],
    *,
    hoist: bool = False,
    backups: bool = True,
    after_sizes: bool = True,
    capturable: Callable[[Op], bool] = lambda _: True,
) -> Schedule:
    """Schedule a tree.

    Args:
        tree: The traces.
        backends: Each op goes to the first of these that takes it. The last has to take all.
        hoist: Tensors that the step does not write are loop-invariant: nothing else writes them.
        backups: Whether a step may have to be taken back. A predicated one takes itself back.
        after_sizes: Whether code may be generated for ops that follow a size guard. Such an op
            moves to torch's kernel once its sizes are seen to vary, and then rounds differently.
        capturable: Says whether a device graph can hold an op of an accelerator.

    Raises:
        Unfusable: The backups would cost more than the step.
    """
    scheduler = _Scheduler(Schedule(tree, backends), after_sizes, capturable)
    for layout, root in tree.roots.items():
        scheduler.journaled = _journaled(tree, layout) if backups else set()
        copied = _backups(tree, layout, scheduler.journaled) if backups else []
        scheduler.visit(layout, root, invariant_buffers(tree, layout) if hoist else set())
        state = state_allocations(tree, layout)
        exposed = {state[b][0] for b in _exposed(scheduler.result, root)[1] if b in state}
        scheduler.result.begins[layout] = Begin([b for b in copied if b.original in exposed])
    return scheduler.result


def _exposed(schedule: Schedule, block: Block) -> tuple[bool, set[Buffer]]:
    """Whether a step can fail from this block on, and what it may have written by then.

    An update writes its weights last, when nothing can fail any more. So they need no backup.
    """
    later = [_exposed(schedule, branch) for branch in block.branches]
    undecided = isinstance(block.end, Guard) and (block.flag is None or len(block.edges) < 2)
    may_fail = undecided or any(fails for fails, _ in later)
    written = {buffer for _, buffers in later for buffer in buffers}
    for run in reversed(schedule.bodies[block]):
        if not isinstance(run, Run):
            continue
        exposes_all = False
        for kernel in reversed(run.kernels):
            may_fail = may_fail or kernel.may_fail
            if may_fail:
                exposes_all |= kernel.writes is None
                written.update(kernel.writes or ())
        if exposes_all:
            written.update(view.buffer for op in run.ops for view in op.writes)
    return may_fail, written


def _journaled(tree: Tree, layout: Layout) -> set[Buffer]:
    """The large tables on the CPU of which some path through the step writes little or nothing."""

    def least_work(block: Block, buffer: Buffer) -> int:
        own = sum(_work(op) for op in block.ops if any(v.buffer == buffer for v in op.writes))
        return own + min((least_work(branch, buffer) for branch in block.branches), default=0)

    written = written_state(tree, layout)
    return {
        buffer
        for buffer, (allocation, nbytes) in state_allocations(tree, layout).items()
        if allocation in written
        and on_cpu(buffer)
        and nbytes > FREE_BACKUP_BYTES + 4 * least_work(tree.roots[layout], buffer)
    }


def _backups(tree: Tree, layout: Layout, journaled: set[Buffer]) -> list[Backup]:
    state, written = state_allocations(tree, layout), written_state(tree, layout)
    for buffer in journaled:
        del written[state[buffer][0]]
    work = sum(_work(op) for block in tree.roots[layout].walk() for op in block.ops)
    accelerator_bytes = sum(n for each, n in written.items() if not on_cpu(each))
    if accelerator_bytes > FREE_CARD_BACKUP_BYTES + 4 * work:
        raise Unfusable("the step writes a small part of a very large tensor")
    return [Backup(*each) for each in written.items()]


def _work(op: Op) -> int:
    """The bytes that an op handles. `index_put_` names all of a table, but visits only some."""
    indexed = op.writes and schemas.writes_at_indices(op.target)
    views = [view for view in op.reads if view not in op.writes] if indexed else op.outputs
    return sum(view.numel * view.dtype.itemsize for view in views)


@dataclass
class _Group:
    """The ops of one `Run`, as they are gathered from the last to the first."""

    backend: Backend
    accelerator: torch.device | None
    live_out: set[Buffer]
    ops: list[Op] = field(default_factory=list)
    lowered: list[Any] = field(default_factory=list)

    def to_run(self, block: Block, journaled: set[Buffer]) -> Run:
        checked = [
            view
            for op in self.ops
            if not schemas.only_allocates(op.target)
            for view in op.outputs
            if view.buffer in self.live_out or view.buffer.kind != "temp"
        ]
        kernels = self.backend.fuse(self.lowered, self.live_out)
        return Run(block, self.ops, self.backend, kernels, checked, self.accelerator, journaled)


@dataclass
class _Scheduler:
    result: Schedule
    after_sizes: bool
    capturable: Callable[[Op], bool]
    journaled: set[Buffer] = field(default_factory=set)  # For the layout that is being visited.
    _serial: Iterator[int] = field(default_factory=itertools.count)

    def visit(self, layout: Layout, block: Block, invariant: set[Buffer]) -> None:
        """Schedule a block after its branches, as what they need decides what it has to keep."""
        for branch in block.branches:
            self.visit(layout, branch, invariant)
        live = {buffer for branch in block.branches for buffer in self.result.live_in[branch]}
        tail: list[Instruction]
        if isinstance(block.end, Guard):
            ops, tail = block.ops, [Branch(block, block.end)]
            live.update(block.end.op.buffers)
        else:
            staging, row, commits = self._write_back(layout, block.end)
            ops = [*block.ops, *staging]
            runs = self._partition(commits, block, live, set())
            tail = [Store(block, row), *runs, Finish(block.end.layout)]
            live.update(view.buffer for view in row)
        self.result.bodies[block] = [*self._partition(ops, block, live, invariant), *tail]
        self.result.live_in[block] = live

    def _partition(
        self, ops: list[Op], block: Block, live: set[Buffer], invariant: set[Buffer]
    ) -> list[Run]:
        """Group ops by back end and devices. `live` becomes what is needed before them."""
        groups: list[_Group] = []
        key: object = None
        for op in reversed(ops):
            backend, lowered = self._lower(op, block, invariant)
            accelerator = accelerator_of(op)
            accelerator = accelerator if accelerator and self.capturable(op) else None
            if key != (key := (backend, accelerator, route(op))):
                groups.append(_Group(backend, accelerator, set(live)))
            last = groups[-1]
            last.ops.insert(0, op)
            last.lowered[:0] = lowered
            step_back(live, op)
        return [group.to_run(block, self.journaled) for group in reversed(groups)]

    def _lower(self, op: Op, block: Block, invariant: set[Buffer]) -> tuple[Backend, list[Any]]:
        may_vary = op in block.variants or (block.sized and not self.after_sizes)
        journaled = any(view.buffer in self.journaled for view in op.writes)
        # Generated code takes each result for a buffer of its own.
        in_python = may_vary or journaled or op.results_share_a_buffer
        for backend in self.result.backends:
            if not (in_python and backend.generates_code):
                lowered = backend.lower(op, invariant)
                if lowered is not None:
                    return backend, lowered
        raise Unfusable(f"no back end takes {op.target}")

    def _write_back(
        self, layout: Layout, result: StepResult
    ) -> tuple[list[Op], list[View], list[Op]]:
        """How a step ends.

        Returns:
            The ops that make dense copies where those are needed, the row to store, and the ops
            that then move the carry and the rebound slots to where the next step expects them.
        """
        staging: list[Op] = []

        def staged(view: View) -> View:
            temp = Buffer("temp", ("staged", next(self._serial)), view.buffer.device)
            copy = View.dense(temp, view.dtype, view.size)
            staging.append(Op(aten.clone.default, (view,), results=(copy,)))
            return copy

        tree, after = self.result.tree, result.layout
        present, following = state_allocations(tree, layout), state_allocations(tree, after)
        commits = []
        for target, source in state_moves(tree, result).items():
            allocation, _ = following[target.buffer]
            if source.buffer in present:
                if present[source.buffer][0] == allocation and source[1:] == target[1:]:
                    continue  # It is there already.
                source = staged(source)  # Another commit may overwrite it first.
            target = target._replace(buffer=Buffer("next", allocation, allocation.device))
            commits.append(Op(aten.copy_.default, (target, source), writes=(target,)))
        row = [view if view.contiguous else staged(view) for view in result.row]
        return staging, row, commits
