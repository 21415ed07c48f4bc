"""The loops for one kind of arguments: one for each state that the function's objects come in.

A module that goes back and forth between `train()` and `eval()` gives two.
"""

from __future__ import annotations

from collections.abc import Callable

from torchrl_ext.fusion import CallLoop, Snapshot, Unfusable
from torchrl_ext.jit.step import Arguments, CallStep, Context

MAX_VARIANTS = 6
# What it costs to walk the objects and to trace, and what a replay saves, in one unit. Whatever
# keeps costing more than it saves is left to Python.
WALK, TRACE, REPLAY, CREDIT = 1.0, 4.0, 0.25, 160.0


class Variants:
    """The loops, the latest first.

    Args:
        context: That of the function.
        roots: The objects that the function may use.
        configure: Is given each new loop.

    Attributes:
        refusal: Why such calls are left to Python; None while they are not.
    """

    def __init__(
        self,
        context: Context,
        roots: dict[str, object],
        configure: Callable[[CallLoop], None],
    ) -> None:
        self.refusal: str | None = None
        self.steps: list[CallStep] = []
        self._context, self._configure, self._roots = context, configure, roots
        self._credit, self._version = CREDIT, context.stand_ins.version

    def choose(self, arguments: Arguments) -> CallStep:
        """The step whose traces hold for the present state, if any do. Call it with stand-ins."""
        try:
            return self._choose(arguments)
        except Exception as error:
            raise Unfusable(f"its objects cannot be read ({error!r:.200})") from error

    def _choose(self, arguments: Arguments) -> CallStep:
        if self._version != self._context.stand_ins.version and self.steps:
            self._version, self.steps = self._context.stand_ins.version, self.steps[:1]
            self.steps[0].loop.adopt(self._look(self.steps[0]), forget=True)
        for step in self.steps:
            if step.loop.snapshot.untouched():
                return self._use(step)
        if not self.steps:
            return self._add(arguments)
        changed: list[str] = []
        for step in self.steps:
            old, new = step.loop.snapshot, self._look(step)
            if not (paths := old.differences(new)):
                step.loop.adopt(new, forget=False)
                return self._use(step)
            if not changed and self._adapt(step, old, new, changed := paths):
                return self._choose(arguments)
        self.spend(TRACE, changed[0])
        if self.steps[0].loop.is_empty:
            self.steps[0].loop.adopt(self._look(self.steps[0]), forget=True)
            return self.steps[0]
        return self._add(arguments)

    def replayed(self, calls: int) -> None:
        self._credit = min(CREDIT, self._credit + REPLAY * calls)

    def spend(self, cost: float, cause: str) -> None:
        self._credit -= cost
        if self._credit < 0:
            raise Unfusable(
                f"{cause} keeps changing. Pass it as an argument, or keep it in a tensor that "
                "is updated in place"
            )

    def _adapt(self, step: CallStep, old: Snapshot, new: Snapshot, changed: list[str]) -> bool:
        """Make some of the changes not matter from now on. Says whether it could."""
        if step.loop.leave_out(old.unread(changed) | new.unread(changed)):
            return step.loop.snapshot.untouched()
        stand_ins = self._context.stand_ins
        if followed := stand_ins.follow_numbers(old, new, changed, new):
            stand_ins.exit()
            stand_ins.enter()
        return followed

    def _look(self, step: CallStep) -> Snapshot:
        new = step.loop.look()
        self.spend(WALK, step.loop.snapshot.first_replaced(new) or "an object that it uses")
        return new

    def _use(self, step: CallStep) -> CallStep:
        if step is not self.steps[0]:
            self.steps.sort(key=lambda each: each is not step)
        return step

    def _add(self, arguments: Arguments) -> CallStep:
        context, step = self._context, CallStep(self._context, arguments)
        roots = {"arguments": step.inputs, "numbers": context.stand_ins.tensors, **self._roots}
        step.loop = CallLoop(
            context.name.rpartition(" ")[2], step, roots, context.seals, context.services.pending
        )
        step.loop.may_trace = self._may_trace
        self._configure(step.loop)
        if self.steps:
            step.loop.inherit(self.steps[0].loop)
        step.loop.adopt(step.loop.look(), forget=True)
        self.steps = [step, *self.steps[: MAX_VARIANTS - 1]]
        self._version = context.stand_ins.version
        return step

    def _may_trace(self) -> bool:
        self._credit -= TRACE
        return self._credit >= 0
