"""A call like the one before it: one check that nothing has changed, and one native call.

It makes every check that `Calls._advance` makes, and mends nothing. Where one fails, nothing has
happened yet, and the call goes the long way.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from torchrl_ext.fusion import HeldSignals, Layout, SingleSteps, Unfusable
from torchrl_ext.jit.accumulators import count_hooks
from torchrl_ext.jit.arguments import Flat
from torchrl_ext.jit.ending import CASE, Ending, Finish
from torchrl_ext.jit.pattern import Pattern
from torchrl_ext.jit.step import CallStep, NotNow
from torchrl_ext.jit.unseen import Unseen
from torchrl_ext.jit.variants import Variants

MISSED: Any = object()
MAX_SIGHTINGS = 3  # After so many, the caller is taken to keep what each call leaves in the state.


class Steady:
    """One step, made ready for single calls. It lasts until its `Variants` are next asked.

    Args:
        variants: Where the step comes from.
        step: It has just been replayed.
        pattern: That of its arguments.
        settings: Those under which it was.
        single: Its program.
        calls: How many it may make, before an audit or the ledger has its turn.
    """

    def __init__(
        self,
        variants: Variants,
        step: CallStep,
        pattern: Pattern,
        settings: Hashable,
        single: SingleSteps,
        calls: float,
    ) -> None:
        self.variants, self.step, self.settings, self._made = variants, step, settings, 0
        self._pattern, self._single, self._calls = pattern, single, calls
        self._state, self._snapshot = step.graph.state, step.graph.snapshot
        self._followed = step.context.followed
        self._followed_version = self._followed.version
        self._facts, tree = step.facts, step.graph.tree
        self._only_returns = not (tree.rebound or tree.generators) and all(
            ending.only_returns for ending in step.endings
        )
        self._uses_gradients = step.runs_backward or self._snapshot.names.may_read("grad")
        alike = len({ending.replaced for ending in step.endings}) == 1
        may_reuse = alike and all(each.only_renews(tree.rebound) for each in step.endings)
        self._reuses_left = MAX_SIGHTINGS if may_reuse and tree.rebound else 0
        self._unseen: Unseen | None = None
        self._layout = step.graph.layout()
        single.attach()

    def report(self) -> int:
        """Tell the account of the calls since the last report, and give their number."""
        made, step = self._made, self.step
        if made:
            step.context.account.replayed_steadily(step.graph, made, step.load_cost)
            step.replays += made
            self._calls, self._made = self._calls - made, 0
        return made

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The call's result, or `MISSED`."""
        if self._made >= self._calls or (given := self._pattern.match(args, kwargs)) is None:
            return MISSED
        if self._only_returns:  # A signal handler can see nothing of such a call.
            return self._call(given)
        with HeldSignals(every=True):
            return self._call(given)

    def _call(self, given: Flat) -> Any:
        step, state, snapshot, single = self.step, self._state, self._snapshot, self._single
        try:
            if (
                self._followed.version != self._followed_version
                or self.variants.threads.need_a_look()
                or not snapshot.untouched()
                or not state.pins.untouched()
                or (step.runs_backward and step.hooks_seen != count_hooks())
                or (snapshot.places and not self._followed.load(snapshot))
            ):
                return MISSED
            if self._uses_gradients and state.follow_gradients():
                self._layout, self._unseen = step.graph.layout(), None
                single.attach()
            self._facts.check(given, step.compares_objects)
            step.copies.load(given, 0)
        except (Exception, NotNow, Unfusable):  # The long way meets it again, and says why.
            return MISSED
        if (ended_in := single.run(self._layout, snapshot)) is None:
            return MISSED
        self._made += 1
        row = single.row
        ending = step.endings[int(row[CASE]) if len(step.endings) > 1 else 0]
        if self._only_returns:
            return ending.result_in(row, given)
        result = self._finish(ending, given, ended_in)
        if step.disturbed:
            self._calls = 0
        if self._unseen is None and self._reuses_left:
            self._reuses_left -= 1
            sources = single.sources(ended_in)
            self._unseen = Unseen(snapshot, sources, ending.replaced) if sources else None
        return result

    def _finish(self, ending: Ending, given: Flat, ended_in: Layout) -> Any:
        graph, snapshot, unseen = self.step.graph, self._snapshot, self._unseen
        row = self._single.row
        stays = ended_in is self._layout or ended_in == self._layout
        if unseen is not None and stays and unseen.is_unseen():
            unseen.overwrite()
            if ending.needs_only_slots:
                return ending.result_in(row, given)
            finish = Finish(graph, snapshot.tensors, [ending], [ending.copy_of(row)], ended_in)
        else:
            former = snapshot.tensors.copy()
            finish = Finish(graph, former, [ending], [ending.copy_of(row)], ended_in)
            self._unseen = None
            self._single.renew_slots(ended_in, snapshot)
            finish.settle_slots(given)
            self._layout = self._layout if stays and graph.state.has_layout else graph.layout()
        return self.step.finish(finish, given)[0]
