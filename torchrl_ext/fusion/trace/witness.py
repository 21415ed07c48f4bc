"""Watches a real call without changing anything about it."""

from __future__ import annotations

import re
import sys
import types
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torchrl_ext.devices.resolve import BACKENDS
from torchrl_ext.fusion.errors import Unfusable
from torchrl_ext.fusion.state.kinds import is_library
from torchrl_ext.fusion.state.settings import visible_code
from torchrl_ext.fusion.state.snapshot import Snapshot
from torchrl_ext.fusion.trace.watch import Watch, call_step

MAX_EVENTS = 3_000_000  # Several times those of a step with as many ops as a trace may have.


class Witness(Watch):
    """A `Watch` that never raises. At the first thing that cannot be replayed, it stops watching.

    Args:
        snapshot: The state before the call.
        is_callers: Says of an error that a signal handler has raised it.

    Attributes:
        refusal: What that thing was.
    """

    def __init__(self, snapshot: Snapshot, is_callers: Callable[[BaseException], bool]) -> None:
        super().__init__(snapshot, self._refuse_outside_kernels)
        self.refusal: str | None = None
        self._watching, self._is_callers, self._is_calling = ExitStack(), is_callers, False

    def run(self, function: Callable[[], Any]) -> Any:
        with self._watching:
            self._watching.enter_context(visible_code())
            self._watching.enter_context(self)
            if self.refusal:
                self._watching.close()
            step: Any = lambda _: function()  # noqa: E731
            self._is_calling = True
            try:
                result = call_step(step, step)
            finally:
                self._is_calling = False
        self.check_samplers()
        return result

    def refuse(self, reason: str) -> None:
        self.refusal = self.refusal or reason
        if self._is_calling:
            self._is_calling = False
            self._watching.close()

    def _refuse_outside_kernels(self, reason: str) -> None:
        """A backend may write an op's kernel in Python. A trace judges the op, not its insides."""
        frame: types.FrameType | None = sys._getframe()
        while frame is not None and is_library(module := str(frame.f_globals.get("__name__"))):
            if not BACKENDS.keys().isdisjoint(re.split("[._]", module)):
                return
            frame = frame.f_back
        self.refuse(reason)

    def _on_event(self, frame: types.FrameType, event: str, argument: Any) -> None:
        try:
            super()._on_event(frame, event, argument)
        except Unfusable as refusal:
            self.refuse(str(refusal))
        except Exception as error:
            if self._is_callers(error):
                raise
            self.refuse(f"tracing failed ({error!r:.300})")
        if self.events > MAX_EVENTS:
            self.refuse(f"one call runs more than {MAX_EVENTS // 2:,} functions")
