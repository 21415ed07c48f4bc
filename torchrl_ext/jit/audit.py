"""A call that the user's own function makes, on the real objects, with a replay held against it.

Every path is audited when it is traced, and now and then afterwards. The function's outcome is the
truth. A replay's takes its place if the two agree, so audits change no bit of a sound run.
"""

from __future__ import annotations

import threading
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch

from torchrl_ext.fusion import (
    STRIKES,
    Changes,
    HeldSignals,
    Moment,
    OverBudget,
    RecordedCall,
    Retry,
    Snapshot,
    Unfusable,
    Witness,
    Work,
    busy_generators,
    costs,
    stack_of_error,
    storage_id,
    torch_settings,
    version_of,
    visible_code,
)
from torchrl_ext.jit.account import audit_cost
from torchrl_ext.jit.arguments import Arguments, Call
from torchrl_ext.jit.exchanges import Exchanges
from torchrl_ext.jit.kept import made_anew
from torchrl_ext.jit.numbers import (
    asks_for_type,
    compares_objects,
    compares_types,
    tells_objects_apart,
)
from torchrl_ext.jit.picture import Picture, Start
from torchrl_ext.jit.pytree import Contents
from torchrl_ext.jit.rehearsal import CHANGES_ARGUMENT, Rehearsal
from torchrl_ext.jit.shared_weights import in_private_memory
from torchrl_ext.jit.step import CallStep, OneByOne
from torchrl_ext.jit.substitutes import SUBSTITUTED
from torchrl_ext.jit.variants import Variants
from torchrl_ext.switches import NO_GARBAGE_COLLECTION

MAX_WRITTEN_BYTES = 32 << 20  # On the CPU.


class _FunctionError(BaseException):
    """Carries an error of the user's function past the handlers for our own. It is `args[0]`."""


class Outcome(NamedTuple):
    """One way in which the call has been made."""

    result: Any
    changes: Changes
    picture: Picture
    after: Snapshot


def audit(
    variants: Variants,
    step: CallStep,
    arguments: Arguments,
    number: int,
    signals: HeldSignals,
    replay_first: bool,
    results: list[Any],
) -> None:
    """As `Audit.run`. The only errors that it raises are the function's own."""
    try:
        if not replay_first:
            variants.begin_set_up(step)
        if replay_first:
            variants.check_threads(step, arguments)
            step.look_again()
        elif not step.context.owned:
            variants.threads.look(step.graph.snapshot, [])  # What it uses is not yet known.
            variants.threads.reason = None
        with NO_GARBAGE_COLLECTION:  # Its many snapshots would set off full collections.
            made = Audit(variants, step, arguments, len(results), number, signals)
            made.run(replay_first and step.has_traces, results)
        return
    except Unfusable as refusal:
        if (
            isinstance(refusal.about, tuple | None)
            and not isinstance(refusal, OverBudget)
            and not refusal.obstacles
        ):
            refusal.obstacles = [(stack_of_error(refusal), str(refusal))]
        raise
    except _FunctionError as carried:
        (error,) = carried.args
    except Exception as failure:
        if failure is signals.error:
            raise
        what = (
            "a graph cannot follow this use of NumPy" if arguments.has_arrays else "tracing failed"
        )
        raise Unfusable(f"{what} ({failure!r:.300})", [stack_of_error(failure)]) from failure
    try:
        raise error
    finally:
        del error  # Its traceback holds this frame.


class Audit:
    """One audited call.

    Args:
        variants: Where the step comes from.
        step: That for the present state.
        arguments: Those of the call.
        row: The one that a mapped call has come to.
        number: How many calls have come before, for messages.
        signals: They are held, except while the function itself runs.
    """

    def __init__(
        self,
        variants: Variants,
        step: CallStep,
        arguments: Arguments,
        row: int,
        number: int,
        signals: HeldSignals,
    ) -> None:
        self._variants, self._step, self._graph = variants, step, step.graph
        self._arguments, self._row, self._number, self._signals = arguments, row, number, signals
        self._call, self._answers = arguments.call.single(row), step.context.services.answers
        self._before = before = step.graph.state.look()
        self._moment = moment = Moment(before, step.graph.written, step.own_storages())
        named = {f"argument {i + 1}": each for i, each in enumerate(self._call.args)}
        self._row_tensors: tuple[torch.Tensor, ...] = ()
        if arguments.call.mapped:  # A row is made for its call, and only its tensors outlive that.
            self._row_tensors = tuple(Arguments(Call(len, self._call.args[:1], {})).tensors)
            named["argument 1"] = self._row_tensors
        self._start = Start(moment, {**named, **self._call.kwargs}, arguments)
        moment.add_generators(step.generators)
        self._busy = [] if step.context.owned else busy_generators(moment.list_generators())
        if variants.threads.may_draw:
            own = set(map(id, before.generators.values())) - {id(torch.default_generator)}
            self._busy += [each for each in moment.list_generators() if id(each) not in own]
        moment.restart_generators(without=self._busy)
        self._account, self._spent = step.context.account, 0.0
        self._made: list[RecordedCall] = []  # The calls to services, by whichever went first.
        self._exchanges, self._has_shared_weights = Exchanges([], []), False
        self._outcomes: dict[Any, Hashable] = {}
        self._interpreted, self._is_new, self._has_passed = 0, True, False

    def run(self, replay_first: bool, results: list[Any]) -> None:
        """Make the call, and add its result. Whatever is raised after that, it has counted.

        Args:
            replay_first: Whether a trace may hold. If none does, the call is watched and traced.
            results: Those so far.
        """
        try:
            with in_private_memory(self._before) as self._has_shared_weights:
                replayed = self._replay(first=True) if replay_first else None
        finally:  # Whoever makes the call now is answered.
            for i, missed in enumerate(self._graph.missed_calls[: len(self._made)]):
                self._made[i] = self._made[i]._replace(redo=missed.redo)
            self._answers.ready.extend(self._made)
            self._made = []
        self._is_new = replayed is None
        witness = None
        if self._is_new:
            if replay_first:
                self._variants.begin_set_up(self._step)
            witness = Witness(
                self._before,
                lambda error: error is self._signals.error,
                self._account.budget(None) / costs.TRACED_CALL,
            )
        if (picture := self._call_function(witness, results)) is None:
            return
        with in_private_memory(self._before):
            truth = self._outcome(results[-1], picture)
            if self._may_go_back(truth, witness, replayed):
                self._compare(truth, witness, replayed, results)

    def _compare(
        self, truth: Outcome, witness: Witness | None, replayed: Outcome | None, results: list[Any]
    ) -> None:
        """Take the real call back, hold a replay against it, and keep the outcome that counts."""
        kept, known = truth, (self._graph.tree, self._graph.tree.traces)
        truth.changes.undo()
        try:
            if witness is None or self._trace(truth, witness):
                kept = self._judge(truth, replayed or self._replay())
        finally:
            is_as_known = known == (self._graph.tree, self._graph.tree.traces)
            if self._is_new and not self._has_passed and not is_as_known:
                self._step.forget()
            self._moment.undo()
            kept.changes.redo()
            results[-1] = kept.result
            has_grown = len(self._before.tokens) != len(kept.after.tokens)
            self._graph.state.adopt(self._before.again() if has_grown else kept.after)

    def _call_function(self, witness: Witness | None, results: list[Any]) -> Picture | None:
        """The real call. None if a signal handler has run, as that may have changed anything."""
        picture, context = Picture(self._start), self._step.context
        settings = torch.is_grad_enabled(), torch_settings()
        contents = Contents(self._arguments.nodes)
        self._rises: dict[int, int] = {}
        if witness is not None:
            witness.on_growth = self._start.catch_up
        with (
            self._services(picture, first=True),
            context.services.reported(witness),
            SUBSTITUTED,
            context.timers(),
            nullcontext() if witness else visible_code(),
            self._signals.passing(),
        ):
            try:
                results.append(witness.run(self._call.make) if witness else self._call.make())
            except Exception as error:
                raise _FunctionError(error) from None
        if witness is not None:
            self._account.watched(witness.work.calls)
            self._spend(audit_cost(self._before) + costs.WATCHED_CALL * witness.work.calls)
        if self._signals.handled:
            return None
        if witness is not None and witness.is_over_budget:
            raise self._over_budget(costs.TRACED_CALL * witness.work.calls)
        if witness is not None and witness.refusal and not self._before.unready:
            raise witness.refusal
        if settings != (torch.is_grad_enabled(), torch_settings()):
            raise Unfusable("it leaves a setting of torch changed. Use a `with` block")
        if not contents.keep_their_forms():
            raise Unfusable(CHANGES_ARGUMENT)
        for mark in self._moment.marks:
            if rise := version_of(mark.tensor) - mark.version:
                self._rises[id(mark.tensor)] = rise
                self._graph.written.add(mark.path)
        if witness is not None:
            self._weigh_written_state()
        return picture

    def _weigh_written_state(self) -> None:
        """An audit keeps about ten copies of that, and compares them value by value."""
        slots = {slot.path for slot in self._before.slots}
        written = {
            storage_id(mark.alias): (mark.alias.untyped_storage().nbytes(), mark.path)
            for mark in self._moment.marks
            if mark.alias.is_cpu and mark.path in self._graph.written and mark.path in slots
        }
        nbytes = sum(size for size, _ in written.values())
        if nbytes > MAX_WRITTEN_BYTES and not self._step.context.owned:
            raise Unfusable(
                f"it writes {nbytes >> 20} MiB of state, such as {max(written.values())[1]}, and "
                "checking a graph takes ten times that memory. Write large tables outside the "
                "function; a network of that size gains little"
            )
        self._spend(nbytes / costs.AUDITED_BYTES)

    def _may_go_back(
        self, truth: Outcome, witness: Witness | None, replayed: Outcome | None
    ) -> bool:
        """Whether the real call can be undone and done again, with nobody the wiser."""
        step, state, before, after = self._step, self._graph.state, self._before, truth.after
        changed = bool(before.differences(after))
        if replayed is not None and changed:
            raise self._divergence(truth.picture.difference(replayed.picture, 1.0))
        if before.tokens != self._graph.snapshot.tokens:  # More of the state has been found.
            step.forget()
        state.adopt(after)
        self._variants.check_threads(step, self._arguments)
        if witness is not None:
            step.runs_backward |= "run_backward" in witness.builtins
            self._variants.check_hooks(step)
        is_free = witness is not None and not step.context.owned
        has_kept = is_free and step.context.followed.keep(made_anew(before, after, []))
        if has_kept:
            state.adopt(state.look())
            return False
        if changed:
            self._variants.note_change(step, before, after)
            return False
        if witness is not None and witness.has_warned and not step.context.owned:
            self._variants.note_warning()
            return False
        if truth.changes.obstacle:
            raise truth.changes.obstacle
        if path := before.edited_and_dropped(after):
            raise Unfusable(
                f"it changes and then replaces {path}, which is Python state", about=path
            )
        if any(id(each) in self._rises for each in self._row_tensors):
            raise OneByOne
        if not step.context.owned:
            self._exchanges.check(step, self._arguments, self._moment, truth.picture, self._made)
        is_known = step.context.followed.load(after)
        if state.snapshot is not after or state.leave_out(after.unread()) or not is_known:
            step.forget()
            return False
        return self._moment.has_saved(self._graph.written)

    def _trace(self, truth: Outcome, witness: Witness) -> bool:
        """Rehearse the real call's path. Says whether a replay of it can be compared now."""
        step, graph, moment = self._step, self._graph, self._moment
        tells_apart = any(tells_objects_apart(*each) for each in witness.codes.values())
        if tells_apart and step.context.followed.give_up_all_kept():
            return False
        drawn = {id(each) for each in truth.changes.drawn}
        idle = [each for each in moment.list_generators() if id(each) not in drawn]
        moment.restart_generators(without=idle)  # What another thread draws meanwhile stays drawn.
        budget, cost = self._account.budget(None) - graph.build_cost, 0.0

        def on_work(work: Work) -> None:
            nonlocal cost
            work.calls = witness.work.calls  # A rehearsal makes more.
            cost = costs.trace(work)
            if (needed := cost + costs.BUILT_OP * work.ops) > budget:
                self._account.plain = max(self._account.plain, costs.plain(work))
                raise self._over_budget(needed)

        try:
            with self._services(Picture(self._start)):
                rehearsal = Rehearsal(step, self._arguments, self._row, self._before, self._rises)
                has_stand_ins = rehearsal.run(self._busy, on_work)
        except Retry:
            return False
        finally:
            moment.undo()
            self._spend(cost)
        for code, scope in witness.codes.values() if has_stand_ins else ():
            if compares_types(code, scope):
                raise Unfusable(asks_for_type(f"{code.co_name}()"))
        step.compares_objects |= any(compares_objects(*each) for each in witness.codes.values())
        graph.state.pin(witness.codes.values(), witness.builtins)
        step.generators = list(graph.tree.generators.values())
        moment.resume_generators(step.generators)  # Attention without dropout only seems to draw.
        if any(ending.written_arguments for ending in step.endings):
            graph.written.update(moment.unsaved)
        # Otherwise the next call saves more.
        return moment.has_saved(graph.written) and moment.has_generators(step.generators)

    def _spend(self, cost: float) -> None:
        self._spent += cost
        self._account.ledger.spend(cost)
        self._variants.set_up_cost = max(self._spent, self._variants.set_up_cost)

    def _over_budget(self, so_far: float) -> OverBudget:
        """The trace would have cost more than this. The next try waits for twice as much."""
        self._variants.set_up_cost = 2 * so_far
        return self._account.over_budget(2 * so_far)

    def _replay(self, first: bool = False, interpreted: bool = False) -> Outcome | None:
        """Replay the call, and undo that. None if no trace holds."""
        state, picture = self._graph.state, Picture(self._start)
        if not first or self._has_shared_weights:  # Those lie elsewhere now.
            state.adopt(self._before.again())
        self._step.context.followed.load(self._graph.snapshot)
        outcomes = self._outcomes if interpreted else None
        self._interpreted += interpreted
        try:
            with self._services(picture, first):
                results = self._step.replay(self._arguments, self._row, 1, self._signals, outcomes)
            if not results:
                return None
            return self._outcome(results[0], picture)
        finally:
            self._moment.undo()
            self._graph.snapshot.distrust()

    def _judge(self, truth: Outcome, replayed: Outcome | None) -> Outcome:
        """The outcome that counts. It raises if the traces differ from the function."""
        step, graph = self._step, self._graph
        exact = graph.exact and not graph.tree.accelerators
        tolerance = None if exact else graph.tolerance
        suspect = replayed and truth.picture.difference(replayed.picture, tolerance)
        if replayed is not None and suspect is None:
            return self._passed(replayed)

        # Rounding can tip a comparison, but not when the traces run on torch's own kernels.
        def rerun() -> Picture:
            outcome = self._replay(interpreted=True)
            return truth.picture if outcome is None else outcome.picture

        if (traced := self._replay(interpreted=True)) is None:
            return truth
        may_keep = replayed if replayed is not None and step.context.owned else truth
        if difference := truth.picture.difference(traced.picture, tolerance, rerun):
            disturbed = threading.active_count() > 1 and truth.picture.drew_otherwise(
                traced.picture
            )
            if disturbed and step.context.owned:
                return self._passed(may_keep)
            if disturbed:  # The next call shows whether another thread has drawn, or the function.
                step.forget()
                return truth
            raise self._divergence(difference)
        if replayed is None:
            return self._passed(truth)
        if not truth.picture.difference(replayed.picture, tolerance, rerun):
            return self._passed(replayed)
        self._has_passed = True
        step.suspicions += 1  # Rounding does not tip the same way in several calls in a row.
        if step.suspicions == STRIKES:
            step.suspicions = 0
            graph.builder.stop_compiling(
                f"generated code disagrees with Python. {self._since(suspect)}"
            )
        return may_keep

    def _passed(self, kept: Outcome) -> Outcome:
        step = self._step
        self._has_passed = True
        step.suspicions, step.sound_call, step.saved_bytes = 0, self._number, self._moment.nbytes
        self._graph.audit_times.audited(self._interpreted, self._is_new)
        self._account.ledger.forgive_changes()
        if self._is_new:
            self._variants.set_up_cost = self._spent
        return kept

    def _divergence(self, difference: str | None) -> Unfusable:
        if self._is_new:
            return Unfusable(
                f"it does something that tracing cannot see: after a replay, {difference}. No "
                "call was affected"
            )
        return Unfusable(
            f"it depends on something that tracing cannot see. {self._since(difference)}"
        )

    def _since(self, difference: str | None) -> str:
        affected = f"All from call {self._step.sound_call} on may be affected"
        return f"In call {self._number}, {difference}. {affected}"

    def _outcome(self, result: Any, picture: Picture) -> Outcome:
        after, changes = self._before.again(), self._moment.changes()
        after.include_imports(())  # The call may have given a module a new attribute.
        picture.complete(result, after, changes)
        return Outcome(result, changes, picture, after)

    @contextmanager
    def _services(self, picture: Picture, first: bool = False) -> Iterator[None]:
        """Around one run. The calls that a `first` one makes answer those of all later runs."""
        answers = self._answers
        made: list[RecordedCall] = []
        answers.ready.extend(self._made)
        answers.made, answers.closed, answers.witness = made, not first, picture.add_call
        answers.generators = self._moment.list_generators
        try:
            yield
        finally:
            if first:
                self._made, self._exchanges = made, Exchanges(answers.exchanged, answers.aliases)
            answers.reset()
