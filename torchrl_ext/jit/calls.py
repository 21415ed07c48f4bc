"""The life of a call."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from torchrl_ext import upstream
from torchrl_ext.errors import SlowPathWarning
from torchrl_ext.fusion import (
    Code,
    HeldSignals,
    Ledger,
    Options,
    OverBudget,
    Plan,
    SetUp,
    Unfusable,
    torch_settings,
)
from torchrl_ext.jit.arguments import Arguments, Call, Experience, has_dense_rows
from torchrl_ext.jit.audit import audit
from torchrl_ext.jit.pattern import Pattern
from torchrl_ext.jit.pytree import MAX_NODES
from torchrl_ext.jit.services import is_inside_function
from torchrl_ext.jit.steady import MISSED, Steady
from torchrl_ext.jit.step import CallStep, Context, NotNow, OneByOne
from torchrl_ext.jit.variants import Variants

MAX_SIGNATURES, MAX_ROW_COUNTS = 8, 2
RARE = "Few calls do, and they run plainly"
OPTIONS = Options(set_up=SetUp.IF_AFFORDABLE)  # Those of `fuse`.


class Calls:
    """The calls of one function.

    Args:
        name: For messages and dumps.
        roots: They name all of the function's state.
        options: By default, those of `fuse`.
        total_calls: See `Context`.
        owner: Likewise.
        shares: Likewise. It makes this a piece of another function, which warns for it.

    Attributes:
        resting: How many more calls are left to Python unseen, as replays have been losing.
        on_refusal: Is told why calls are left to Python, once for each reason.
        warns: Whether the user is yet to be told so.
    """

    def __init__(
        self,
        name: str,
        roots: dict[str, object],
        options: Options | None = None,
        total_calls: int = 0,
        owner: object = None,
        shares: Ledger | None = None,
    ) -> None:
        self._context = Context(name, options or OPTIONS, total_calls, owner, shares)
        self._roots = roots
        self.on_refusal: Callable[[Unfusable], None] = lambda _: None
        self._account = self._context.account
        self.resting = self._resting_runs = 0  # Longer runs than those may still pay.
        self._variants: dict[Hashable, Variants | None] = {}
        self._experience = Experience()
        self._told: set[str] = set()
        self._row_counts: set[int] = set()
        self._objects: dict[str, object] = {}  # Those among the arguments that are state.
        self._last_objects: list[Any] = []
        self._refusal = upstream.obstacle(with_torchrl=False)
        self._latest: CallStep | str | None = self._refusal  # The last call's step, or why none.
        self.warns = shares is None
        self._steady: list[Steady] = []
        self._novel = 0  # Calls in a row with arguments of a new kind.
        self._calls, self._lock = 0, threading.Lock()

    @property
    def plan(self) -> Plan:
        if isinstance(latest := self._latest, str):
            return Plan("stock", latest)
        if latest is None:
            return Plan("fused", "it has not been called yet")
        if not latest.has_traces:
            return Plan("fused", "it is still being traced")
        builder = latest.graph.builder
        rare = () if latest.rare is None else (f"{latest.rare}. {RARE}",)
        reason = "; ".join([*builder.notes, *rare]) or "the whole function runs as one graph"
        return Plan("fused", reason, builder.compiled, rare, parts=(*builder.notes, *rare))

    @property
    def notes(self) -> list[str]:
        """Why an accelerator's part of the last call was not one compiled graph."""
        return list(self._latest.graph.builder.notes) if isinstance(self._latest, CallStep) else []

    def repeat(self, function: Callable[[], Any], count: int) -> list[Any]:
        return self.run(Call(function, (), {}), count)

    def call(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Make one call."""
        if self._steady and not is_traced() and self._lock.acquire(False):
            try:
                settings = _settings()
                for steady in self._steady:
                    if steady.settings == settings:
                        result = steady.call(args, kwargs)
                        if result is not MISSED:
                            self._latest = steady.step
                            return result
            finally:
                self._lock.release()
        return self.run(Call(function, args, kwargs), 1, depth=2)[0]

    def run(self, call: Call, count: int, depth: int = 1) -> list[Any]:
        """Make `count` calls, and give their results. The user's frame is `depth` above."""
        if call.mapped and (isinstance(call.args[0], np.ndarray) or not self._has_graph_for(count)):
            return [self.call(*call.single(i)[:3]) for i in range(count)]
        results: list[Any] = []
        reason = self._refusal
        rests = self.resting > 0 and count <= self._resting_runs
        # Inside another trace it is part of that one, and a second thread does not wait.
        if reason or rests or is_traced() or not self._lock.acquire(blocking=False):
            self.resting -= count if rests else 0
            results += [call.single(i).make() for i in range(count)]
        else:
            try:
                self._calls += sum(steady.report() for steady in self._steady)
                reason = self._run(call, count, results)
                reason = self._weigh(count, reason)
            finally:
                self._context.services.answers.reset()
                self._calls += count
                self._lock.release()
        self._warn(reason, depth)  # Only now: if the function has raised, it was at fault.
        return results

    def notice_code(self, codes: Iterable[Code]) -> None:
        """Learn from a plain call's code, so that the first trace leaves out what none names."""
        self._context.known_code.update((each[0], each) for each in codes)

    def notice_arguments(self, args: tuple[Any, ...]) -> None:
        """Learn from the arguments of a plain call, so that the first trace knows what varies."""
        with suppress(Unfusable):
            Arguments(Call(len, args, {}), self._experience)

    def _tell(self, refusal: Unfusable) -> None:
        if str(refusal) not in self._told:
            self._told.add(str(refusal))
            self.on_refusal(refusal)

    def _warn(self, reason: str | None, depth: int) -> None:
        if reason and self.warns:
            self.warns = False
            message = f"torchrl_ext: {self._context.name} runs unfused: {reason}."
            warnings.warn(message, SlowPathWarning, stacklevel=3 + depth)

    def _weigh(self, count: int, reason: str | None) -> str | None:
        """After a run that had this reason for plain calls. Gives that, or the reason to rest."""
        calls, why = self._account.end_run()
        if why is not None:
            self.resting, self._resting_runs, self._steady = calls, 2 * count, []
            if reason is None:
                self._tell(why)
            self._latest = reason = reason or str(why)
        return reason

    def _run(self, call: Call, count: int, results: list[Any]) -> str | None:
        """Add the results. Returns why some of the calls were plain ones, if they had to be."""
        one_by_one, reason = call.mapped and count > 0 and not has_dense_rows(call.args[0]), None
        while len(results) < count and reason is None:
            variants, done = None, len(results)
            self._account.ledger.promised = count - done - 1
            try:
                arguments = self._flatten(call.single(done) if one_by_one else call)
                variants = self._variants_for(arguments, count)
                if variants is None:
                    results.append(call.single(done).make())
                    self._account.ran_plainly(1)
                elif variants.one_by_one:
                    one_by_one = True
                else:
                    self._advance(variants, arguments, 1 if one_by_one else count - done, results)
            except OneByOne:
                assert variants is not None
                variants.one_by_one, variants.steps = True, []
            except NotNow as obstacle:
                reason = str(obstacle)
            except Unfusable as refusal:
                may_pass = isinstance(refusal, OverBudget) and not self._context.owned
                reason = self._refuse(None if may_pass else variants, str(refusal))
                self._tell(refusal)
        self._latest = reason or self._latest
        self._account.ran_plainly(count - len(results))
        results += [self._call_plainly(call.single(i)) for i in range(len(results), count)]
        return reason

    def _call_plainly(self, call: Call) -> Any:
        services = self._context.services
        if not services.answers.ready:
            return self._call_instead(call)
        with services.reported(), self._context.timers():
            return call.make()

    def _call_instead(self, call: Call) -> Any:
        """One that has been refused."""
        return call.make()

    def _advance(
        self, variants: Variants, arguments: Arguments, count: int, results: list[Any]
    ) -> None:
        """Replay as many calls as the traces hold for. If that is none, audit one.

        A path that is refused runs plainly, for as long as few calls take it.
        """
        answers, row = self._context.services.answers, len(results)
        self._steady = [each for each in self._steady if each.variants is not variants]
        with HeldSignals(every=not self._context.owned) as signals:
            self._latest = step = variants.choose(arguments)
            may_replay = step.has_traces and not answers.ready
            if may_replay and arguments.call.mapped and not step.facts.may_repeat:
                raise OneByOne
            if may_replay and not step.audit_is_due:
                results += step.replay(arguments, row, count, signals)
                answers.ready.extend(step.graph.missed_calls)  # Those of a call that did not end.
                if done := len(results) - row:
                    self._account.ledger.forgive_changes()
                    step.replays += done
                    self._account.replayed(step.graph, done, step.load_cost)
                    if count == 1 and not (arguments.call.mapped or self._context.owned):
                        self._make_steady(variants, step, arguments)
                    return
                may_replay = False
            if may_replay or step.rare is None:
                self._account.ledger.steps += 1
                number = self._calls + row
                try:
                    return audit(variants, step, arguments, number, signals, may_replay, results)
                except Unfusable as refusal:
                    is_of_this_path = refusal.names_a_line and not isinstance(refusal, OverBudget)
                    if self._context.owned or not is_of_this_path:
                        raise
                    step.rare = refusal
        step.misses += 1
        if not step.mostly_replays:
            raise step.rare
        if len(results) == row:
            results.append(self._call_plainly(arguments.call.single(row)))
            self._account.ran_plainly(1)

    def _make_steady(self, variants: Variants, step: CallStep, arguments: Arguments) -> None:
        single = step.graph.single_steps()
        if single is None or step.copies.large or step.disturbed or step.facts.given_memory:
            return
        variants.pattern = pattern = variants.pattern or Pattern(arguments)
        if pattern.is_usable:
            calls = self._account.steady_calls(step.graph, step.load_cost, step.audit_terms)
            self._steady.insert(0, Steady(variants, step, pattern, _settings(), single, calls))

    def _has_graph_for(self, rows: int) -> bool:
        """Each number of rows needs its own. Any further one is left to the graph for one row."""
        if rows and len(self._row_counts) < MAX_ROW_COUNTS:
            self._row_counts.add(rows)
        return rows in self._row_counts

    def _flatten(self, call: Call) -> Arguments:
        values = MAX_NODES  # If they are refused, it is for their number.
        try:
            values = (arguments := Arguments(call, self._experience)).count
        finally:
            self._account.flattened(values)
        if _is_under_a_mode():
            raise NotNow(
                "it is called under a mode that has to see its ops, such as anomaly detection or "
                "vmap. Leave that mode to get the graph back"
            )
        return arguments

    def _variants_for(self, arguments: Arguments, count: int) -> Variants | None:
        """None at the first sight of further arguments, which may never come again."""
        settings = arguments.call.mapped, torch.is_grad_enabled(), torch_settings()
        key = arguments.structure, tuple(map(id, arguments.objects)), settings
        if (variants := self._variants.get(key)) is not None:
            if variants.refusal:
                raise NotNow(variants.refusal)
            self._novel = 0
            return variants
        arguments.check(count)
        last, self._last_objects = self._last_objects, arguments.objects
        fresh = tuple(type(each) for each in arguments.objects if id(each) not in map(id, last))
        known = sum(each is not None for each in self._variants.values())
        if known >= MAX_SIGNATURES or (self._novel >= MAX_SIGNATURES and key not in self._variants):
            raise Unfusable(
                f"its arguments come in more than {MAX_SIGNATURES} shapes or kinds. Pad them, or "
                "use fewer sizes",
                about=fresh or None,
            )
        if known and count == 1 and key not in self._variants:
            if len(self._variants) > 1024:
                self._variants = {k: v for k, v in self._variants.items() if v is not None}
            self._variants[key], self._novel = None, self._novel + 1
            return None
        objects = {self._name_of(each, arguments.call): each for each in arguments.objects}
        objects |= {kind.__name__: kind for kind in arguments.kinds if kind not in (list, tuple)}
        self._variants[key] = variants = Variants(self._context, {**self._roots, **objects})
        return variants

    def _name_of(self, value: object, call: Call) -> str:
        """One for all kinds of arguments, as what is followed goes by its path."""
        for name, known in self._objects.items():
            if known is value:
                return name
        stem = name = _names_of(call).get(id(value), "argument")
        if name in self._objects or name in self._roots:
            name = f"{stem}_{len(self._objects)}"
        self._objects[name] = value
        return name

    def _refuse(self, variants: Variants | None, reason: str) -> str:
        if ". " not in reason:
            reason += ". Move that out of the fused function, or do it with torch's ops"
        if variants is not None:
            if variants.steps:
                variants.steps[0].graph.dump.refusal(reason)
            variants.refusal, variants.steps = reason, []
        return reason


def _names_of(call: Call) -> dict[int, str]:
    """Those of the arguments, by their ids, for messages."""
    code = getattr(call.function, "__code__", None)
    names = code.co_varnames[hasattr(call.function, "__self__") : code.co_argcount] if code else ()
    return {id(value): name for name, value in zip(names, call.args, strict=False)}


def _settings() -> Hashable:
    """All that a `Steady` has to be called under again. Its program is made for one thread."""
    return torch.is_grad_enabled(), torch_settings(), _is_under_a_mode(), threading.get_ident()


def is_traced() -> bool:
    recorded = torch._C._len_torch_dispatch_stack() or torch.compiler.is_compiling()
    return bool(recorded) or is_inside_function()


def _is_under_a_mode() -> bool:
    """Each of these has to see the function's own ops."""
    if torch._C._len_torch_function_stack():
        modes = torch.overrides._get_current_function_mode_stack()
        if any(type(mode).__name__ != "DeviceContext" for mode in modes):
            return True
    return (
        torch.is_anomaly_enabled()
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        or torch._C._autograd._top_saved_tensors_default_hooks(False) is not None
    )
