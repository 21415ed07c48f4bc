"""Counts the work of a step: Python's calls, torch's ops, and what their kernels handle."""

from __future__ import annotations

import sys
import types
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch

from torchrl_ext import upstream
from torchrl_ext.fusion.ir import schemas
from torchrl_ext.fusion.state.settings import visible_code

TorchDispatchMode: Any = upstream.find("torch.utils._python_dispatch:TorchDispatchMode", object)

T = TypeVar("T")

# Calls in these modules are made only because the step is being watched.
_MACHINERY = (
    *("torchrl_ext.fusion.", "torchrl_ext.jit.", "torch._ops", "torch._compile", "torch._dynamo"),
    *("torch.overrides", "torch.utils._python_dispatch", "contextlib"),
)


@dataclass
class Work:
    """That of one step, without its callbacks.

    Attributes:
        calls: Of Python's functions.
        ops: Those that run a kernel.
        views: The other ops.
        tracked: Those with kernels that autograd records.
        unrolled: How many of all those a trace has in the place of one op of the plain step.
        nbytes: What the ops on the CPU write.
        flops: Of the matrix multiplications and convolutions on the CPU.
        launches: The ops on an accelerator.
        kinds: The distinct ops and sizes on the CPU. Each needs about one generated kernel.
    """

    calls: int = 0
    ops: int = 0
    views: int = 0
    tracked: int = 0
    unrolled: int = 0
    nbytes: int = 0
    flops: int = 0
    launches: int = 0
    kinds: set[Hashable] = field(default_factory=set)

    def add_op(self, target: Any, args: tuple[Any, ...], result: Any) -> None:
        if target.is_view or schemas.only_reshapes(target):
            self.views += 1
            return
        self.ops += 1
        name, given = schemas.name_of(target), list(schemas.tensors_in(args))
        self.tracked += torch.is_grad_enabled() and any(each.requires_grad for each in given)
        made = [each for each in schemas.tensors_in([result]) if not each.is_nested]
        if schemas.writes_at_indices(target):  # It names all of a table, but visits only some.
            made = given[-1:]
        if not all(each.is_cpu for each in made):
            self.launches += 1
            return
        self.kinds.add((target, *(each.shape for each in made)))
        self.nbytes += sum(each.numel() * each.itemsize for each in made)
        if name in ("mm", "addmm", "bmm", "baddbmm"):
            self.flops += 2 * made[0].numel() * given[-1].shape[-2]
        elif name == "convolution":
            self.flops += 2 * made[0].numel() * given[1].shape[1:].numel()
        elif name == "convolution_backward":
            self.flops += 4 * given[0].numel() * given[2].shape[1:].numel()


def is_step_code(frame: types.FrameType) -> bool:
    return not str(frame.f_globals.get("__name__")).startswith(_MACHINERY)


class Meter(TorchDispatchMode):
    """Counts the work of a plain step, for a few times its cost. It changes no result."""

    def __init__(self) -> None:
        super().__init__()
        self.work, self._paused = Work(), False

    def run(self, function: Callable[[], T]) -> T:
        with visible_code(), self, profiled(self._on_event):
            return function()

    @contextmanager
    def paused(self) -> Iterator[None]:
        was, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = was

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if not self._paused:
            with self.paused(), torch._C.DisableTorchFunction():
                self.work.add_op(func, args, result)
        return result

    def _on_event(self, frame: types.FrameType, event: str, argument: Any) -> None:
        if event == "call" and not self._paused and is_step_code(frame):
            self.work.calls += 1


@contextmanager
def profiled(function: Callable[[types.FrameType, str, Any], object]) -> Iterator[None]:
    """Inside, this is the thread's profile function."""
    previous: Any = sys.getprofile()
    sys.setprofile(function)
    try:
        yield
    finally:
        sys.setprofile(previous if callable(previous) else None)
        if hasattr(previous, "enable"):  # cProfile cannot be put back by setprofile.
            previous.enable()
