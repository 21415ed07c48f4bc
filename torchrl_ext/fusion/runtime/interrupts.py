"""Holds signals back while the user's objects are not as a handler would expect them."""

from __future__ import annotations

import _signal as signal  # type: ignore[import-not-found]  # `signal` adds 30 µs of enums.
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import compress
from types import FrameType
from typing import Any, Self

_NUMBERS = sorted(number for number in signal.valid_signals() if number < 32)


class HeldSignals:
    """Inside, Python's handlers run only on leaving. A second Ctrl-C does not wait.

    Args:
        every: Hold the program's own handlers too, and not just Python's for Ctrl-C.

    Attributes:
        stop_soon: Ends the work early. It says False if Ctrl-C would have to wait too long.
        error: What a handler has raised.
        handled: Whether a handler has run inside `passing`.
    """

    def __init__(self, every: bool) -> None:
        self.stop_soon: Callable[[], bool] = lambda: True
        self.handled = False
        self.error: BaseException | None = None
        self._every, self._holding = every, False
        self._handlers: dict[int, Any] = {}
        self._waiting: dict[int, FrameType | None] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is not threading.main_thread():
            return self
        if self._every:
            found = list(map(signal.getsignal, _NUMBERS))
            self._handlers = dict(compress(zip(_NUMBERS, found, strict=True), map(callable, found)))
        elif signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            self._handlers = {signal.SIGINT: signal.default_int_handler}
        try:
            self._holding = True
            for number in self._handlers:
                signal.signal(number, self._handle)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *error: object) -> None:
        try:
            self._put_back()
        finally:  # A handler that is back already may have raised in the middle.
            self._holding = False
            self._put_back()
            self._deliver()

    @property
    def is_waiting(self) -> bool:
        return bool(self._waiting)

    @contextmanager
    def passing(self) -> Iterator[None]:
        """Around the user's own code, which handlers interrupt as they always do."""
        self._holding = False
        try:
            self._deliver()
            yield
        finally:
            self._holding = True

    def _put_back(self) -> None:
        for number, handler in self._handlers.items():
            if signal.getsignal(number) == self._handle:
                signal.signal(number, handler)

    def _deliver(self) -> None:
        if not self._waiting:
            return
        waiting, self._waiting = self._waiting, {}
        with ExitStack() as handlers:  # Each runs, even if another raises.
            for number, frame in reversed(waiting.items()):
                handlers.callback(self._run_handler, number, frame)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if self._holding:
            soon = self.stop_soon()
            if number != signal.SIGINT or (soon and number not in self._waiting):
                self._waiting[number] = frame
                return
            self._waiting.pop(number, None)
        self._run_handler(number, frame)

    def _run_handler(self, number: int, frame: FrameType | None) -> None:
        self.handled = True
        try:
            self._handlers[number](number, frame)
        except BaseException as error:
            self.error = error
            raise
