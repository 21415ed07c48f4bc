"""The calls of a function that is split once it is refused."""

from __future__ import annotations

from typing import Any

from torchrl_ext.fusion import Options, Plan, Unfusable
from torchrl_ext.jit.arguments import Call
from torchrl_ext.jit.calls import Calls, is_traced
from torchrl_ext.jit.split.piece import Piece
from torchrl_ext.jit.split.splitter import Splitter
from torchrl_ext.jit.split.survey import Survey

IS_OPEN = "this runs plainly, as Python runs a line before its backward pass"
NO_PIECE = "what lies around that is too little for a graph"


class SplittingCalls(Calls):
    """It stays whole for as long as no refusal leads to a line of source that can be rewritten."""

    def __init__(
        self,
        name: str,
        roots: dict[str, object],
        options: Options | None = None,
        total_calls: int = 0,
    ) -> None:
        super().__init__(name, roots, options, total_calls)
        self._splitter = Splitter(self._account.ledger)
        self._waiting: Unfusable | None = None  # It waits for a survey.
        self._reason, self._rest = "", 0
        self.on_refusal = self._split_at
        self._function: Any = None  # During a call. It may be a method, which holds its instance.
        self._context.may_split = lambda: self._splitter.can_split(self._function)

    @property
    def plan(self) -> Plan:
        if not self._splitter.cuts:
            return super().plan
        obstacles = tuple(
            {str(cut.places[-1]): str(cut) for cut in self._splitter.cuts.values()}.values()
        )
        pieces = self._splitter.in_use()
        plans = {each: each.calls.plan for each in pieces if each.calls is not None}
        plain = [f"{each}: {plan.reason}" for each, plan in plans.items() if plan.path == "stock"]
        plain += {f"{each}: {IS_OPEN}": None for each in pieces if each.is_open}
        if self._splitter.is_surveyed and not any(map(_is_fused, pieces)):
            reason = "; ".join([self._reason, *(plain or [NO_PIECE])])
            return Plan("stock", reason, obstacles=(*obstacles, *plain))
        plain += [each for plan in plans.values() for each in plan.obstacles]
        largest = max(plans, key=lambda each: each.work, default=None)
        compiled = largest is not None and plans[largest].compiled
        reason = "; ".join([f"Python runs some lines: {obstacles[0]}", *obstacles[1:], *plain])
        return Plan("split", reason, compiled, (*obstacles, *plain))

    def run(self, call: Call, count: int, depth: int = 1) -> list[Any]:
        if not (self._splitter.cuts or self._waiting) or is_traced():
            self._function = call.function
            try:
                return super().run(call, count, depth + 1)
            finally:
                self._function = None
        results = [self._call_instead(call.single(i)) for i in range(count)]
        self._calls += count
        if self.warns and (self._calls < 64 or self._calls % 64 < count):
            self._warn(self.plan.reason if self.plan.path == "stock" else None, depth)
        return results

    def _call_instead(self, call: Call) -> Any:
        if self._waiting is not None:
            refusal, self._waiting = self._waiting, None
            result = (survey := Survey(refusal)).run(call.make)
            self._account.watched(survey.calls)
            self._splitter.refused(refusal, survey)
            self._begin(refusal)
            self.resting, self._rest = 0 if self._splitter.cuts else self._rest, 0
            return result
        if not self._splitter.cuts:
            return call.make()
        return self._splitter.call(call)

    def _split_at(self, refusal: Unfusable) -> None:
        names_nothing = refusal.about is None and not refusal.names_a_line
        if self._splitter.cuts or names_nothing or not self._context.may_split():
            return
        if refusal.about is None:
            self._splitter.refused(refusal)
            self._begin(refusal)
        else:
            self._waiting, self._steady = refusal, []

    def _begin(self, refusal: Unfusable) -> None:
        self._reason = str(refusal)
        if self._splitter.cuts:
            self.resting, self._steady, self._variants = 0, [], {}

    def _weigh(self, count: int, reason: str | None) -> str | None:
        reason = super()._weigh(count, reason)
        if not (self._splitter.cuts or self._waiting):
            return reason
        self._rest, self.resting = self.resting, 0
        return None


def _is_fused(piece: Piece) -> bool:
    if piece.is_being_cut:
        return True
    return piece.may_fuse if piece.calls is None else piece.calls.plan.path != "stock"
