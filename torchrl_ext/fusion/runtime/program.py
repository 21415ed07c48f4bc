"""Runs a schedule, step after step, until the output is full or a guard has a new outcome."""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import partial
from typing import NamedTuple, cast

import torch
from tensordict import TensorDictBase
from torch import Tensor, device

from torchrl_ext.fusion.backends.base import DONE, MISS, Address, Backend, Cursor, Driver
from torchrl_ext.fusion.errors import KernelFault
from torchrl_ext.fusion.ir.interpreter import as_bytes
from torchrl_ext.fusion.ir.ops import View, on_cpu
from torchrl_ext.fusion.ir.traces import Layout
from torchrl_ext.fusion.ir.tree import Block
from torchrl_ext.fusion.passes.instructions import (
    Backup,
    Begin,
    Branch,
    Finish,
    Instruction,
    MemoryPlan,
    Run,
    Schedule,
    Store,
)
from torchrl_ext.fusion.runtime.actions import Action, Actions
from torchrl_ext.fusion.runtime.callbacks import CallbackError
from torchrl_ext.fusion.runtime.memory import NOTHING_LENT, Lent, Memory
from torchrl_ext.fusion.runtime.outputs import OutputBuffer
from torchrl_ext.fusion.runtime.shared import Shared
from torchrl_ext.fusion.state.snapshot import Snapshot
from torchrl_ext.fusion.trace.callbacks import RecordedCall
from torchrl_ext.fusion.trace.host_kernels import is_kernel


class Stop(NamedTuple):
    """Where a run stopped. Unless there is an error, the state is that from before `step`.

    Attributes:
        step: The first step that was not completed.
        calls: The callbacks that this step has made already, and must not make again.
        glances: How often all objects have been looked at, after a callback that might change one.
    """

    step: int
    carry: TensorDictBase
    layout: Layout
    calls: list[RecordedCall]
    error: BaseException | None
    glances: int = 0


def load(schedule: Schedule) -> tuple[Driver | None, Backend | None]:
    """Have each back end compile its kernels. Returns any driver, and whose it is."""
    drivers = [(backend.load(schedule.kernels(backend)), backend) for backend in schedule.backends]
    return next(((driver, owner) for driver, owner in drivers if driver), (None, None))


class Program:
    """A schedule made ready to run, with its branches taken by the host.

    Each instruction has a position. If a back end has a driver, that runs the instructions that
    it can and returns at the others, which are actions in Python. Otherwise all are actions.

    Args:
        plan: The schedule and its memory.
        storing_device: That of the output buffers which it will fill.
        on_failure: Told why an accelerator's ops could not be captured; None captures nothing.
        leave_at: Layouts at which to stop, because another program takes them.
        in_place: See `StateCopies`.
        in_reach: See `Shared`.

    Attributes:
        last_failure: The last error that made it hand a step back to Python.
    """

    def __init__(
        self,
        plan: MemoryPlan,
        storing_device: device | None = None,
        on_failure: Callable[[str], None] | None = None,
        leave_at: Collection[Layout] = (),
        in_place: Collection[int] = (),
        in_reach: Collection[int] = (),
    ) -> None:
        self.last_failure: str | None = None
        self._plan, self.tree, self._leave_at = plan, plan.schedule.tree, leave_at
        self._driver, self._driven = load(plan.schedule)
        self._cursor = Cursor() if self._driver is None else self._driver.cursor
        mirror = any(backend.mirrors_generators for backend in plan.schedule.backends)
        self.memory = Memory(plan, mirror, in_place)
        self._actions = Actions(self.memory, self._cursor, on_failure)
        used = [each.name for each in plan.used if each.kind == "external"]
        self._actions.callbacks.shared = Shared(cast(list[int], used), in_reach)
        self._driver_stores = all(
            on_cpu(view.buffer) and storing_device in (None, view.buffer.device)
            for body in plan.schedule.bodies.values()
            for store in body
            if isinstance(store, Store)
            for view in store.row
        )
        # For each position, what makes its action; None where only the driver has one.
        self._binders: list[Callable[[], Action] | None] = [None]  # The first stands for MISS.
        self._bound: dict[int, Action] = {}
        self._prologue: list[Callable[[], object]] = []
        hoisted = ((run, [k for k in run.kernels if k.invariant]) for run in plan.schedule.runs())
        self._invariant = [(run, kernels) for run, kernels in hoisted if kernels]
        self._entries: dict[Layout, int] = {}
        self._backups: dict[int, list[Backup]] = {}  # By the position at which a step begins.
        self._layouts: dict[int, Layout] = {}  # After the step that ends at each position.
        self._generator_states: list[Tensor] = []  # Of the unmirrored ones, before this step.
        bodies = plan.schedule.bodies.values()
        guards = (x.guard for body in bodies for x in body if isinstance(x, Branch))
        callbacks = (x.op.target for x in guards if x.kind == "callback")
        self._has_only_kernels, self._calls_natively = all(map(is_kernel, callbacks)), False
        self._assemble()

    def run(
        self,
        layout: Layout,
        carry: list[Tensor],
        snapshot: Snapshot,
        output: OutputBuffer,
        start: int,
        lent: Lent = NOTHING_LENT,
        once: bool = False,
    ) -> Stop:
        """Fill the output from row `start`, or `once` only that row.

        The user's objects are up to date again afterwards.
        """
        cursor, memory = self._cursor, self.memory
        cursor.step, cursor.stop = start, start + 1 if once else output.steps
        cursor.entry, cursor.finished = self._entries[layout], 0
        self.prepare(snapshot, layout, output, lent)
        memory.binding(layout).copy_in(carry, snapshot)
        memory.generators.pull()
        error: BaseException | None = None
        try:
            self._loop()
        except CallbackError as caught:
            error = caught.__cause__
        except (KeyboardInterrupt, SystemExit) as caught:
            error = caught
        except KernelFault:
            pass
        except Exception as caught:
            # If the step is at fault, running it plainly raises again, with the user's traceback.
            self.last_failure = repr(caught)
        calls = self._actions.callbacks.take_calls(undo=error is None)
        if self._calls_natively:  # Some have left no record, so all are made again.
            calls = []
        if cursor.step < cursor.stop and error is None:
            self._take_back()
        error = error or self._actions.miscompiled
        self._actions.journal.clear()
        memory.generators.push()
        if self._driver is not None:
            self._driver.flush()
        # A program that is replaced lives on in cycles, and must not hold a batch.
        del self._output
        layout = self._layouts.get(cursor.finished, layout)
        data = memory.binding(layout).copy_out(snapshot, cursor.step > start)
        return Stop(cursor.step, data, layout, calls, error, self._actions.callbacks.shared.glances)

    def entry(self, layout: Layout) -> int | None:
        return self._entries.get(layout)

    def step_once(self, entry: int) -> Layout | None:
        """One step with no callback, after `prepare`. Gives its last layout, or takes it back."""
        cursor, generators = self._cursor, self.memory.generators
        if self._actions.miscompiled is not None:
            return None
        cursor.step, cursor.stop, cursor.entry = 0, 1, entry
        if generators.mirrored:
            generators.pull()
        try:
            self._loop()
        except Exception as error:  # `run` meets it again.
            self.last_failure = repr(error)
        if not cursor.step:
            self._take_back()
        self._actions.journal.clear()
        if generators.mirrored:
            generators.push()
        return self._layouts[cursor.finished] if cursor.step else None

    def row(self, output: OutputBuffer) -> list[Tensor]:
        """Where `step_once` leaves each entry of its row."""
        return [column[0] for column in output.columns]

    def stop_soon(self) -> bool:
        """Make the run end with this step, unless it is waiting for a callback."""
        self._cursor.stop = min(self._cursor.stop, self._cursor.step + 1)
        return not self._actions.callbacks.calling

    def last_calls(self) -> list[RecordedCall]:
        return self._actions.callbacks.last_calls()

    def _loop(self) -> None:
        at, bound = self._cursor.entry, self._bound
        native = None if self._driver is None else self._driver.run
        for launch in self._prologue:
            launch()
        while True:
            if native is not None:
                at = native(at)
            if at <= MISS:  # Or DONE, or FAULT.
                return
            if at not in bound:
                binder = self._binders[at]
                assert binder is not None
                bound[at] = binder()
            if (at := bound[at]()) == DONE:
                return

    def prepare(
        self, snapshot: Snapshot, layout: Layout, output: OutputBuffer, lent: Lent = NOTHING_LENT
    ) -> None:
        """Bind it to the present state and to an output."""
        self._output = output
        if (moved := self.memory.attach(snapshot, layout, lent)) is not None:
            self._actions.forget(moved)
            self._bound = {}
            self._prologue = [
                launch
                for run, kernels in self._invariant
                for launch in self._actions.bind(run, kernels)
            ]
            if self._driver is not None:
                self._driver.link(len(self._binders), self.memory.pointer)
        if self._driver is not None:
            assert output.spec is not None
            columns = output.columns if self._driver_stores else []
            self._driver.begin(columns, output.spec.batch_size.numel(), output.steps)
            snapshot.objects.scan = self._driver.scan
        if self.tree.has_callbacks:
            self._actions.callbacks.shared.watch(snapshot, self.tree.rebound)

    def _take_back(self) -> None:
        """Undo what the unfinished step has written, so that Python can run it from its start."""
        if self._cursor.entry != MISS:
            self._actions.journal.take_back()
            for backup in self._backups[self._cursor.entry]:
                self.memory.restore(backup)
            generators = self.memory.generators.unmirrored
            for generator, state in zip(generators, self._generator_states, strict=True):
                generator.set_state(state)

    def _assemble(self) -> None:
        """Lay the instructions out. Jumps are filled in once every position is known."""
        schedule, placed = self._plan.schedule, []
        for layout, root in self.tree.roots.items():
            self._entries[layout] = self._append(schedule.begins[layout])
            for block in root.walk():
                self._actions.positions[block] = len(self._binders)
                placed += [(self._append(each), each) for each in schedule.bodies[block]]
        if self._driver is not None:
            for at, instruction in placed:
                self._give_to_driver(self._driver, at, instruction)

    def _append(self, instruction: Instruction) -> int:
        at, actions = len(self._binders), self._actions
        match instruction:
            case Begin():
                self._append_begin([*instruction.backups, *self.memory.generator_backups])
            case Run() if instruction.backend.generates_code:
                self._append_generated(instruction)
            case Run():
                self._binders.append(partial(actions.run, instruction, at + 1))
            case Branch():
                self._binders.append(partial(self._bind_branch, instruction, at))
            case Store():
                self._binders.append(partial(self._bind_store, instruction, at + 1))
            case Finish():
                self._layouts[at] = instruction.layout
                self._binders.append(lambda: actions.finish(at, self._entry(self._layouts[at])))
        return at

    def _append_begin(self, backups: list[Backup]) -> None:
        self._backups[len(self._binders)] = backups
        slow = []
        for backup in backups:
            if self._driver is not None and on_cpu(backup.original):
                ends = (backup.spare, 0), (backup.original, 0)
                self._driver.add_copy(len(self._binders), *ends, backup.nbytes)
                self._binders.append(None)
            else:
                slow.append(backup)
        if slow or self.memory.generators.unmirrored:
            self._binders.append(partial(self._bind_begin, slow, len(self._binders) + 1))

    def _append_generated(self, run: Run) -> None:
        """An action that runs and checks the kernels. Once they pass, any driver takes over."""
        driver, at = self._driver if run.backend is self._driven else None, len(self._binders)
        kernels = [] if driver is None else [k for k in run.kernels if not k.invariant]
        following = at + 1 + len(kernels)
        on_pass = (lambda: None) if driver is None else partial(driver.skip, at)
        self._binders.append(partial(self._actions.generated_run, run, following, on_pass))
        for kernel in kernels:
            assert driver is not None
            driver.add_kernel(len(self._binders), kernel, partial(self._address_of, run.block))
            self._binders.append(None)

    def _give_to_driver(self, driver: Driver, at: int, instruction: Instruction) -> None:
        if isinstance(instruction, Finish):
            driver.add_finish(at, self._entry(instruction.layout))
        elif isinstance(instruction, Store) and self._driver_stores:
            driver.add_store(at, [self._address_of(instruction.block, v) for v in instruction.row])
        elif isinstance(instruction, Branch):
            block, positions = instruction.block, self._actions.positions
            if block.flag is not None and on_cpu(block.flag.buffer):
                branches = (block.branch((), value) for value in (False, True))
                targets = [MISS if branch is None else positions[branch] for branch in branches]
                driver.add_branch(at, self._address_of(block, block.flag), *targets)

    def _address_of(self, block: Block, view: View) -> Address:
        return self._plan.allocations[block][view.buffer], view.byte_offset

    def _entry(self, layout: Layout) -> int:
        """Where the step after one that ends in this layout begins."""
        return MISS if layout in self._leave_at else self._entries.get(layout, MISS)

    def _bind_begin(self, backups: list[Backup], following: int) -> Action:
        storage = self.memory.storage
        spares = [as_bytes(storage(backup.spare), backup.nbytes) for backup in backups]
        originals = [as_bytes(storage(backup.original), backup.nbytes) for backup in backups]
        groups = [
            ([s for s in spares if s.device == at], [o for o in originals if o.device == at])
            for at in {backup.original.device for backup in backups}
        ]
        generators = self.memory.generators.unmirrored

        def action() -> int:
            for group in groups:  # One launch for each device.
                torch._foreach_copy_(*group)
            self._generator_states = [generator.get_state() for generator in generators]
            return following

        return action

    def _bind_branch(self, branch: Branch, at: int) -> Action:
        action = self._actions.branch(branch)
        native = self._actions.callbacks.native.pop(branch.block, None)
        if (
            native
            and self._driver is not None
            and self._has_only_kernels
            and not branch.block.sized
        ):
            self._driver.call_natively(at, *native)
            self._calls_natively = True
        return action

    def _bind_store(self, store: Store, following: int) -> Action:
        row = list(map(self.memory.resolver(store.block), store.row))

        def action() -> int:
            self._output.write_tensors(self._cursor.step, row)
            return following

        return action
