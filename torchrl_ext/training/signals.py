"""Turns SIGINT, SIGTERM and SIGHUP into a request to stop after the iteration."""

from __future__ import annotations

import signal
import threading
import time
from typing import Any, Self

SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM)


class Interrupted(KeyboardInterrupt):
    """The run saved a checkpoint and stopped, as a signal asked."""

    def __init__(self, number: int, message: str) -> None:
        super().__init__(message)
        self.number = number


class StopRequest:
    """While entered, `number` becomes that of the first signal. A second SIGINT acts at once."""

    def __init__(self) -> None:
        self.number = 0
        self._since = 0.0
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in SIGNALS:
                if number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN:
                    continue  # Under nohup.
                self._previous[number] = signal.signal(number, self._on_signal)
        return self

    def __exit__(self, *error: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def flags(self) -> list[float]:
        """One for each of `SIGNALS`, to be summed over the ranks."""
        return [float(self.number == number) for number in SIGNALS]

    @staticmethod
    def of_any_rank(sums: list[float]) -> int:
        """The signal on which all ranks must now stop, or 0."""
        return max((n for n, ranks in zip(SIGNALS, sums, strict=True) if ranks), default=0)

    def _on_signal(self, number: int, _: object) -> None:
        # torchrun passes on a Ctrl-C that its ranks have had from the terminal already.
        now = time.monotonic()
        if not self.number:
            self.number, self._since = number, now
        elif number == signal.SIGINT and now - self._since > 1:
            raise KeyboardInterrupt
