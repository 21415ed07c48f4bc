"""The life of a call."""

from __future__ import annotations

import itertools
import math
import threading
import warnings
from collections.abc import Callable, Hashable
from contextlib import nullcontext
from typing import Any

import torch

from torchrl_ext import upstream
from torchrl_ext.fusion import Builder, HeldSignals, Plan, Unfusable, torch_settings
from torchrl_ext.jit.arguments import Arguments, Call, has_dense_rows
from torchrl_ext.jit.audit import audit
from torchrl_ext.jit.services import is_inside_function
from torchrl_ext.jit.pattern import Pattern
from torchrl_ext.jit.steady import MISSED, Steady
from torchrl_ext.jit.step import CallStep, Context, NotNow, OneByOne
from torchrl_ext.jit.variants import Variants

MAX_SIGNATURES = 8


def compile_all(builder: Builder) -> None:
    builder.compile, builder.steps_ahead = True, math.inf


class Calls:
    """The calls of one function.

    Args:
        name: For messages and dumps.
        roots: They name all of the function's state.
        configure: Is given the builder of each graph.
        owner: See `Context`.
    """

    def __init__(
        self,
        name: str,
        roots: dict[str, object],
        configure: Callable[[Builder], None] | None = None,
        owner: object = None,
    ) -> None:
        self._context, self._roots = Context(name, configure or compile_all, owner), roots
        self._variants: dict[Hashable, Variants | None] = {}
        self._numbers: dict[int, Any] = {}  # By their order in the arguments; None if they vary.
        self._refusal = upstream.obstacle(with_torchrl=False)
        self._latest: CallStep | str | None = self._refusal  # The last call's step, or why none.
        self._warned = False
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
        reason = "; ".join(builder.notes) or "the whole function runs as one graph"
        return Plan("fused", reason, builder.compiled)

    @property
    def notes(self) -> list[str]:
        """Why an accelerator's part of the last call was not one compiled graph."""
        return list(self._latest.graph.builder.notes) if isinstance(self._latest, CallStep) else []

    def repeat(self, function: Callable[[], Any], count: int) -> list[Any]:
        return self.run(Call(function, (), {}), count)

    def call(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if self._steady and not _is_traced() and self._lock.acquire(False):
            try:
                settings = _settings()
                for steady in self._steady:
                    if steady.settings == settings:
                        if (result := steady.call(args, kwargs)) is not MISSED:
                            self._latest = steady.step
                            return result
            finally:
                self._lock.release()
        return self.run(Call(function, args, kwargs), 1)[0]

    def run(self, call: Call, count: int) -> list[Any]:
        """Make `count` calls, and give their results."""
        results: list[Any] = []
        reason = self._refusal
        # Inside another trace it is part of that one, and a second thread does not wait.
        if reason or _is_traced() or not self._lock.acquire(blocking=False):
            results += [call.single(i).make() for i in range(count)]
        else:
            try:
                reason = self._run(call, count, results)
            finally:
                self._context.services.answers.reset()
                self._calls += count
                self._lock.release()
        if reason and not self._warned:  # Only now: if the function has raised, it was at fault.
            self._warned = True
            warnings.warn(
                f"torchrl_ext: {self._context.name} runs unfused: {reason}.", stacklevel=4
            )
        return results

    def _run(self, call: Call, count: int, results: list[Any]) -> str | None:
        """Add the results. Returns why some of the calls were plain ones, if they had to be."""
        one_by_one, reason = call.mapped and count > 0 and not _can_map(call), None
        while len(results) < count and reason is None:
            variants, done = None, len(results)
            try:
                arguments = self._flatten(call.single(done) if one_by_one else call)
                variants = self._variants_for(arguments, count)
                if variants is None:
                    results.append(call.single(done).make())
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
                reason = self._refuse(variants, str(refusal))
        self._latest = reason or self._latest
        services = self._context.services
        for i in range(len(results), count):
            with services.reported() if services.answers.ready else nullcontext():
                results.append(call.single(i).make())
        return reason

    def _advance(
        self, variants: Variants, arguments: Arguments, count: int, results: list[Any]
    ) -> None:
        """Replay as many calls as the traces hold for. If that is none, audit one."""
        answers, row = self._context.services.answers, len(results)
        self._steady = [each for each in self._steady if each.variants is not variants]
        with HeldSignals(every=not self._context.owned) as signals:
            self._latest = step = variants.choose(arguments)
            may_replay = step.has_traces and not answers.ready
            if may_replay and arguments.call.mapped and not step.may_repeat:
                raise OneByOne
            if may_replay and not step.audit_is_due:
                results += step.replay(arguments, row, count, signals)
                answers.ready.extend(step.graph.missed_calls)  # Those of a call that did not end.
                if len(results) > row:
                    variants.replayed(len(results) - row)
                    if count == 1 and not arguments.call.mapped and not step.copies.large and (single := step.graph.single_steps()):
                        variants.pattern = variants.pattern or Pattern(arguments)
                        if variants.pattern.is_usable:
                            self._steady.insert(0, Steady(variants, step, variants.pattern, _settings(), single, 1e9))
                    return
                may_replay = False
            audit(variants, step, arguments, self._calls + row, signals, may_replay, results)

    def _flatten(self, call: Call) -> Arguments:
        numbers, order = self._numbers, itertools.count()

        def varies(value: Any) -> bool:
            if numbers.setdefault(i := next(order), value) != value:
                numbers[i] = None
            return numbers[i] is None

        _check_modes()
        return Arguments(call, varies)

    def _variants_for(self, arguments: Arguments, count: int) -> Variants | None:
        """None at the first sight of further arguments, which may never come again."""
        settings = arguments.call.mapped, torch.is_grad_enabled(), torch_settings()
        key = arguments.structure, tuple(map(id, arguments.objects)), settings
        if (variants := self._variants.get(key)) is not None:
            if variants.refusal:
                raise Unfusable(variants.refusal)
            self._novel = 0
            return variants
        arguments.check(count)
        known = sum(each is not None for each in self._variants.values())
        if known >= MAX_SIGNATURES or (self._novel >= MAX_SIGNATURES and key not in self._variants):
            raise Unfusable(
                f"its arguments come in more than {MAX_SIGNATURES} shapes or kinds. Pad them, or "
                "use fewer sizes"
            )
        if known and count == 1 and key not in self._variants:
            if len(self._variants) > 1024:
                self._variants = {k: v for k, v in self._variants.items() if v is not None}
            self._variants[key], self._novel = None, self._novel + 1
            return None
        objects = {f"argument{known or ''}[{i}]": each for i, each in enumerate(arguments.objects)}
        objects |= {kind.__name__: kind for kind in arguments.kinds if kind not in (list, tuple)}
        self._variants[key] = variants = Variants(self._context, {**self._roots, **objects})
        return variants

    def _refuse(self, variants: Variants | None, reason: str) -> str:
        if ". " not in reason:
            reason += ". Move that out of the fused function, or do it with torch's ops"
        if variants is not None:
            if variants.steps:
                variants.steps[0].graph.dump.refusal(reason)
            variants.refusal, variants.steps = reason, []
        return reason


def _can_map(call: Call) -> bool:
    try:
        return has_dense_rows(call.args[0])
    except Unfusable:
        return False


def _settings() -> Hashable:
    _check_modes()
    return torch.is_grad_enabled(), torch_settings()


def _is_traced() -> bool:
    recorded = torch._C._len_torch_dispatch_stack() or torch.compiler.is_compiling()
    return bool(recorded) or is_inside_function()


def _check_modes() -> None:
    """Each of these has to see the function's own ops."""
    modes = torch.overrides._get_current_function_mode_stack()
    if (
        torch.is_anomaly_enabled()
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        or torch._C._autograd._top_saved_tensors_default_hooks(False) is not None
        or any(type(mode).__name__ != "DeviceContext" for mode in modes)
    ):
        raise NotNow(
            "it is called under a mode that has to see its ops, such as anomaly detection or "
            "vmap. Leave that mode to get the graph back"
        )
