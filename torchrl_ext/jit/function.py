"""`fuse`, and the object that it returns."""

from __future__ import annotations

import functools
import inspect
import itertools
import math
import sys
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext, suppress
from typing import Any, Generic, ParamSpec, TypeVar

import torch
from tensordict import TensorDictBase, is_tensor_collection
from torch import Tensor

from torchrl_ext import upstream
from torchrl_ext.errors import UsageError
from torchrl_ext.fusion import (
    PARTS,
    Aliased,
    CallLoop,
    OutputBuffer,
    Plan,
    Retry,
    StateChanged,
    Unfusable,
    storage_id,
    torch_settings,
)
from torchrl_ext.jit.numbers import current
from torchrl_ext.jit.pytree import Flattener, Unflattener
from torchrl_ext.jit.step import Arguments, CallStep, Context, Mode
from torchrl_ext.jit.variants import TRACE, Variants

P = ParamSpec("P")
R = TypeVar("R")

MAX_SIGNATURES = 8
MAX_COPIED_BYTES = 64 << 20  # Copying more of the CPU's memory takes longer than any Python saved.
MUTATIONS = 4  # Calls in a row that may change one Python object, as when they fill caches.
ALIASED = "it writes memory that an argument shares with another tensor. Pass a clone"


def fuse(function: Callable[P, R]) -> FusedFunction[P, R]:
    """Record a function's tensor ops once, and replay them as compiled code. Also a decorator.

    The function may run a loss, `backward()`, an optimiser and target updates. After each call
    the world is as the plain function would leave it, to within rounding. What cannot be fused
    runs as it is written, with one warning.

    Args:
        function: It takes and returns tensors, TensorDicts, numbers and plain containers of them.

    Examples:
        >>> import torch
        >>> from torchrl_ext import fuse
        >>> model = torch.nn.Linear(3, 1)
        >>> optimizer = torch.optim.Adam(model.parameters())
        >>> @fuse
        ... def update(x, y):
        ...     loss = (model(x) - y).square().mean()
        ...     optimizer.zero_grad()
        ...     loss.backward()
        ...     optimizer.step()
        ...     return loss.item()
        >>> losses = [update(torch.randn(8, 3), torch.ones(8, 1)) for _ in range(5)]
        >>> update.plan.path
        'fused'
    """
    if not callable(function):
        raise UsageError(f"fuse takes a function or a module, and was given {function!r:.80}.")
    return function if isinstance(function, FusedFunction) else FusedFunction(function)


class FusedFunction(Generic[P, R]):
    """What `fuse` returns. Call it as the function, or many times over with `repeat` and `map`.

    Attributes:
        plan: How its last call ran.

    Examples:
        >>> import torch
        >>> from torchrl_ext import fuse
        >>> total = torch.zeros(())
        >>> add = fuse(lambda row: total.add_(row.sum()).item())
        >>> add.map(torch.ones(3, 2))
        [2.0, 4.0, 6.0]
        >>> add.repeat(2, torch.ones(2))
        [8.0, 10.0]
    """

    def __init__(
        self,
        function: Callable[P, R],
        roots: dict[str, object] | None = None,
        configure: Callable[[CallLoop], None] | None = None,
        name: str | None = None,
        sealed: Sequence[object] = (),
    ) -> None:
        """`roots` name all of the function's state, and `sealed` objects hold none of it.

        `configure` is given each loop.
        """
        functools.update_wrapper(self, function, updated=())
        name = name or getattr(function, "__name__", type(function).__name__).strip("<>")
        self._context = Context(function, name, sealed)
        self._roots = roots or {name: function}
        self._configure = configure or _compile
        self._variants: dict[Hashable, Variants | None] = {}
        self._numbers: dict[int, Any] = {}  # By their order in the arguments; None if they vary.
        self._mutations: Counter[str] = Counter()
        self._refusal = upstream.obstacle()
        self._latest: CallLoop | str | None = None  # The last call's loop, or why it had none.
        self._warned = False
        self._novel = 0  # Calls in a row with arguments of a new kind.
        self._calls, self._lock = 0, threading.Lock()

    @property
    def plan(self) -> Plan:
        """How the last call ran."""
        if isinstance(latest := self._refusal or self._latest, str):
            return Plan("stock", latest)
        if latest is None:
            return Plan("fused", "it has not been called yet")
        reason = "; ".join(latest.builder.notes) or "the whole function runs as one graph"
        return Plan("fused", reason, latest.builder.compiled)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self._run("call", 1, args, kwargs)[0]

    def repeat(self, count: int, /, *args: P.args, **kwargs: P.kwargs) -> list[R]:
        """`[function(*args, **kwargs) for _ in range(count)]`, without Python between the calls.

        Each call gets its own shallow copy of the containers among the arguments.
        """
        if type(count) is not int or count < 0:
            raise UsageError(f"repeat takes a count from 0 up, and was given {count!r:.80}.")
        return self._run("repeat", count, args, kwargs)

    def map(self, rows: Tensor | TensorDictBase, /, *args: Any, **kwargs: Any) -> list[R]:
        """`[function(row, *args, **kwargs) for row in rows]`, as `repeat` runs it.

        The rows may be minibatches, or the indices of minibatches.
        """
        if not (isinstance(rows, Tensor) or is_tensor_collection(rows)) or not rows.ndim:
            raise UsageError(
                "map takes a tensor or a TensorDict with a first dimension. Stack the rows."
            )
        return self._run("map", len(rows), (rows, *args), kwargs)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        """As a method, each instance gets its own."""
        function = self._context.function
        if instance is None or not inspect.isfunction(function):
            return self
        key = f"fused {function.__qualname__}"
        bound = vars(instance).get(key)
        if bound is None or getattr(bound.__wrapped__, "__self__", None) is not instance:
            roots = {"self": instance, function.__name__: function}
            bound = FusedFunction(function.__get__(instance), roots)
            vars(instance)[key] = bound
        return bound

    def __reduce__(self) -> str | tuple[Any, ...]:
        """A copy starts with no traces."""
        name = vars(self).get("__qualname__", "")
        if getattr(sys.modules.get(self.__module__), name, None) is self:
            return name
        return FusedFunction, (self._context.function,)

    def _run(self, mode: Mode, count: int, args: Any, kwargs: dict[str, Any]) -> list[R]:
        results: list[R] = []
        if self._refusal:
            self._warn(self._refusal)
        # Inside another trace it is part of that one, and a second thread does not wait.
        if self._refusal or _is_traced() or not self._lock.acquire(blocking=False):
            return [self._call_plainly(mode, i, args, kwargs) for i in range(count)]
        services = self._context.services
        try:
            while len(results) < count:
                reason = variants = None
                try:
                    arguments = self._flatten(mode, args, kwargs)
                    if (variants := self._variants_for(arguments, count)) is not None:
                        self._call_fused(variants, arguments, count, results)
                except Unfusable as refusal:
                    reason = str(refusal)
                    if ". " not in reason:
                        reason += ". Move that out of the fused function, or do it with torch's ops"
                except Aliased:  # The next call's arguments may be fine.
                    reason, variants = ALIASED, None
                for _ in range(count - len(results) if reason else len(results) < count):
                    with services.watched(None) if services.pending else nullcontext():
                        results.append(self._call_plainly(mode, len(results), args, kwargs))
                if reason:  # Only now: if the function has raised, the fault was not ours.
                    self._latest = reason
                    self._warn(reason)
                    if variants is not None:
                        variants.refusal, variants.steps = reason, []
        finally:
            services.pending.clear()
            self._calls += count
            self._lock.release()
        return results

    def _flatten(self, mode: Mode, args: Any, kwargs: dict[str, Any]) -> Arguments:
        numbers, order = self._numbers, itertools.count()

        def varies(value: Any) -> bool:
            if numbers.setdefault(i := next(order), value) != value:
                numbers[i] = None
            return numbers[i] is None

        flat = Flattener(varies)
        structure = flat.add((args, kwargs))
        for each in flat.objects:
            if is_tensor_collection(each) or type(each).__module__ == "numpy":
                raise Unfusable(
                    f"it is given a {type(each).__name__}. Pass tensors and plain TensorDicts, "
                    "as to_tensordict(), exclude() or torch.as_tensor() give them"
                )
        return Arguments(mode, structure, flat)

    def _variants_for(self, arguments: Arguments, count: int) -> Variants | None:
        """None at the first sight of further arguments, which may never come again."""
        mode, structure, flat = arguments
        settings = torch.is_grad_enabled(), torch_settings()
        key = mode, structure, tuple(map(id, flat.objects)), settings
        if (variants := self._variants.get(key)) is not None:
            if variants.refusal:
                raise Unfusable(variants.refusal)
            self._novel = 0
            return variants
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
        objects = {f"argument{known or ''}[{i}]": each for i, each in enumerate(flat.objects)}
        variants = Variants(self._context, {**self._roots, **objects}, self._configure)
        copied = sum(t.nbytes for t in flat.leaves if type(t) is Tensor and t.is_cpu)
        if copied > MAX_COPIED_BYTES * count:
            variants.refusal = (
                f"its arguments have {copied >> 20} MiB, which each call would copy. Pass one "
                "minibatch, or use map()"
            )
        self._variants[key] = variants
        return self._variants_for(arguments, count)

    def _call_fused(
        self, variants: Variants, arguments: Arguments, count: int, results: list[R]
    ) -> None:
        """Add results until there are `count`, or until the next call has to be a plain one."""
        flat, stand_ins = arguments.flat, self._context.stand_ins
        tensors = [leaf for leaf in flat.leaves if type(leaf) is Tensor]
        while len(results) < count:
            step, output, done = None, OutputBuffer(count - len(results)), 0
            try:
                stand_ins.enter()
                try:
                    step = variants.choose(arguments)
                    if step.written and _is_shared(step, flat, tensors):
                        raise Aliased
                    step.load(flat.leaves, tensors, len(results))
                    self._latest, step.loop.safety_net.batch = step.loop, self._calls + len(results)
                    try:
                        step.loop.fill(output, tensors)
                    finally:
                        done = step.loop.filled
                finally:
                    stand_ins.exit()
            except StateChanged as change:
                if not self._learn(variants, change):
                    return
            except Aliased:
                raise
            except Retry:
                pass
            finally:
                if step is not None and done:
                    results += step.finish(output, done, flat.nodes)
                    variants.replayed(done)
                    self._mutations.clear()

    def _learn(self, variants: Variants, change: StateChanged) -> bool:
        """Says whether stand-ins now cover some of what a step has changed."""
        stand_ins, found = self._context.stand_ins, (change.before, change.after, change.paths)
        if stand_ins.follow_logs(*found) or stand_ins.follow_numbers(*found, change.before):
            return True
        variants.spend(TRACE, change.paths[0])
        self._mutations.update(change.paths)
        ((path, times),) = self._mutations.most_common(1)
        if times >= MUTATIONS:
            raise Unfusable(
                f"it changes {path}, which is Python state. Change that outside the function, or "
                "keep it in a tensor"
            )
        return False

    def _call_plainly(self, mode: Mode, index: int, args: Any, kwargs: dict[str, Any]) -> R:
        if mode != "call":
            with suppress(Unfusable):  # They are beyond the limits of size, and stay as they are.
                structure = (flat := Flattener()).add((args, kwargs))
                args, kwargs = Unflattener(flat.leaves, flat.objects).build(structure)
        if mode == "map":
            args = (args[0][index], *args[1:])
        return self._context.function(*args, **kwargs)

    def _warn(self, reason: str) -> None:
        if not self._warned:
            self._warned = True
            warnings.warn(
                f"torchrl_ext: {self._context.name} runs unfused: {reason}.", stacklevel=4
            )


PARTS[FusedFunction] = ("__wrapped__",)


def _compile(loop: CallLoop) -> None:
    loop.builder.compile, loop.builder.steps_ahead = True, math.inf


def _is_traced() -> bool:
    recorded = torch._C._len_torch_dispatch_stack() or torch.compiler.is_compiling()
    return bool(recorded) or current.texts is not None


def _is_shared(step: CallStep, flat: Flattener, tensors: list[Tensor]) -> bool:
    """Whether an argument that the step writes lies in the same memory as another, or as state."""
    storages, state = list(map(storage_id, tensors)), step.loop.storages()[0]
    written = [storage_id(flat.nodes[i]) for i in step.written]
    return any(each in state or storages.count(each) > 1 for each in written)
