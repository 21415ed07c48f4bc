"""Reports a rank that hangs, and ends one that the others have given up: no launcher might."""

from __future__ import annotations

import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager

POLL_SECONDS = 1.0  # Less than a roll call, after which the store may be gone.
FRAMES_SHOWN = 8


@contextmanager
def watchdog(abandoned: Callable[[], bool], rank: int, grace: float) -> Iterator[None]:
    """Exit the process if the block has not ended `grace` seconds after it was `abandoned`."""
    left, watched = threading.Event(), threading.get_ident()

    def watch() -> None:
        while not left.wait(POLL_SECONDS):
            try:
                if abandoned():
                    break
            except RuntimeError:  # The store has gone with a rank 0 that may just have finished.
                return
        if not left.wait(grace):
            stack = traceback.format_stack(sys._current_frames()[watched], FRAMES_SHOWN)
            message = f"Rank {rank} exits: the others have given up, and it hangs here:\n"
            print(message, *stack, sep="", end="", file=sys.stderr, flush=True)
            os._exit(1)

    thread = threading.Thread(target=watch, name="torchrl_ext watchdog", daemon=True)
    thread.start()
    try:
        yield
    finally:
        left.set()
        thread.join(POLL_SECONDS)


class StallReport:
    """Shows where this thread is, once it has made no `progress` for some seconds.

    That may be a slow simulator as well as a hung one, so the run goes on.
    """

    def __init__(self, rank: int, seconds: float) -> None:
        self._left, self._last = threading.Event(), time.monotonic()
        arguments = rank, seconds, threading.get_ident()
        threading.Thread(None, self._watch, "torchrl_ext stalls", arguments, daemon=True).start()

    def progress(self) -> None:
        self._last = time.monotonic()

    def close(self) -> None:
        self._left.set()

    def _watch(self, rank: int, seconds: float, watched: int) -> None:
        while not self._left.wait(self._last + seconds - time.monotonic()):
            if time.monotonic() - self._last >= seconds:
                stack = traceback.format_stack(sys._current_frames()[watched], FRAMES_SHOWN)
                message = (
                    f"warning: rank {rank} has made no progress in distributed.timeout={seconds:g} "
                    "s. Its env may hang. It is here:\n"
                )
                print(message, *stack, sep="", end="", file=sys.stderr, flush=True)
                return
