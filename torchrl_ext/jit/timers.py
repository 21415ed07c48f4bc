"""The clock as a callback, for a timer that lies between a forward pass and its backward pass."""

from __future__ import annotations

import functools
import sys
import time
import types
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torchrl_ext.fusion import is_library
from torchrl_ext.jit.services import call_on_values, takes_timers
from torchrl_ext.switches import SharedSwitch

_CLOCKS = ("time", "perf_counter", "monotonic", "process_time")


def _clock(name: str, function: Callable[[], float]) -> Callable[[], float]:
    def read() -> float:
        if takes_timers() and _keeps_it_in_sight(sys._getframe(1)):
            return call_on_values(time, name, function)
        return function()

    return read


def _keeps_it_in_sight(frame: types.FrameType) -> bool:
    """A library may keep the time where no snapshot looks, but for TorchRL's `timeit`."""
    is_timeit = frame.f_code.co_qualname in ("timeit.__enter__", "timeit.elapsed")
    return is_timeit or not is_library(frame.f_globals.get("__name__"))


def _record(cls: type, function: Callable[..., None], name: str, seconds: Any) -> None:
    if takes_timers():
        call_on_values(cls, "timeit", function, name, seconds)
    else:
        function(name, seconds)


def _report(stack: ExitStack) -> None:
    for name in _CLOCKS:
        stack.callback(setattr, time, name, getattr(time, name))
        setattr(time, name, _clock(name, getattr(time, name)))
    timeit = getattr(sys.modules.get("torchrl._utils"), "timeit", None)
    if timeit is not None and "_record" in vars(timeit):
        stack.callback(setattr, timeit, "_record", vars(timeit)["_record"])
        timeit._record = staticmethod(functools.partial(_record, timeit, timeit._record))


TIMERS = SharedSwitch(_report)
