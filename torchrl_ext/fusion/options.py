"""What `fuse=` asks for."""

from __future__ import annotations

import enum
from dataclasses import dataclass, replace

from torchrl_ext.errors import UsageError

SHORT_RUN = 256  # Steps.


class SetUp(enum.Enum):
    """When to spend time on the first traces, and on compiling."""

    AT_ONCE = enum.auto()
    IF_REPAID = enum.auto()  # By the rest of the run.
    IF_AFFORDABLE = enum.auto()  # Within the ledger's allowance, however short the run may be.


@dataclass(frozen=True)
class Options:
    """All that a loop or a function is told about how to run.

    Attributes:
        traces: False leaves everything to Python.
        compiles: Whether there may be generated code and device graphs.
        exact: Results have to be bit-equal to Python's on the CPU.
        set_up: When to trace and to compile.
        plain_steps: So many steps are left to Python first, as there may be no more.
        owned: The trainer's. No thread changes the state, and no path is left for being slow.
        repeatable: Run each traced step again as the graph, so that how a step rounds does not
            depend on which steps were traced before it.
        calls_simulator: Whether the callbacks run the user's code. That may be handed any of the
            step's tensors at any time, so none is used through a copy.
        holds_simulator: Whether the step has all of a simulator's but its resets. Those leave its
            tensors otherwise than a step does. Such a step is large, and was not written to be
            traced, so it is given up at the first signs that it will need many traces.
    """

    traces: bool = True
    compiles: bool = True
    exact: bool = False
    set_up: SetUp = SetUp.AT_ONCE
    plain_steps: int = 0
    owned: bool = False
    repeatable: bool = False
    calls_simulator: bool = False
    holds_simulator: bool = False

    @classmethod
    def decode(cls, fuse: object) -> Options:
        if isinstance(fuse, Options):
            return fuse
        if isinstance(fuse, bool):
            return cls(traces=fuse, compiles=fuse)
        if fuse == "auto":
            return cls(set_up=SetUp.IF_REPAID)
        if fuse == "exact":
            return cls(compiles=False, exact=True)
        raise UsageError(f"fuse must be True, False, 'auto' or 'exact', not {fuse!r}.")

    def for_short_runs(self) -> Options:
        """For an evaluation or a rollout, whose length is not known, but is often small."""
        return self if self.insists else replace(self, plain_steps=SHORT_RUN)

    @property
    def insists(self) -> bool:
        """Whether the user has asked for a graph, and so is warned if there is none."""
        return self.traces and self.set_up is SetUp.AT_ONCE
