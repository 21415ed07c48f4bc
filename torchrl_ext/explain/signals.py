"""Signals that are meant for the script."""

from __future__ import annotations

import os
import shutil
import signal
import subprocess
from contextlib import suppress
from typing import Any, Self

SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
DELIVERY_SECONDS = 0.3


class Relay:
    """While it is entered, signals do not end this process, and `pass_on` gives them to another.

    A terminal sends Ctrl-C to the whole process group, and `kill` sends it to us alone. To pass
    the first on would interrupt the script's clean-up. An idle `cat` in the group tells them apart.

    Args:
        must_interrupt: The script has to heed SIGINT, even if a shell has told us to ignore it.
    """

    def __init__(self, must_interrupt: bool) -> None:
        self._numbers = {each for each in SIGNALS if signal.getsignal(each) != signal.SIG_IGN}
        if must_interrupt:
            self._numbers.add(signal.SIGINT)
        self._received: list[int] = []
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        for number in self._numbers:
            self._previous[number] = signal.signal(number, lambda n, _: self._received.append(n))
        self._bystander = _idle_process()
        return self

    def __exit__(self, *error: object) -> None:
        self._bystander.communicate()
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def pass_on(self, script: subprocess.Popen[bytes]) -> None:
        """Send it the signals that have reached only this process."""
        if not self._received:
            return
        with suppress(subprocess.TimeoutExpired):
            self._bystander.wait(DELIVERY_SECONDS)
        numbers, self._received = self._received, []
        if self._bystander.returncode is None:
            for number in numbers:
                script.send_signal(number)
        else:
            self._bystander.communicate()
            self._bystander = _idle_process()


def _idle_process() -> subprocess.Popen[bytes]:
    return subprocess.Popen([shutil.which("cat", path=os.defpath) or "cat"], stdin=subprocess.PIPE)
