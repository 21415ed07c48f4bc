"""What tracing and replaying cost beside plain Python.

All figures are estimates from counts, in microseconds of an ordinary core. No clock is read, so
that runs reproduce. The work inside torch's kernels is the same on every path, and is left out.
"""

from __future__ import annotations

from collections import deque

from torchrl_ext.fusion.errors import Unfusable
from torchrl_ext.fusion.ir.ops import Guard, Op
from torchrl_ext.fusion.ir.traces import Trace
from torchrl_ext.fusion.passes.scheduling import FREE_BACKUP_BYTES

EVENT = 0.12  # A call or a return in a step, as `Watch` counts them.
TRACING = 40  # A traced step takes as long as this many plain ones.
WALK, GLANCE = 5.0, 0.1  # For each object: to take a snapshot, and to see that it is untouched.
RUN = 300  # To start and end a replay.
OP, COMPILED_OP, CALLBACK = 4.0, 0.05, 20
JITTERED_OP = 300  # In a rerun that measures the noise of rounding.
BYTES = 10_000  # That are copied in a microsecond.

# A path is left after this many runs in a row that cost more than Python, by this factor.
LOSING_RUNS, MARGIN = 4, 1.25
# It is also left if it has not repaid this many traces, and a new one comes every few steps.
TRIAL_TRACES, TRIAL_STEPS, RECENT_TRACES = 36, 4, 16
MAX_UNPAID_TRACES = 256
INVESTMENT = 0.05  # Of a run whose length is known, this share may go into further traces.

AUDIT_SHARE = 0.015  # The garbage collection that audits set off takes over half as much again.
FIRST_AUDIT = 32  # Steps. The gap doubles from there, until the audits take only their share.
EARLY_AUDIT_BYTES = (
    16 << 20
)  # With more state than this, they take only their share from the start.


class Costs:
    """The account of one step.

    Args:
        audit_walks: What an audit costs, in walks through the step's objects.
        audit_growth: The factor by which the gaps between the early audits grow.

    Attributes:
        enforced: Whether to refuse a step whose replay does not pay.
        steps_ahead: How many more steps there will be, if that is known.
    """

    def __init__(self, audit_walks: int = 2, audit_growth: int = 2) -> None:
        self._audit_walks, self._audit_growth = audit_walks, audit_growth
        self.enforced = False
        self.steps_ahead = 0.0
        self._python = self._ops = self._callbacks = self._written = self._objects = 0.0
        self._fewest_callbacks = 0.0
        self._unpaid, self._losing, self._steps = 0.0, 0, 0
        self._traced_at: deque[int] = deque(maxlen=RECENT_TRACES)
        self._since_audit, self._steps_since_audit, self._audit_gap = 0.0, 0, FIRST_AUDIT

    def traced(self, trace: Trace, events: int, objects: int) -> None:
        """Count a trace, with the events of its `Watch` and the objects of its snapshot."""
        python = EVENT * events  # The least counts, as the first steps also fill caches.
        self._python = min(self._python or python, python)
        self._ops = sum(isinstance(node, Op) for node in trace.nodes)
        guards = [node for node in trace.nodes if isinstance(node, Guard)]
        self._callbacks = sum(guard.kind == "callback" for guard in guards)
        fewest = self._fewest_callbacks if self._traced_at else self._callbacks
        self._fewest_callbacks = min(fewest, self._callbacks)
        ops = (node for node in trace.nodes if isinstance(node, Op))
        written = {view.buffer for op in ops for view in op.writes}
        sizes = dict(zip((v.buffer for v in trace.layout.slots), trace.layout.nbytes, strict=True))
        self._written = sum(min(sizes.get(buffer, 0), FREE_BACKUP_BYTES) for buffer in written)
        self._objects = objects
        self._unpaid += 1
        self._steps += 1
        self._traced_at.append(self._steps)
        unpaid = self._unpaid - INVESTMENT * self.steps_ahead / TRACING
        frequent = self._steps - self._traced_at[0] < TRIAL_STEPS * RECENT_TRACES
        if self.enforced and unpaid > (TRIAL_TRACES if frequent else MAX_UNPAID_TRACES):
            sized = [guard.op.where for guard in guards if guard.sizes]
            cause = f"{sized[-1]} keeps giving new sizes" if sized else "the step keeps changing"
            raise Unfusable(f"{cause}, and tracing them costs more than it saves")

    def replayed(self, steps: int, compiled: bool, walked: int, shared: int) -> None:
        """Count the steps that end a run.

        Args:
            steps: How many it replayed.
            compiled: Whether as generated code.
            walked: The objects that snapshots visited for it.
            shared: The objects that are looked at after each callback.
        """
        looking = WALK * walked + GLANCE * self._objects
        watching = looking + GLANCE * steps * self._callbacks * shared
        cost = RUN + watching + self.replayed_part(steps, compiled)
        self._since_audit += RUN + looking
        # TorchRL's own loop has about the same cost for each batch.
        self._losing = self._losing + 1 if cost > MARGIN * (RUN + steps * self._python) else 0
        if self.enforced and self._losing >= LOSING_RUNS:
            what = "watching its Python objects" if watching > cost / 2 else "replaying it"
            raise Unfusable(f"{what} costs more than running the step in Python")

    def replayed_part(self, steps: int, compiled: bool) -> float:
        """Count some steps of a run, and return their cost."""
        graph = self._ops * (COMPILED_OP if compiled else OP) + self._written / BYTES
        cost = steps * (graph + self._callbacks * CALLBACK)
        saved = max(0.0, steps * self._python - cost)
        self._unpaid = max(0.0, self._unpaid - saved / (TRACING * self._python))
        self._steps += steps
        self._steps_since_audit += steps
        # Audits are paid from the least that a step costs: few steps reset, and some go unwatched.
        self._since_audit += steps * (graph + self._fewest_callbacks * CALLBACK)
        return cost

    def audit_is_due(self, nbytes: int, early: bool) -> bool:
        """`nbytes` are those of the state. `early` also allows audits at doubling gaps."""
        cost = (
            3 * RUN
            + 4 * self._python
            + self._audit_walks * WALK * self._objects
            + 4 * nbytes / BYTES
        )
        return self._since_audit * AUDIT_SHARE >= cost or (
            early and nbytes <= EARLY_AUDIT_BYTES and self._steps_since_audit >= self._audit_gap
        )

    def audited(self, interpreted: int, of_new_trace: bool = False) -> None:
        """An audit that has also run the traces so many times puts the next one off to match."""
        self._since_audit = -interpreted * self._ops * JITTERED_OP / AUDIT_SHARE
        self._steps_since_audit = 0
        self._audit_gap *= 1 if of_new_trace else self._audit_growth
