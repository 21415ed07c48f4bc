"""Tells the ledger what a loop's traces and runs cost, and gives up when that says so."""

from __future__ import annotations

from torchrl_ext.fusion import costs
from torchrl_ext.fusion.audit_times import AuditTimes
from torchrl_ext.fusion.builder import Builder
from torchrl_ext.fusion.errors import OverBudget, Unfusable
from torchrl_ext.fusion.ir.ops import Guard
from torchrl_ext.fusion.ir.traces import Trace
from torchrl_ext.fusion.ir.tree import Tree
from torchrl_ext.fusion.ledger import FIRST_TRACES, Ledger
from torchrl_ext.fusion.options import Options
from torchrl_ext.fusion.state.snapshot import Snapshot
from torchrl_ext.fusion.state.tracker import Tracker
from torchrl_ext.fusion.trace.work import Work

MAX_DEBT = 250_000.0  # Microseconds. It is high, as a path that is left is left for good.
MAX_MISSES = 16  # Steps in a row that no trace holds for, and for which none can be paid.
# Each of a simulator's size guards multiplies the traces that it needs.
MAX_SIZE_GUARDS = 8
LARGE_TRACE = 400_000.0  # Microseconds.


class LoopAccount:
    """That of one `FusedLoop`. Its first traces are free: the user or the length has asked for it.

    Attributes:
        audit_times: When audits are due.
        last_change: What has last made the traces useless.
        is_useful: Whether the last trace has added a path to traces that still hold.
    """

    def __init__(self, options: Options, ledger: Ledger, builder: Builder, state: Tracker) -> None:
        self.audit_times = AuditTimes()
        self.last_change: str | None = None
        self.is_useful = True
        self._options, self._ledger, self._builder, self._state = options, ledger, builder, state
        self._traces = self._walked = self._steps = self._missed = self._misses_in_a_row = 0
        self._trace_cost = self._replaying = self._watching = 0.0
        self._callbacks: int | None = None  # In the step that has the fewest.
        self._changed_at = 0
        self._cause = "the step keeps changing"  # Of the last trace.

    @property
    def must_weigh(self) -> bool:
        """Whether a plain step has to show first that the run is long enough."""
        return self._ledger.must_weigh and not self._options.owned and self._builder.work is None

    @property
    def first_traces(self) -> int:
        """How many are free. A step that leaves its resets to Python needs only two."""
        return 2 if self._options.holds_simulator else FIRST_TRACES

    def may_trace(self, tree: Tree) -> bool:
        """Whether a step that no trace holds for is to be traced, and not just run.

        Raises:
            OverBudget: There is no trace to replay meanwhile.
        """
        is_free = self._traces < FIRST_TRACES or (self._options.owned and self.is_useful)
        budget = self._ledger.budget(self._builder.plain_cost)
        if is_free or self._trace_cost + costs.building(tree) <= budget:
            return True
        self._misses_in_a_row += 1
        if tree.traces < 2 or self._options.owned or self._misses_in_a_row > MAX_MISSES:
            raise self._over_budget()
        self._missed += 1
        return False

    def traced(self, work: Work, objects: int) -> None:
        self._traces += 1
        self._trace_cost = costs.trace(work) + 3 * costs.WALK * objects
        if self._traces > FIRST_TRACES:
            self._ledger.spend(self._trace_cost)
        elif self._traces == 1 and not self._options.owned:
            self._ledger.weigh_first_traces(work, self._trace_cost)
        self.audit_times.traced(costs.plain(work), work.ops, objects)
        self.excuse_walks()

    def added(self, trace: Trace, is_novel: bool, fork: Guard | None) -> None:
        guards = [node for node in trace.nodes if isinstance(node, Guard)]
        callbacks = sum(guard.kind == "callback" for guard in guards)
        self._callbacks = callbacks if self._callbacks is None else min(self._callbacks, callbacks)
        self.is_useful = is_novel
        if not is_novel:
            failure = self._builder.last_failure or "values out of range"
            self._cause = f"its graph keeps failing with {failure}"
        elif fork is not None:
            self._cause = f"{fork.op.where} keeps giving new {'sizes' if fork.sizes else 'values'}"
        self.excuse_walks()
        if self._options.holds_simulator:
            sized = [guard for guard in guards if guard.sizes]
            if len(sized) > MAX_SIZE_GUARDS:
                raise Unfusable(f"{sized[0].op.where} and other lines give sizes that may all vary")
            if fork is not None and self._traces <= 2 and self._trace_cost > LARGE_TRACE:
                raise self._over_budget()

    def discarded(self, cause: str) -> None:
        self._cause, self.is_useful = f"{cause} keeps changing", False
        self.last_change = cause
        self._ledger.spend(self._trace_cost)  # Finding out takes walks, a plain step and checks.
        self.excuse_walks()

    def simulator_changed(self, path: str) -> None:
        """Each reset may do so again, as where it picks another object as the goal.

        Raises:
            OverBudget: The traces have not been repaid since the last time.
        """
        now = self._ledger.steps + self._steps
        saved, self._changed_at = (now - self._changed_at) * self._builder.plain_cost, now
        if self._traces and saved < FIRST_TRACES * self._trace_cost:
            self.discarded(path)
            raise self._over_budget()

    def excuse_walks(self) -> None:
        """Those so far belong to a trace or an audit, and not to the steady state."""
        self._walked = self._state.walked

    def ran_plainly(self) -> None:
        self._steps += 1
        self._replaying += self._builder.plain_cost
        if self._missed:  # A miss counts double, so that a path which mostly misses is left.
            self._replaying += self._builder.plain_cost
            self.end_run()

    def replayed(self, steps: int, glances: int, snapshot: Snapshot) -> None:
        if steps:
            self._misses_in_a_row = 0
        callbacks = steps * (self._callbacks or 0)
        replaying = costs.RUN + steps * self._builder.step_cost + costs.CALLBACK * callbacks
        glance = costs.GLANCE * len(snapshot.objects)
        self._steps += steps
        self._replaying += replaying
        self._watching += (1 + glances) * glance
        self.audit_times.replayed(steps, replaying + glance)

    def end_run(self) -> None:
        """Raise `Unfusable` if Python would be faster."""
        watching = self._watching + costs.WALK * (self._state.walked - self._walked)
        cost, missed = self._replaying + watching, self._missed
        self._ledger.steps += self._steps
        if self._steps:  # TorchRL's own loop has about the same cost for each batch.
            self._ledger.ran(self._steps, cost, costs.RUN + self._steps * self._builder.plain_cost)
        self._steps = self._missed = 0
        self._replaying = self._watching = 0.0
        self.excuse_walks()
        if not self._ledger.is_losing(MAX_DEBT):
            return
        if missed:
            raise self._over_budget()
        what = "watching its Python objects" if watching > cost / 2 else "replaying it"
        raise Unfusable(f"{what} costs more than running the step in Python")

    def _over_budget(self) -> OverBudget:
        return OverBudget(f"{self._cause}, and tracing it anew costs more than it saves")
