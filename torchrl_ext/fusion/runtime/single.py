"""One step at a time, with all that does not change from run to run done beforehand."""

from __future__ import annotations

import os

import torch
from torch import Tensor

from torchrl_ext.fusion.ir.traces import Layout
from torchrl_ext.fusion.runtime.gradients import UnseenGradients
from torchrl_ext.fusion.runtime.outputs import OutputBuffer
from torchrl_ext.fusion.runtime.program import Program
from torchrl_ext.fusion.state.snapshot import Snapshot

MAX_MISSES = 3  # Somebody keeps the gradients, so it is not worth counting who.


class SingleSteps:
    """For a program on the CPU with no carry and no callback.

    Attributes:
        row: The tensors of the last step's row, by name. The next step overwrites them.
    """

    def __init__(self, program: Program) -> None:
        self.program, self._output = program, OutputBuffer(1)
        self._output.takes(spec := program.tree.row_spec)
        names = (name for name, _ in spec.entries)
        self.row: dict[str, Tensor] = {
            name: column[0] for name, column in zip(names, self._output.columns, strict=True)
        }
        self._rebinds = bool(program.tree.rebound)
        self._layout: Layout | None = None
        self._gradients: UnseenGradients | None = None
        self._may_reuse, self._misses, self._pid = False, 0, 0

    def attach(self, may_reuse: bool) -> None:
        """Call this after the program has run in any other way, or the state has moved.

        Args:
            may_reuse: Whether steps rebind gradients alone, and the caller needs no old ones.
        """
        self._may_reuse, self._misses, self._gradients = may_reuse, 0, None
        self._layout = None

    def run(self, layout: Layout, snapshot: Snapshot) -> tuple[Layout, list[Tensor]] | None:
        """Make a step. With None, nothing has happened.

        Returns:
            The layout that it ends in, and the tensors that the slots had before.
        """
        program = self.program
        if layout is not self._layout or (self._pid and self._pid != os.getpid()):
            if (entry := program.entry(layout)) is None:
                return None
            program.prepare(snapshot, layout, self._output)
            self._layout, self._entry, self._gradients = layout, entry, None
            self._pid = os.getpid() if torch.get_num_threads() > 1 else 0  # A fork has no pool.
            self._binding = program.memory.binding(layout)
        if self._rebinds:
            self._binding.copy_in([], snapshot)
        if (ended := program.step_once(self._entry)) is None:
            return None
        if not self._rebinds:
            return ended, snapshot.tensors
        stays = ended is layout or ended == layout
        if stays and self._gradients is not None and self._gradients.are_unseen():
            self._gradients.overwrite()
            return ended, snapshot.tensors
        former, self._gradients = snapshot.tensors.copy(), None
        (binding := program.memory.binding(ended)).renew_slots(snapshot)
        self._misses += 1
        if stays and self._may_reuse and self._misses <= MAX_MISSES:
            sources = binding.whole_slots()
            self._gradients = UnseenGradients(snapshot, sources) if sources else None
        return ended, former
