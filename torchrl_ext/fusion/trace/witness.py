"""Watches a real call without changing anything about it."""

from __future__ import annotations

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

_BACKEND_PACKAGES = tuple(f"torch{joint}{kind}." for kind in BACKENDS for joint in "._")


class Witness(Watch):
    """A `Watch` that never raises. At the first thing that cannot be replayed, it stops watching.

    Attributes:
        refusal: What that thing was.
    """

    def __init__(self, snapshot: Snapshot) -> None:
        super().__init__(snapshot, self._refuse_outside_kernels)
        self.refusal: str | None = None
        self._watching = ExitStack()

    def run(self, function: Callable[[], Any]) -> Any:
        with self._watching:
            self._watching.enter_context(visible_code())
            self._watching.enter_context(self)
            if self.refusal:
                self._watching.close()
            step: Any = lambda _: function()  # noqa: E731
            result = call_step(step, step)
        self.check_samplers()
        return result

    def refuse(self, reason: str) -> None:
        self.refusal = self.refusal or reason
        self._watching.close()

    def _refuse_outside_kernels(self, reason: str) -> None:
        """A backend may write an op's kernel in Python. A trace judges the op, not its insides."""
        frame: types.FrameType | None = sys._getframe()
        while frame is not None and is_library(module := str(frame.f_globals.get("__name__"))):
            if f"{module}.".startswith(_BACKEND_PACKAGES):
                return
            frame = frame.f_back
        self.refuse(reason)

    def _on_event(self, frame: types.FrameType, event: str, argument: Any) -> None:
        try:
            super()._on_event(frame, event, argument)
        except Unfusable as refusal:
            self.refuse(str(refusal))
        except Exception as error:
            self.refuse(f"tracing failed ({error!r:.300})")
        if self.events > MAX_EVENTS:
            self.refuse(f"one call runs more than {MAX_EVENTS // 2:,} functions")
