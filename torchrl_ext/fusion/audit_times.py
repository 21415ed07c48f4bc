"""When the next audit is due. Audits take a fixed share of the time, after a few early ones."""

from __future__ import annotations

from torchrl_ext.fusion import costs

SHARE = 0.015  # The garbage collection that audits set off takes over half as much again.
FIRST_GAP = 32  # Steps. The gap grows from there, until the audits take only their share.
EARLY_BYTES = 16 << 20  # With more state than this, they take only their share from the start.
EARLY_COST = 300_000.0  # Likewise if each takes longer than this.


class AuditTimes:
    """Those of one step.

    Args:
        walks: What an audit costs, in walks through the step's objects.
        growth: The factor by which the gaps between the early audits grow.
    """

    def __init__(self, walks: int = 2, growth: int = 2) -> None:
        self._walks, self._growth = walks, growth
        self._cost = self._ops = self._replayed = 0.0
        self._steps, self._gap = 0, FIRST_GAP

    def traced(self, plain: float, ops: int, objects: int) -> None:
        self._cost = 9 * costs.RUN + 4 * plain + self._walks * costs.WALK * objects
        self._ops = ops

    def replayed(self, steps: int, cost: float) -> None:
        self._steps += steps
        self._replayed += cost

    def steps_left(self, cost: float, nbytes: int, early: bool) -> float:
        """How many more replays of this cost each may come first.

        Args:
            cost: Of one.
            nbytes: Those of the state.
            early: Also allow audits at growing gaps.
        """
        audit = self._cost + 4 * nbytes / costs.BYTES
        left = (audit / SHARE - self._replayed) / cost
        if early and nbytes <= EARLY_BYTES and audit <= EARLY_COST:
            return min(left, self._gap - self._steps)
        return left

    def is_due(self, nbytes: int, early: bool) -> bool:
        return self.steps_left(1.0, nbytes, early) <= 0

    def audited(self, interpreted: int, of_new_trace: bool = False) -> None:
        """An audit that has also run the traces so many times puts the next one off to match."""
        self._replayed = -interpreted * self._ops * costs.JITTERED_OP / SHARE
        self._steps = 0
        self._gap *= 1 if of_new_trace else self._growth
