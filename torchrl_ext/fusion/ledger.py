"""Weighs what fusing costs against what it saves. docs/fusion.md has the rule for users."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable

from torchrl_ext.fusion import costs
from torchrl_ext.fusion.options import Options, SetUp
from torchrl_ext.fusion.trace.work import Work

# Microseconds of set-up that need no savings to pay for them. It is meant to be 3 s at most, and
# an old core takes longer than `costs` expects.
ALLOWANCE = 1_800_000.0
# Compiling is sure to save, and a trace is not. So up to half of its cost comes out of this.
COMPILING_ALLOWANCE = 900_000.0
# An update takes a few forms before it settles, and would run plainly for long without them. So
# once it has a program, its first small set-ups may take what compiling has left, and this too.
OVERDRAFT, FIRST_SET_UPS, SMALL_SET_UP = 600_000.0, 10, 600_000.0
SECOND_TRY = 600_000.0  # What a slower path may spend, when a faster one has used that up.
# A refusal that shows where to split a function is no loss. So often is the allowance filled up.
REFILLS = 3
# An update that is too large for the allowance is likely to repay more. So this share of its time
# on the plain path goes into set-up, up to a limit.
EAGER_SHARE, EAGER_LIMIT = 1.5, 30_000_000.0
INVESTMENT = 0.05  # Of a run whose length is known, this share may go into set-up too.
IDLE_SHARE = 0.03  # Of the time on the plain path, this goes into set-up, and as much into retries.

FUTURE = 4  # An endless run is taken to have so many steps ahead for each one behind.
MIN_STEPS = 256  # No shorter run repays tracing, unless its tensors are large.
FIRST_TRACES, USUAL_OBJECTS = 4, 1500  # What a loop is taken to need, before any walk.

MARGIN = 1.05  # A replay may cost this many times the plain step.
MAX_LOSING_STEPS = 256  # In a row.
LOSSES = 3  # So many single ones may be bad luck, such as a walk after the user has loaded weights.

# The allowance pays for one cause so often. Once the run has settled, each time counts as many.
RECURRENCES, LATE_RECURRENCE, SETTLED_STEPS = 25, 10, 16


class _Funds:
    """What there is for set-up. The pieces of a split function have theirs in common."""

    def __init__(self) -> None:
        self.balance, self.for_compiling = ALLOWANCE, COMPILING_ALLOWANCE
        self.compiled_kinds: set[Hashable] = set()
        self.has_program, self.set_ups = False, 0
        self.refills, self.eager = REFILLS, EAGER_LIMIT


class Ledger:
    """The account of one collector or one function, in the estimates of `costs`.

    Set-up is paid from an allowance and from what replays have saved. In the steady state, what
    replays lose against the plain step adds up to a debt, which savings pay off.

    Args:
        options: Say when to set up.
        total_steps: Of the whole run. Infinite for one with no end, and 0 if it is not known.
        shares: The ledger whose allowance and savings are this one's too.

    Attributes:
        steps: Those so far, on any path.
        plain_until: A loop leaves its steps to Python until there have been so many.
        promised: The steps that the caller is about to ask for, where the total is not known.
    """

    def __init__(
        self, options: Options, total_steps: float = 0, shares: Ledger | None = None
    ) -> None:
        self.options, self.steps, self.promised = options, 0, 0
        self._total, self.plain_until = total_steps, options.plain_steps
        self._funds: _Funds = _Funds() if shares is None else shares._funds
        self._saved_since_set_up, self._set_up_at, self._overdraft = 0.0, 0, 0.0
        self._causes: Counter[str] = Counter()
        self._changes: Counter[str] = Counter()
        self._debt = self._worst = self._missing_to_compile = 0.0
        self._losing_runs = self._losing_steps = self._rests = 0

    @property
    def steps_ahead(self) -> float:
        if self.options.set_up is not SetUp.IF_REPAID:
            return math.inf
        return FUTURE * self.steps if math.isinf(self._total) else self._total - self.steps

    @property
    def run_length(self) -> float:
        """In steps. A function's is not known, so it is guessed from the calls so far."""
        if self.options.set_up is SetUp.IF_AFFORDABLE:
            return self.steps + max(FUTURE * self.steps, self.promised)
        return self.steps + self.steps_ahead

    @property
    def must_weigh(self) -> bool:
        """Whether the run may be too short for a graph, which only its work can tell."""
        return self.options.set_up is SetUp.IF_REPAID and not math.isinf(self._total)

    @property
    def waits(self) -> bool:
        return self.steps < self.plain_until

    def repays_tracing(self, work: Work, traces: int = FIRST_TRACES) -> bool:
        """Whether the steps ahead do, with or without compiling."""
        each = costs.trace(work) + 2 * costs.WALK * USUAL_OBJECTS
        set_up = costs.FIRST_TRACE + traces * each + (traces + 1) // 2 * costs.BUILT_OP * work.ops
        saved = self.steps_ahead * (costs.plain(work) - costs.replay(work, compiled=False))
        return saved + max(0.0, self._gain_of_compiling(work)) >= set_up

    def weigh_first_traces(self, work: Work, each: float) -> None:
        """A run with no end may yet be cut short, so traces beyond the allowance have to wait.

        They do until the steps in Python have lost as much as they go beyond it.
        """
        missing = FIRST_TRACES * each - ALLOWANCE
        if missing > 0 and self.options.set_up is SetUp.IF_REPAID and math.isinf(self._total):
            plain = costs.plain(work)
            saved = max(plain - costs.replay(work, compiled=True), IDLE_SHARE * plain)
            self.plain_until = self.steps + math.ceil(missing / saved)
            self._earn(missing)

    def compiles(self, work: Work) -> bool:
        """Whether a step of this work is to be compiled now."""
        options = self.options
        if not options.compiles or options.set_up is SetUp.AT_ONCE:
            return options.compiles
        if work.launches:  # A capture takes little time, and Inductor has a threshold of its own.
            return True
        if options.set_up is SetUp.IF_REPAID:
            return self._gain_of_compiling(work) >= 0
        saved = costs.replay(work, compiled=False) - costs.replay(work, compiled=True)
        cost = costs.compiling(work.kinds - self._funds.compiled_kinds)
        # Enough has to be left for the next trace, or that path would run plainly.
        left = self._funds.balance + self.promised * saved - costs.trace(work)
        self._missing_to_compile = max(0.0, cost - self._allowed_for(cost) - left) if cost else 0.0
        return not self._missing_to_compile

    def compiled(self, kinds: set[Hashable], is_first: bool) -> None:
        """Count the kernels for these `Work.kinds`. A loop's first are free, as it has asked."""
        if not is_first:
            cost = costs.compiling(kinds - self._funds.compiled_kinds)
            allowed = self._allowed_for(cost)
            self._funds.for_compiling -= allowed
            self.spend(cost - allowed)
        self._funds.compiled_kinds |= kinds

    def built(self, cost: float) -> None:
        self.spend(cost)
        self._funds.has_program = True

    def consider(self, cost: float, is_fork: bool) -> None:
        """Grant or deny the overdraft for the next set-up. A guard may fork any number of times."""
        is_early = self._funds.has_program and self._funds.set_ups < FIRST_SET_UPS
        is_granted = is_early and cost <= SMALL_SET_UP and not is_fork
        self._overdraft = self._funds.for_compiling + OVERDRAFT if is_granted else 0.0

    def budget(self, plain: float, cause: str | None = None) -> float:
        """What may go into set-up now, for a step that costs `plain` in Python."""
        ahead = self.promised if math.isinf(self._total) or not self._total else self._total
        known = INVESTMENT * ahead * plain
        if cause is not None and self._causes[cause] + self._weight > RECURRENCES:
            return min(self._funds.balance, self._saved_since_set_up / 2) + known  # Estimates err.
        return self._funds.balance + known + self._overdraft

    def spend(self, cost: float) -> None:
        self._funds.balance -= cost

    def begin_set_up(self, cause: str | None) -> None:
        """`cause` is what has made the traces so far useless, if something has."""
        if cause is not None:
            self._causes[cause] += self._weight
        self._saved_since_set_up, self._set_up_at = 0.0, self.steps
        self._funds.set_ups += 1

    def split(self) -> None:
        """A refusal has led to new pieces."""
        funds = self._funds
        if funds.refills and funds.balance < ALLOWANCE:
            funds.refills, funds.balance = funds.refills - 1, ALLOWANCE

    def try_another_path(self) -> None:
        self._funds.balance = max(self._funds.balance, SECOND_TRY)
        self._changes.clear()
        self._clear_debt()

    def ran(self, steps: int, cost: float, plain: float, runs: int = 1) -> None:
        """Count like runs, with all that they have cost, and what their steps would plainly."""
        if cost < plain:
            self._earn(plain - cost)
        if self._is_eager(self._missing_to_compile):
            self._invest(EAGER_SHARE * min(cost, plain))
        if (loss := cost - MARGIN * plain) > 0:
            self._debt, self._worst = self._debt + loss, max(self._worst, loss / runs)
            self._losing_runs += runs
            self._losing_steps += steps
        elif self._debt + loss > 0:
            self._debt += loss
            self._losing_runs = self._losing_steps = 0
        else:
            self._clear_debt()

    def is_losing(self, max_debt: float) -> bool:
        """Whether the plain path would be the faster one."""
        if self.options.owned or not self._debt:
            return False
        return self._debt > max_debt + LOSSES * self._worst or (
            self._losing_runs > LOSSES and self._losing_steps >= MAX_LOSING_STEPS
        )

    def rest(self, plain: float, missing: float = 0, may_pay: bool = True) -> int:
        """How many steps to leave to Python, so that the next try is paid for beforehand.

        Args:
            plain: What each costs.
            missing: By how much a set-up has been beyond the budget.
            may_pay: False if that was for a change which is likely to come again.
        """
        missing = max(missing, self._missing_to_compile)
        is_eager = may_pay and self._is_eager(missing)
        share = EAGER_SHARE if is_eager else IDLE_SHARE
        steps = math.ceil(max(missing, self._debt * 2**self._rests) / (share * plain))
        self._rests = min(self._rests + 1, 4)
        (self._invest if is_eager else self._earn)(share * plain * steps)
        self._clear_debt()
        self.steps += steps
        return steps

    def count_change(self, path: str) -> int:
        """How often steps have changed this Python object, since `forgive_changes`."""
        self._changes[path] += 1
        return self._changes[path]

    def forgive_changes(self) -> None:
        self._changes.clear()

    @property
    def _weight(self) -> int:
        return LATE_RECURRENCE if self.steps - self._set_up_at > SETTLED_STEPS else 1

    def _allowed_for(self, compiling: float) -> float:
        return min(compiling / 2, self._funds.for_compiling)

    def _gain_of_compiling(self, work: Work) -> float:
        saved = costs.replay(work, compiled=False) - costs.replay(work, compiled=True)
        return self.steps_ahead * saved - costs.compiling(work.kinds)

    def _is_eager(self, missing: float) -> bool:
        return self.options.set_up is SetUp.IF_AFFORDABLE and 0 < missing <= self._funds.eager

    def _invest(self, amount: float) -> None:
        self._funds.eager -= amount
        self._funds.balance += amount

    def _earn(self, amount: float) -> None:
        self._funds.balance += amount
        self._saved_since_set_up += amount

    def _clear_debt(self) -> None:
        self._debt = self._worst = 0.0
        self._losing_runs = self._losing_steps = 0
