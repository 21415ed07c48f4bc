"""When to audit a replay, and what follows from an audit."""

from __future__ import annotations

import threading

from torch import Tensor

from torchrl_ext.fusion.audit import Audit, Finding, Footprint
from torchrl_ext.fusion.audit_times import AuditTimes
from torchrl_ext.fusion.builder import Builder
from torchrl_ext.fusion.errors import Unfusable
from torchrl_ext.fusion.ir.traces import Layout
from torchrl_ext.fusion.ir.tree import Tree
from torchrl_ext.fusion.runtime.checking import STRIKES
from torchrl_ext.fusion.state.tracker import Tracker


class SafetyNet:
    """The audits of one step.

    Attributes:
        batch: The number by which messages call the run under way.
        diverged: Whether one has found that earlier rows may be wrong.
    """

    def __init__(self, state: Tracker, builder: Builder, times: AuditTimes) -> None:
        self._times, self.diverged = times, False
        self.batch = 0
        self._state, self._builder = state, builder
        self._footprints: dict[tuple[Tree, int, Layout], Footprint] = {}
        self._suspicions = self._sound_batch = 0

    def is_due(self, tree: Tree, layout: Layout) -> bool:
        # An audit winds generators back, and a background thread shares them with the main one.
        background = threading.current_thread() is not threading.main_thread()
        if background and tree.generators:
            return False
        nbytes = self._footprint(tree, layout).nbytes
        # On a card, each audit waits for all the work that is queued.
        return bool(self._suspicions) or self._times.is_due(nbytes, not tree.accelerators)

    def begin(self, tree: Tree, layout: Layout, carry: list[Tensor]) -> Audit | None:
        """An audit of the next step, if one is due."""
        if not self.is_due(tree, layout):
            return None
        footprint = self._footprint(tree, layout)
        return Audit(self._state, tree, layout, footprint, carry, self._builder.options.exact)

    def _footprint(self, tree: Tree, layout: Layout) -> Footprint:
        assert self._state.snapshot is not None
        if (key := (tree, tree.version, layout)) not in self._footprints:
            self._footprints = {k: v for k, v in self._footprints.items() if k[:2] == key[:2]}
            self._footprints[key] = Footprint(tree, layout, self._state.snapshot.tensors)
        return self._footprints[key]

    def act_on(self, finding: Finding, interpreted: int) -> None:
        found = f"In batch {self.batch}, {finding.difference or finding.suspect}"
        found += f". All from batch {self._sound_batch} on may be affected"
        if finding.difference:
            self.diverged = True
            raise Unfusable(f"the step depends on something that tracing cannot see. {found}")
        # Rounding does not tip the same way in several steps in a row.
        suspect = finding.suspect and self._builder.compiled
        self._suspicions = self._suspicions + 1 if suspect else 0
        if self._suspicions == STRIKES:
            self._suspicions = 0
            self._builder.stop_compiling(f"generated code disagrees with Python. {found}")
        if not self._suspicions:
            self._times.audited(interpreted)
            self._sound_batch = self.batch
