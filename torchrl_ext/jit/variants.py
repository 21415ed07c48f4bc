"""The steps for one kind of arguments: one for each state that the function's objects come in.

A module that goes back and forth between `train()` and `eval()` gives two.
"""

from __future__ import annotations

from collections import Counter

from torchrl_ext.fusion import Snapshot, Threads, Unfusable
from torchrl_ext.jit.account import audit_cost
from torchrl_ext.jit.accumulators import count_hooks, find_hooked
from torchrl_ext.jit.arguments import Arguments
from torchrl_ext.jit.kept import grown, made_anew
from torchrl_ext.jit.pattern import Pattern
from torchrl_ext.jit.step import CallStep, Context, NotNow

MAX_VARIANTS, MAX_PATHS = 6, 32
MUTATIONS = 4  # Calls in a row that may change one Python object, as when they fill caches.


class Variants:
    """The steps, the latest first.

    Args:
        context: That of the function.
        roots: The objects that the function may use.

    Attributes:
        refusal: Why such calls are left to Python; None while they are not.
        set_up_cost: What the next trace is expected to cost.
        pattern: That of such arguments, once a call has been repeated.
        one_by_one: Whether Python has to take each row of a mapped call by itself.
    """

    def __init__(self, context: Context, roots: dict[str, object]) -> None:
        self.refusal: str | None = None
        self.one_by_one = False
        self.steps: list[CallStep] = []
        self.threads = Threads()
        self.pattern: Pattern | None = None
        self._context, self._roots = context, roots
        self.set_up_cost = 0.0
        self._new_shapes: Counter[str | None] = Counter()
        self._has_asked = False  # To be split.
        self._ledger, self._seen_version = context.account.ledger, context.followed.version

    def choose(self, arguments: Arguments) -> CallStep:
        """The step for the present state, with its numbers loaded. It may have no traces."""
        look = not self._context.owned and self.threads.need_a_look()
        if self.threads.reason and not look:
            raise NotNow(self.threads.reason)
        try:
            step = self._choose(arguments)
            while not self._context.followed.load(step.graph.snapshot):
                step = self._choose(arguments)
        except Exception as error:
            raise Unfusable(f"its objects cannot be read ({error!r:.200})") from error
        if step.has_traces and (patched := step.graph.state.patched()):
            step.cause = patched
            step.forget()
        if step.disturbed or (look and (step.has_traces or self.threads.reason)):
            self.check_threads(step, arguments, afresh=step.disturbed)
        if step.has_traces and step.hooks_seen != count_hooks():
            self.check_hooks(step)
        return step

    def check_hooks(self, step: CallStep) -> None:
        """Raise `NotNow` if a replay would leave out a hook on a gradient's accumulator."""
        hooks = count_hooks()
        if step.runs_backward and (path := find_hooked(step.graph.snapshot)):
            raise NotNow(
                f"a hook is on the node that accumulates {path}. Put it on the tensor, with "
                "register_post_accumulate_grad_hook()"
            )
        step.hooks_seen = hooks

    def check_threads(self, step: CallStep, arguments: Arguments, afresh: bool = True) -> None:
        """Raise `NotNow` if another thread can reach what the step uses."""
        step.disturbed = False
        while not self._context.owned and (
            paths := self.threads.look(step.graph.snapshot, arguments.nodes, afresh)
        ):
            if not step.graph.state.leave_out(step.graph.snapshot.unread(paths)):
                raise NotNow(self.threads.reason)
            step.forget()

    def begin_set_up(self, step: CallStep) -> None:
        """Raise `OverBudget` unless the ledger can pay for one more trace of this step."""
        graph, cause = step.graph, None if step.has_traces else step.cause
        if cause is None and (path := graph.other_shape()):
            cause = f"the shape of {path}"
            self._new_shapes[cause] += 1
        # An array is data and no flag, and a third shape is not the last.
        is_endless = cause in graph.snapshot.arrays or self._new_shapes[cause] >= 2
        if is_endless and cause is not None and self._context.may_split() and not self._has_asked:
            self._has_asked = True
            raise self._context.account.over_budget(0, cause)
        cost = max(audit_cost(graph.snapshot), self.set_up_cost) + graph.build_cost
        self._context.account.begin_set_up(cost, cause, graph.tree.last_fork)

    def note_change(self, step: CallStep, before: Snapshot, after: Snapshot) -> None:
        """A real call has changed Python objects. Follow them, or wait for that to stop."""
        changed, followed = before.differences(after), self._context.followed
        if step.graph.state.leave_out(before.unread(changed) | after.unread(changed)):
            step.forget()
            return
        if followed.follow_logs(before, after, changed):
            lists = tuple(path + "[" for path in followed.paths)
            changed = [path for path in changed if not path.startswith(lists)]
            followed.follow_numbers(before, after, changed)
            return
        if followed.follow_numbers(before, after, changed):
            return
        if not self._context.owned and followed.keep(made_anew(before, after, changed)):
            return
        if step.has_traces:  # They hold for the state that the call began with.
            step.graph.state.snapshot = before
            before.distrust()
        elif len(self.steps) > 1:
            self.steps.remove(step)
        counts = {path: self._ledger.count_change(path) for path in changed}
        times = counts[path := max(counts, key=counts.__getitem__)]
        pairs = zip(after.slots, after.tensors, strict=True)
        if times >= MUTATIONS and any(s.path == path and not t.is_leaf for s, t in pairs):
            raise Unfusable(
                f"it keeps, in {path}, a tensor that needs a gradient. Detach that", about=path
            )
        if times >= MUTATIONS:
            raise Unfusable(
                f"it changes {path}, which is Python state. Change that outside the function, or "
                "keep it in a tensor",
                about=_outermost([each for each in counts if counts[each] == times]),
            )

    def note_warning(self) -> None:
        """Native code has shown a warning, which a replay cannot. Most are shown only once."""
        if self._ledger.count_change("a warning") >= MUTATIONS:
            raise Unfusable(
                "native code shows a warning in every call. Mend its cause, or filter it out"
            )

    def _choose(self, arguments: Arguments) -> CallStep:
        if self.steps and self._seen_version != self._context.followed.version:
            self._seen_version, self.steps = self._context.followed.version, self.steps[:1]
            self._start_over(self.steps[0])
        for step in self.steps:
            if step.graph.snapshot.untouched():
                return self._use(step)
        if not self.steps:
            return self._add(arguments)
        if self.steps[0].graph.state.is_current():
            return self.steps[0]
        changed: list[str] = []
        for step in self.steps:
            old, new = step.graph.snapshot, self._look(step)
            if not (paths := old.differences(new)):
                step.graph.state.adopt(new)
                if step.graph.state.leave_out(new.unread(old.replaced(new))):
                    step.forget()
                return self._use(step)
            if not changed and self._adapt(step, old, new, changed := paths):
                return self._choose(arguments)
        step = self._add(arguments) if self.steps[0].has_traces else self._start_over(self.steps[0])
        step.cause = changed[0]
        return step

    def _adapt(self, step: CallStep, old: Snapshot, new: Snapshot, changed: list[str]) -> bool:
        """Make some of the changes not matter from now on. Says whether it could."""
        if step.graph.state.leave_out(old.unread(changed) | new.unread(changed)):
            step.forget()
            return True
        followed = self._context.followed
        if followed.follow_numbers(old, new, changed):
            return True
        return not self._context.owned and followed.keep(grown(old, new, changed))

    def _look(self, step: CallStep) -> Snapshot:
        new = step.graph.state.look()
        cause = next(step.graph.snapshot.replaced(new), "an object that it uses")
        self._context.account.walked(len(new.tokens), cause)
        return new

    def _start_over(self, step: CallStep) -> CallStep:
        step.graph.state.adopt(new := step.graph.state.look())
        self._context.account.walked(len(new.tokens))
        step.forget()
        return step

    def _use(self, step: CallStep) -> CallStep:
        if step is not self.steps[0]:
            self.steps.sort(key=lambda each: each is not step)
        return step

    def _add(self, arguments: Arguments) -> CallStep:
        step = CallStep(self._context, arguments, self._roots)
        if self.steps:
            step.graph.state.inherit(self.steps[0].graph.state)
        else:
            step.graph.state.expect(self._context.known_code.values())
        self.steps = [self._start_over(step), *self.steps[: MAX_VARIANTS - 1]]
        self._seen_version = self._context.followed.version
        return step


def _outermost(paths: list[str]) -> list[str]:
    found: list[str] = []
    for path in sorted(paths):
        if not any(path.startswith((f"{each}.", f"{each}[")) for each in found):
            found.append(path)
    return found[:MAX_PATHS]
