"""Runs a schedule, step after step, until the table is full or a guard has a new outcome."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Collection
from functools import cache, partial
from typing import NamedTuple

import torch
from tensordict import TensorDictBase
from torch import Tensor

from torchrl_ext.fusion.actions import MISS, Action, Actions, HostError, Miscompiled
from torchrl_ext.fusion.hosts import Answer
from torchrl_ext.fusion.ir import Layout, View
from torchrl_ext.fusion.memory import Memory
from torchrl_ext.fusion.native.driver import DONE, FAULT, Driver, Machine, Opcode
from torchrl_ext.fusion.native.kernels import Kernel
from torchrl_ext.fusion.native.lowering import Lowering
from torchrl_ext.fusion.native.primitives import is_host
from torchrl_ext.fusion.schedule import (
    Backup,
    Begin,
    Branch,
    Cell,
    Cells,
    Finish,
    Instruction,
    Run,
    Schedule,
    Store,
)
from torchrl_ext.fusion.snapshot import Snapshot
from torchrl_ext.fusion.table import Table
from torchrl_ext.fusion.tree import Tree


class Stop(NamedTuple):
    """Where a run stopped. Unless there is an error, the state is that from before `step`."""

    step: int
    carry: TensorDictBase
    layout: Layout
    answers: list[Answer]  # The host calls that this step has already made.
    error: BaseException | None


class Program:
    """A tree made ready to run.

    Instructions lie in one table. The native driver runs those that it can and returns at the
    others, which are Python actions. Without native code every instruction is an action.

    Args:
        tree: The traces.
        lowering: Makes native code; None runs every op with torch.
        steady: See `Schedule`.
        storing_device: That of the tables which it will fill.
        on_failure: Told why a device's ops could not be captured; None captures nothing.
        leave_at: Layouts at which to stop, because another program takes them.
    """

    def __init__(
        self,
        tree: Tree,
        lowering: Lowering | None,
        steady: bool,
        storing_device: torch.device | None,
        on_failure: Callable[[str], None] | None,
        leave_at: Collection[Layout] = (),
    ) -> None:
        self._schedule = schedule = Schedule(tree, lowering, steady)
        self._memory = Memory(schedule, hold=lowering is not None and lowering.draws)
        self._machine = Machine()
        self._maker = Actions(self._memory, self._machine, on_failure)
        self._leave_at = leave_at
        self._maker.cells = schedule.block_cells
        self._driver: Driver | None = None
        if lowering is not None:
            runs = (i for i in schedule.instructions if isinstance(i, Run))
            kernels = [kernel for run in runs for kernel in run.kernels or ()]
            self._driver = Driver(self._machine, kernels + [k for k, _ in schedule.prologue])
        self._stores_natively = self._driver is not None and all(
            is_host(view.buffer) and storing_device in (None, view.buffer.device)
            for store in schedule.instructions
            if isinstance(store, Store)
            for view in store.row
        )
        self._binders: list[Callable[[], Action] | None] = [None]
        self._actions: dict[int, Action] = {}
        self._entries: dict[Layout, int] = {}
        self._backups: dict[int, list[Backup]] = {}
        self._layouts: dict[int, Layout] = {}  # After the step that ends at each position.
        self._loose_states: list[Tensor] = []
        self.last_failure: str | None = None
        self._assemble()

    def run(
        self, layout: Layout, carry: list[Tensor], snapshot: Snapshot, table: Table, start: int
    ) -> Stop:
        """Fill the table from row `start`. The snapshot's objects are true again afterwards."""
        machine, memory = self._machine, self._memory
        self._prepare(snapshot, table)
        memory.door(layout).enter(carry, snapshot)
        memory.pull()
        machine.step = machine.flushed = start
        machine.stop, machine.finished, machine.entry = table.steps, 0, self._entries[layout]
        error: BaseException | None = None
        try:
            self._loop()
        except HostError as caught:
            error = caught.__cause__
        except (Miscompiled, KeyboardInterrupt, SystemExit) as caught:
            error = caught
        except Exception as caught:
            # If the step is at fault, running it plainly raises again, with the user's traceback.
            self.last_failure = repr(caught)
        answers = self._maker.answers()
        if machine.step < machine.stop and (error is None or isinstance(error, Miscompiled)):
            self._take_back()
        memory.push()
        if self._driver is not None:
            self._driver.run(ctypes.addressof(machine), -1)
        del self._table  # A program that is replaced lives on in cycles, and must not hold a batch.
        layout = self._layouts.get(machine.finished, layout)
        return Stop(machine.step, memory.door(layout).leave(snapshot), layout, answers, error)

    def _loop(self) -> None:
        at, actions = self._machine.entry, self._actions
        native = None
        if self._driver is not None:
            native = partial(self._driver.run, ctypes.addressof(self._machine))
            native(self._prologue)
        while True:
            if native is not None:
                at = native(at)
            if at in (DONE, FAULT, MISS):
                return
            if at not in actions:
                binder = self._binders[at]
                assert binder is not None
                actions[at] = binder()
            if (at := actions[at]()) == DONE:
                return

    def _prepare(self, snapshot: Snapshot, table: Table) -> None:
        self._table = table
        if self._memory.anchor(snapshot):
            self._actions = {}
            if self._driver is not None:
                self._driver.link(len(self._binders), self._memory.address)
        if self._driver is not None:
            assert table.form is not None
            columns = table.columns if self._stores_natively else []
            self._driver.aim(columns, table.form.batch_size.numel(), table.steps)
        if self._schedule.tree.calls_hosts:
            self._maker.shared = snapshot.user_objects
            snapshot.user_objects.save()

    def _take_back(self) -> None:
        if self._machine.entry != MISS:
            for cell, spare, nbytes in self._backups[self._machine.entry]:
                self._memory.copier(cell, spare, nbytes)()
            for generator, state in zip(self._memory.loose, self._loose_states, strict=True):
                generator.set_state(state)

    def _assemble(self) -> None:
        """Lay the instructions out. Jumps are filled in once every position is known."""
        schedule = self._schedule
        starts = [self._append(instruction) for instruction in schedule.instructions]
        for key, index in schedule.entries.items():
            positions = self._entries if isinstance(key, Layout) else self._maker.positions
            positions[key] = starts[index]  # type: ignore[index]
        self._prologue = len(self._binders)
        for kernel, cells in schedule.prologue:
            self._launch(kernel, cells)
        self._binders.append(None)
        if self._driver is not None:
            for at, instruction in zip(starts, schedule.instructions, strict=True):
                self._link_natively(self._driver, at, instruction)

    def _append(self, instruction: Instruction) -> int:
        at = len(self._binders)
        if isinstance(instruction, Begin):
            self._append_begin([*instruction.backups, *self._memory.generator_backups])
        elif isinstance(instruction, Run) and instruction.kernels is not None:
            self._append_kernels(instruction, instruction.kernels)
        elif isinstance(instruction, Run):
            self._binders.append(partial(self._maker.run, instruction, at + 1))
        elif isinstance(instruction, Branch):
            self._binders.append(partial(self._maker.branch, instruction))
        elif isinstance(instruction, Store):
            self._binders.append(partial(self._bind_store, instruction, at + 1))
        else:
            self._layouts[at] = instruction.layout
            self._binders.append(partial(self._bind_finish, instruction.layout, at))
        return at

    def _append_begin(self, backups: list[Backup]) -> None:
        self._backups[len(self._binders)] = backups
        slow = []
        for backup in backups:
            if self._driver is not None and is_host(backup.cell):
                operands = [(backup.spare, 0), (backup.cell, 0)]
                self._driver.set(len(self._binders), Opcode.COPY, operands, backup.nbytes)
                self._binders.append(None)
            else:
                slow.append(backup)
        if slow or self._memory.loose:
            self._binders.append(partial(self._bind_begin, slow, len(self._binders) + 1))

    def _append_kernels(self, run: Run, kernels: list[Kernel]) -> None:
        at, end = len(self._binders), len(self._binders) + len(kernels) + 1

        def passed() -> None:
            assert self._driver is not None
            self._driver.skip(at)
            self._driver.skip(end)

        check = cache(partial(self._maker.check, run, at, end, passed))
        self._binders.append(lambda: check()[0])
        for kernel in kernels:
            self._launch(kernel, run.cells)
        self._binders.append(lambda: check()[1])

    def _launch(self, kernel: Kernel, cells: Cells) -> None:
        assert self._driver is not None
        self._driver.set_kernel(len(self._binders), kernel, [cells[b] for b in kernel.buffers])
        self._binders.append(None)

    def _link_natively(self, driver: Driver, at: int, instruction: Instruction) -> None:
        def operand(view: View, cells: Cells) -> tuple[Cell, int]:
            return cells[view.buffer], view.offset * view.dtype.itemsize

        if isinstance(instruction, Finish):
            driver.set(at, Opcode.FINISH, [], self._after(instruction.layout))
        elif isinstance(instruction, Store) and self._stores_natively:
            driver.set(at, Opcode.STORE, [operand(v, instruction.cells) for v in instruction.row])
        elif isinstance(instruction, Branch) and (flag := instruction.block.flag) is not None:
            children = (instruction.block.children.get(((), value)) for value in (False, True))
            targets = [
                MISS if child is None else self._maker.positions[child] for child in children
            ]
            if is_host(flag.buffer):
                driver.set(at, Opcode.BRANCH, [operand(flag, instruction.cells)], *targets)

    def _after(self, layout: Layout) -> int:
        return MISS if layout in self._leave_at else self._entries.get(layout, MISS)

    def _bind_begin(self, backups: list[Backup], following: int) -> Action:
        copies = [self._memory.copier(spare, cell, nbytes) for cell, spare, nbytes in backups]
        generators = self._memory.loose

        def action() -> int:
            for copy in copies:
                copy()
            self._loose_states = [generator.get_state() for generator in generators]
            return following

        return action

    def _bind_store(self, store: Store, following: int) -> Action:
        row = list(map(self._memory.resolver(store.cells), store.row))

        def action() -> int:
            self._table.write_tensors(self._machine.step, row)
            return following

        return action

    def _bind_finish(self, layout: Layout, at: int) -> Action:
        machine, entry = self._machine, self._after(layout)

        def action() -> int:
            machine.step += 1
            machine.finished, machine.entry = at, entry
            return DONE if machine.step == machine.stop else entry

        return action
