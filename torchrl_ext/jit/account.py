"""Tells the ledger what a function's calls cost, and says when to leave them to Python."""

from __future__ import annotations

import math

from torchrl_ext.fusion import (
    TOO_LARGE,
    CallGraph,
    Guard,
    Ledger,
    OverBudget,
    Snapshot,
    Unfusable,
    costs,
)

AUDIT_WALKS = 5  # An audit describes all of the state so often.
UNSEEN_CALL = 300.0  # Microseconds that a function is taken to need before it has been watched.
MAX_DEBT = 8_000.0  # Microseconds.
LOSING_CALLS = 16  # A steady call that loses reports after so many.
UNCOMPILED_CALLS = 64  # Likewise one whose savings may soon pay for compiling.
COSTS_MORE = {  # By the part of a replay that costs most.
    "arguments": "moving its arguments costs more than a graph saves. Pass a few stacked tensors",
    "objects": "watching its Python objects costs more than a graph saves. Let it reach fewer",
    "graph": "a replay costs more than the plain call. Fuse more at once, or use map() or repeat()",
}


class Account:
    """That of one function, over all its kinds of arguments.

    Attributes:
        plain: What its latest call would cost in Python.
    """

    def __init__(self, ledger: Ledger) -> None:
        self.ledger, self.plain = ledger, UNSEEN_CALL
        self._has_work, self._may_pay = False, True
        self._calls, self._missing, self._most_calls = 0, 0.0, 0
        self._plain_costs = 0.0
        self._costs = dict.fromkeys(COSTS_MORE, 0.0)
        self._walk_cause: str | None = None

    def flattened(self, values: int) -> None:
        self._costs["arguments"] += costs.VALUE * values
        self._costs["graph"] += costs.RUN / 4

    def walked(self, objects: int, cause: str | None = None) -> None:
        self._costs["objects"] += costs.WALK * objects
        self._walk_cause = cause or self._walk_cause

    def replayed(self, graph: CallGraph, calls: int, copied: float) -> None:
        """Count one run. `copied` is what it has cost to load its arguments."""
        self.plain, self._has_work = graph.builder.plain_cost, True
        running, watching = costs.RUN * 3 / 4 + calls * graph.step_cost, graph.watching_cost
        self._costs["arguments"] += copied
        self._costs["objects"] += watching
        self._costs["graph"] += running
        self._count(calls)
        graph.audit_times.replayed(calls, copied + watching + running)

    def replayed_steadily(self, graph: CallGraph, calls: int, copied: float) -> None:
        """Count so many runs of one call each."""
        cost = calls * _steady_cost(graph, copied)
        self.ledger.steps += calls
        self.ledger.ran(calls, cost, calls * graph.builder.plain_cost, runs=calls)
        graph.audit_times.replayed(calls, cost)

    def steady_calls(self, graph: CallGraph, copied: float, until_audit: tuple[int, bool]) -> float:
        """How many calls may be made before the next report."""
        cost = _steady_cost(graph, copied)
        calls = graph.audit_times.steps_left(cost, *until_audit)
        if cost > graph.builder.plain_cost:
            return min(calls, LOSING_CALLS)
        return calls if graph.builder.compiled else min(calls, UNCOMPILED_CALLS)

    def ran_plainly(self, calls: int) -> None:
        # A miss counts double, so that a function which mostly misses is left to Python.
        self._costs["graph"] += calls * self.plain * (2 if self._missing else 1)
        self._count(calls)

    def budget(self, cause: str | None) -> float:
        """The trainer's update needs each path as a graph, so only a change can be too costly."""
        options = self.ledger.options
        if (options.owned or options.insists) and cause is None:
            return math.inf
        return self.ledger.budget(self.plain, cause)

    def begin_set_up(self, cost: float, cause: str | None, fork: Guard | None) -> None:
        """Raise `OverBudget` unless a set-up of about this cost can be paid for.

        Args:
            cost: That estimate.
            cause: What has changed since the traces so far were taken, if anything has.
            fork: The guard that has made the last one necessary, if one has.
        """
        self.ledger.consider(cost, is_fork=cause is None and fork is not None)
        if cost > (budget := self.budget(cause)):
            raise self.over_budget(cost - budget, cause, fork)
        self.ledger.begin_set_up(cause)
        self.ledger.spend(self._costs["objects"])  # The walks that have led here belong to it.
        self._costs["objects"] = 0.0

    def over_budget(
        self, missing: float, cause: str | None = None, fork: Guard | None = None
    ) -> OverBudget:
        self._missing, self._may_pay = max(missing, 1.0), cause is None
        if cause is not None:
            return OverBudget(_keeps_changing(cause), about=cause)
        if fork is not None:
            return OverBudget(
                f"{fork.op.where} keeps giving new values, and tracing each costs more than it "
                "has saved so far. Use torch.where, or keep the value in a tensor",
                [] if type(fork.outcome) is bool else [fork.stack],  # Two ways will soon be known.
            )
        return OverBudget(
            "tracing it costs more than it has saved so far. Fuse a smaller part, such as one "
            "minibatch's update, and let that branch on few values",
            about=TOO_LARGE,
        )

    def watched(self, calls: int) -> None:
        """A real call has been, so that only its calls of Python are known."""
        if not self._has_work:
            self._most_calls = max(self._most_calls, calls)  # A watch may have given up.
            self.plain = costs.plain_from_calls(self._most_calls)

    def end_run(self) -> tuple[int, Unfusable | None]:
        """Report the calls so far. Gives how many to leave to Python from here on, and why."""
        spent, missing, cause = self._costs, self._missing, self._walk_cause
        if self._calls:
            self.ledger.ran(self._calls, sum(spent.values()), self._plain_costs)
        self._costs = dict.fromkeys(spent, 0.0)
        self._calls, self._plain_costs, self._missing, self._walk_cause = 0, 0.0, 0.0, None
        if not self.ledger.is_losing(MAX_DEBT):
            return 0, None
        largest = max(spent, key=spent.__getitem__)
        calls = self.ledger.rest(self.plain, missing, self._may_pay and largest == "graph")
        return calls, _why(largest, cause)

    def _count(self, calls: int) -> None:
        self._calls += calls
        self.ledger.steps += calls
        self._plain_costs += calls * self.plain


def audit_cost(snapshot: Snapshot) -> float:
    """Of describing and saving this state for one audit, besides its bytes."""
    walks = AUDIT_WALKS * costs.WALK * len(snapshot.tokens)
    return walks + costs.AUDITED_TENSOR * len(snapshot.tensors)


def _steady_cost(graph: CallGraph, copied: float) -> float:
    around = costs.STEADY_RUN + (costs.STEADY_LAUNCHES if graph.tree.accelerators else 0)
    return around + copied + graph.watching_cost + graph.step_cost


def _keeps_changing(cause: str) -> str:
    return (
        f"{cause} keeps changing. Pass it as an argument, or keep it in a tensor that is updated "
        "in place"
    )


def _why(largest: str, cause: str | None) -> Unfusable:
    if largest == "objects" and cause is not None:
        return Unfusable(_keeps_changing(cause), about=cause)
    return Unfusable(COSTS_MORE[largest])
