"""Holds Ctrl-C back until a replay has ended its step, and the user's objects are up to date."""

from __future__ import annotations

import _signal as signal  # type: ignore[import-not-found]  # `signal` adds 30 µs of enums.
import threading
from collections.abc import Callable
from types import FrameType


class DeferredInterrupt:
    """Inside, a first Ctrl-C is raised only on leaving. A handler of the user's is left alone.

    Args:
        stop_soon: Ends the work early. It says False if that would take too long to wait for.
    """

    def __init__(self, stop_soon: Callable[[], bool]) -> None:
        self._stop_soon, self._pending = stop_soon, False

    def __enter__(self) -> None:
        self._active = (
            threading.current_thread() is threading.main_thread()
            and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        )
        if self._active:
            signal.signal(signal.SIGINT, self._handle)

    def __exit__(self, *error: object) -> None:
        if self._active:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        if self._pending:
            raise KeyboardInterrupt

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if self._pending or not self._stop_soon():
            self._pending = False
            raise KeyboardInterrupt
        self._pending = True
