"""`fuse`, and the object that it returns."""

from __future__ import annotations

import abc
import functools
import numbers
import sys
import weakref
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, TypeVar

import numpy as np
from tensordict import TensorDictBase, is_tensor_collection
from torch import Tensor

from torchrl_ext.errors import UsageError
from torchrl_ext.fusion import PARTS, PLAN_LOG, Plan, WeakRef, report_plan
from torchrl_ext.jit.arguments import Call
from torchrl_ext.jit.calls import Calls
from torchrl_ext.jit.module import fused_module, is_shareable
from torchrl_ext.jit.split import SplittingCalls

P = ParamSpec("P")
R = TypeVar("R")

# The traces of a method keep its instance alive if that leads back to itself, or has `__slots__`.
MAX_INSTANCES = 256


def fuse(function: Callable[P, R]) -> FusedFunction[P, R]:
    """Record a function's tensor ops once, and replay them as compiled code. Also a decorator.

    The function may run a loss, `backward()`, an optimiser and target updates. After each call
    the world is as the plain function would leave it, to within rounding. Python runs the lines
    that no graph can hold. What cannot be fused at all runs as it is written, with one warning.

    Args:
        function: It takes and returns tensors, TensorDicts, numbers and plain containers of them.
            For a module, the result is a module too, and can take its place.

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
    if isinstance(function, FusedFunction):
        return function
    if is_shareable(function):
        return fused_module(function, FusedFunction)
    return FusedFunction(function)


class FusedFunction(Generic[P, R], metaclass=abc.ABCMeta):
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

    def __init__(self, function: Callable[P, R]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function: Any = function
        self._name = getattr(function, "__name__", type(function).__name__).strip("<>")
        self._calls: Calls = SplittingCalls(self._name, {self._name: function})
        self._unbound: FusedFunction[P, R] | None = None
        self._of_instances: dict[int, Calls] = {}

    @property
    def plan(self) -> Plan:
        """How the last call ran."""
        return self._calls.plan

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        calls = self._calls
        if calls.resting > 0:  # Here, as a function that is left to Python may be a very small one.
            calls.resting -= 1
            return self._function(*args, **kwargs)
        try:
            return calls.call(self._function, args, kwargs)
        finally:
            if PLAN_LOG:
                self._report()

    def repeat(self, count: int, /, *args: P.args, **kwargs: P.kwargs) -> list[R]:
        """`[function(*args, **kwargs) for _ in range(count)]`, without Python between the calls."""
        if not isinstance(count, numbers.Integral) or isinstance(count, bool) or count < 0:
            raise UsageError(f"repeat takes a count from 0 up, and was given {count!r:.80}.")
        try:
            return self._calls.run(Call(self._function, args, kwargs), int(count))
        finally:
            if PLAN_LOG:
                self._report()

    def map(
        self, rows: Tensor | np.ndarray | TensorDictBase, /, *args: Any, **kwargs: Any
    ) -> list[R]:
        """`[function(row, *args, **kwargs) for row in rows]`, as `repeat` runs it.

        The rows may be minibatches, or the indices of minibatches.
        """
        if (
            not (isinstance(rows, Tensor | np.ndarray) or is_tensor_collection(rows))
            or not rows.ndim
        ):
            raise UsageError(
                "map takes a tensor, an array or a TensorDict with a first dimension. "
                "Stack the rows."
            )
        call = Call(self._function, (rows, *args), kwargs, mapped=True)
        try:
            return self._calls.run(call, len(rows))
        finally:
            if PLAN_LOG:
                self._report()

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        """As a method, it has traces for each instance, and keeps nothing in that."""
        if instance is None or not hasattr(type(self._function), "__get__") or self._unbound:
            return self
        bound = object.__new__(FusedFunction)
        bound_function = self._function.__get__(instance, owner)
        vars(bound).update(vars(self), __wrapped__=bound_function, __self__=instance)
        bound._function, bound._unbound = bound_function, self
        bound._calls = self._of_instances.get(id(instance)) or self._start_calls_of(instance)
        return bound

    def __eq__(self, other: object) -> bool:
        return type(other) is FusedFunction and self._calls is other._calls

    def __hash__(self) -> int:
        return id(self._calls)

    def __reduce__(self) -> str | tuple[Any, ...]:
        """A copy starts with no traces."""
        if self._unbound is not None:
            return FusedFunction.__get__, (self._unbound, vars(self)["__self__"])
        found: Any = sys.modules.get(self.__module__)
        for part in (name := vars(self).get("__qualname__", "")).split("."):
            found = getattr(found, part, None)
        return name if found is self else (FusedFunction, (self._function,))

    def _report(self) -> None:
        report_plan("function", self._calls, self._function, self.plan)

    def _start_calls_of(self, instance: Any) -> Calls:
        table, key = self._of_instances, id(instance)
        root = instance
        if type(instance).__weakrefoffset__:
            root = WeakRef(weakref.ref(instance, lambda _: table.pop(key, None)))
        if len(table) >= MAX_INSTANCES:
            table.pop(next(iter(table)), None)
        return table.setdefault(
            key, SplittingCalls(self._name, {"self": root, self._name: self._function})
        )


PARTS[FusedFunction] = ("_function",)
