"""Switches of the whole process, which several threads may need at overlapping times."""

from __future__ import annotations

import gc
import threading
from collections.abc import Callable
from contextlib import ExitStack


class SharedSwitch:
    """A context manager that the first to enter sets, and the last to leave puts back.

    The usual ones each restore what they found, which is wrong if threads overlap.

    Args:
        turn_on: Sets the switch, and pushes what puts it back on the stack that it is given.
    """

    def __init__(self, turn_on: Callable[[ExitStack], None]) -> None:
        self._turn_on = turn_on
        self._lock, self._users, self._stack = threading.Lock(), 0, ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._turn_on(self._stack)
            self._users += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._stack.close()


def _stop_garbage_collection(stack: ExitStack) -> None:
    if gc.isenabled():
        gc.disable()
        stack.callback(gc.enable)


NO_GARBAGE_COLLECTION = SharedSwitch(_stop_garbage_collection)
