"""One step at a time, with all that does not change from run to run done beforehand."""

from __future__ import annotations

import os

import torch
from torch import Tensor

from torchrl_ext.fusion.ir.traces import Layout
from torchrl_ext.fusion.ir.tree import Tree
from torchrl_ext.fusion.runtime.device_graph import DeviceGraphProgram
from torchrl_ext.fusion.runtime.outputs import OutputBuffer
from torchrl_ext.fusion.runtime.program import Program
from torchrl_ext.fusion.state.snapshot import Snapshot


class SingleSteps:
    """For a program with no carry and no callback.

    Attributes:
        row: The tensors of the last step's row, by name. The next step overwrites them.
    """

    def __init__(self, program: Program | DeviceGraphProgram, tree: Tree) -> None:
        self.program, self._output = program, OutputBuffer(1)
        self._output.takes(tree.row_spec)
        names = (name for name, _ in tree.row_spec.entries)
        self.row: dict[str, Tensor] = dict(zip(names, program.row(self._output), strict=True))
        self._has_copies = bool(tree.accelerators)
        self._copies_in = self._has_copies or bool(tree.rebound)
        self._layout: Layout | None = None
        self._pid = 0

    def attach(self) -> None:
        """Call this after the program has run in any other way, or the state has moved."""
        self._layout = None

    def run(self, layout: Layout, snapshot: Snapshot) -> Layout | None:
        """Make a step, and give the layout that it ends in. With None, nothing has happened.

        The new values of the rebound slots are still in the program's memory.
        """
        program = self.program
        if layout is not self._layout or (self._pid and self._pid != os.getpid()):
            if (entry := program.entry(layout)) is None:
                return None
            program.prepare(snapshot, layout, self._output)
            self._layout, self._entry = layout, entry
            self._binding = program.memory.binding(layout)
            self._pid = os.getpid() if torch.get_num_threads() > 1 else 0  # A fork has no pool.
        if self._copies_in:
            self._binding.copy_in([], snapshot)
        ended_in = program.step_once(self._entry)
        if self._has_copies and ended_in is not None:
            program.memory.transfers(ended_in).after_run()
        return ended_in

    def renew_slots(self, layout: Layout, snapshot: Snapshot) -> None:
        """Give the rebound slots new tensors, after a step that has ended in this layout."""
        self.program.memory.binding(layout).renew_slots(snapshot)

    def sources(self, layout: Layout) -> dict[int, Tensor] | None:
        """As `StateBinding.sources`."""
        return self.program.memory.binding(layout).sources()
