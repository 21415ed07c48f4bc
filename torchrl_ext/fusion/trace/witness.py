"""Watches a real call without changing anything about it."""

from __future__ import annotations

import functools
import re
import sys
import types
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch.nn import RNNBase

from torchrl_ext.devices.resolve import BACKENDS
from torchrl_ext.fusion.errors import TOO_LARGE, Unfusable
from torchrl_ext.fusion.state.kinds import is_library
from torchrl_ext.fusion.state.settings import visible_code
from torchrl_ext.fusion.state.snapshot import Snapshot
from torchrl_ext.fusion.trace.watch import (
    HIDDEN_DROPOUT,
    MOVES_WEIGHTS,
    Watch,
    call_step,
    locate,
    stack_of,
)

MAX_CALLS = 1_000_000  # Several times those of a step with as many ops as a trace may have.
MAX_OBSTACLES = 256

_RECURRENT = {"lstm", "gru", "rnn_tanh", "rnn_relu"}


class Witness(Watch):
    """A `Watch` that never raises. It notes each thing that cannot be replayed.

    Args:
        snapshot: The state before the call.
        is_callers: Says of an error that a signal handler has raised it.
        affordable: How many calls are worth watching.

    Attributes:
        refusal: It names the first such thing, and lists all as its obstacles.
        is_over_budget: Whether it was only the number of calls.
    """

    def __init__(
        self, snapshot: Snapshot, is_callers: Callable[[BaseException], bool], affordable: float
    ) -> None:
        super().__init__(snapshot, self.refuse)
        self.refusal: Unfusable | None = None
        self.is_over_budget, self._most = False, min(affordable, MAX_CALLS)
        self._kernel: types.FrameType | None = None
        self._watching, self._is_callers, self._is_calling = ExitStack(), is_callers, False

    @property
    def has_warned(self) -> bool:
        """Whether a warning was shown that has not come through `warnings.warn`."""
        return any(code.co_name == "_showwarnmsg" for code, _ in self.codes.values())

    def run(self, function: Callable[[], Any]) -> Any:
        with self._watching:
            self._watching.enter_context(visible_code())
            self._watching.enter_context(self)
            step: Any = lambda _: function()  # noqa: E731
            self._is_calling = True
            try:
                result = call_step(step, step)
            finally:
                self._is_calling = False
        self.check_samplers()
        return result

    def refuse(self, reason: str, about: str | None = None) -> None:
        self.refusal = refusal = self.refusal or Unfusable(reason)
        if about is None and self._is_calling:
            refusal.obstacles.append((stack_of(sys._getframe()), reason))
        if about is not None and refusal.about is None:
            refusal.about, refusal.reason_about = about, reason
        if len(refusal.obstacles) >= MAX_OBSTACLES:
            self._stop()

    def _stop(self) -> None:
        if self._is_calling:
            self._is_calling = False
            self._watching.close()

    def _on_event(self, frame: types.FrameType, event: str, argument: Any) -> None:
        if self._kernel is not None:
            if event == "return" and frame is self._kernel:
                self._kernel = None
            return
        if event == "call" and _has_kernels(str(frame.f_globals.get("__name__"))):
            self._kernel = frame
            return
        try:
            super()._on_event(frame, event, argument)
        except Unfusable as refusal:
            self.refuse(str(refusal))
            self._stop()
        except Exception as error:
            if self._is_callers(error):
                raise
            self.refuse(f"tracing failed ({error!r:.300})")
            self._stop()
        if self.work.calls > self._most and self._is_calling:
            self.is_over_budget = self._most < MAX_CALLS and not self.refusal
            self.refusal = self.refusal or Unfusable(
                f"one call runs more than {MAX_CALLS:,} functions", about=TOO_LARGE
            )
            self._stop()

    def _on_builtin(self, frame: types.FrameType, function: Any) -> None:
        """Two things that cuDNN's recurrent networks do are beyond undoing."""
        super()._on_builtin(frame, function)
        name = function.__name__
        if name.endswith("rnn_flatten_weight"):
            self.refuse(f"{locate(frame)} {MOVES_WEIGHTS}")
        module = frame.f_locals.get("self") if name in _RECURRENT else None
        drops = isinstance(module, RNNBase) and module.training and module.dropout
        if drops and module is not None and not next(module.parameters()).is_cpu:
            self.refuse(f"{locate(frame)} {HIDDEN_DROPOUT}")


@functools.lru_cache(maxsize=1024)
def _has_kernels(module: str) -> bool:
    """Whether it may write an op's kernel in Python. A trace judges the op, not its insides."""
    words = re.split("[._]", module)
    is_backend = not BACKENDS.keys().isdisjoint(words) and not {"torchrl", "backends"} & {*words}
    return is_library(module) and (is_backend or module.startswith("torch._native."))
