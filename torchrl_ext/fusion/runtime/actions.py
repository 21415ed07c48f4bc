"""The instructions as Python carries them out. Each is bound to its memory when first reached."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import torch

from torchrl_ext.fusion.backends.base import DONE, MISS, Cursor, Kernel
from torchrl_ext.fusion.errors import Miscompiled
from torchrl_ext.fusion.ir.interpreter import bind_guard
from torchrl_ext.fusion.ir.ops import Op
from torchrl_ext.fusion.ir.tree import Block, Sizes
from torchrl_ext.fusion.passes.instructions import Branch, Run
from torchrl_ext.fusion.runtime.callbacks import Callbacks
from torchrl_ext.fusion.runtime.checking import FirstUseCheck
from torchrl_ext.fusion.runtime.journal import Journal
from torchrl_ext.fusion.runtime.launcher import Launcher
from torchrl_ext.fusion.runtime.memory import Memory

Action = Callable[[], int]  # Returns the position of the next instruction.


class Actions:
    """Makes the actions of one program, and holds what they share within a step.

    Args:
        memory: The program's memory.
        cursor: Where it stands.
        on_failure: Told why an accelerator's ops could not be captured; None captures nothing.

    Attributes:
        positions: The position of each block's first instruction, for the program to fill in.
        miscompiled: Set once some generated code has to be given up.
    """

    def __init__(
        self, memory: Memory, cursor: Cursor, on_failure: Callable[[str], None] | None
    ) -> None:
        self.miscompiled: Miscompiled | None = None
        self.positions: dict[Block, int] = {}
        self.callbacks = Callbacks(memory, cursor, self.positions)
        self.journal = Journal(cursor)
        self._memory, self._cursor, self._on_failure = memory, cursor, on_failure
        self._sizes: Sizes = ()
        self._graphs: dict[Run, Launcher] = {}
        self._checks: dict[Run, FirstUseCheck] = {}

    def run(self, run: Run, following: int) -> Action:
        """For a run of torch's own kernels."""
        generators = self._memory.generators
        varies = any(op in run.block.variants for op in run.ops)

        def for_sizes(sizes: Sizes) -> Action:
            ops = [run.block.variant(op, sizes) for op in run.ops]
            if any(view.buffer in run.journaled for op in ops for view in op.writes):
                calls = [call for op in ops for call in self._bind_journaled(run, op)]
            elif varies:
                calls = self.bind(run, run.backend.fuse(ops, set()))
            else:
                calls = [self._launcher(run)]
            if any(op.rng in generators.mirrored for op in ops):
                calls = [generators.push, *calls, generators.pull]

            def action() -> int:
                for call in calls:
                    call()
                return following

            return action

        return self._by_sizes(for_sizes) if varies else for_sizes(())

    def generated_run(self, run: Run, following: int, on_pass: Callable[[], None]) -> Action:
        """For a run of generated kernels. `on_pass` is called once they have agreed with torch."""
        launch = self._launcher(run)

        def action() -> int:
            was_checked = launch.checked
            launch()
            if not was_checked:
                if launch.failure is not None:  # Its results were torch's, so the step can end.
                    self.miscompiled = self.miscompiled or launch.failure
                    self._cursor.stop = self._cursor.step + 1
                elif launch.checked:
                    on_pass()
            return following

        return action

    def branch(self, branch: Branch) -> Action:
        block, guard = branch.block, branch.guard

        def for_sizes(sizes: Sizes) -> Action:
            op = block.variant(guard.op, sizes)
            if guard.kind == "callback":
                return self.callbacks.bind(block, op, sizes)
            read = bind_guard(guard, op, self._memory.resolver(block))

            def action() -> int:
                outcome = read()
                if guard.sizes:
                    self._sizes = (*sizes, outcome)
                following = block.branch(sizes, outcome)
                return MISS if following is None else self.positions[following]

            return action

        return self._by_sizes(for_sizes) if block.sized else for_sizes(())

    def finish(self, at: int, entry: int) -> Action:
        """For the end of a step, at position `at`. The next step begins at `entry`."""
        cursor = self._cursor

        def action() -> int:
            cursor.step += 1
            cursor.finished, cursor.entry = at, entry
            return DONE if cursor.step == cursor.stop else entry

        return action

    def bind(self, run: Run, kernels: Sequence[Kernel]) -> list[Callable[[], object]]:
        tensor = self._memory.resolver(run.block)
        return [run.backend.bind(kernel, tensor) for kernel in kernels]

    def forget(self, devices: set[torch.device]) -> None:
        """Drop what is bound to the memory of these devices. Other device graphs are kept."""
        self._graphs = {
            run: launch for run, launch in self._graphs.items() if run.accelerator not in devices
        }

    def _bind_journaled(self, run: Run, op: Op) -> list[Callable[[], object]]:
        tensor = self._memory.resolver(run.block)
        targets = [view for view in op.writes if view.buffer in run.journaled]
        saves = [self.journal.bind(op, view, tensor) for view in targets]
        return [*saves, *self.bind(run, run.backend.fuse([op], set()))]

    def _launcher(self, run: Run) -> Launcher:
        launch = self._graphs.get(run) or Launcher(
            [run], self._memory, self._checks, self._on_failure
        )
        if run.accelerator is not None:
            self._graphs[run] = launch
        return launch

    def _by_sizes(self, make: Callable[[Sizes], Action]) -> Action:
        """An action that is made anew for each outcome of the size guards before it."""
        action_for = functools.cache(make)
        return lambda: action_for(self._sizes)()
