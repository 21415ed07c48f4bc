"""The ways in which a stage gives up. None reaches the user: each leads to a slower path."""

from __future__ import annotations

import enum
import types
from collections.abc import Iterable
from typing import NamedTuple


class Site(NamedTuple):
    """One instruction of a function, and the name of the module that this belongs to."""

    code: types.CodeType
    offset: int
    module: str


Stack = tuple[Site, ...]  # From the step's outermost frame.


class Size(enum.Enum):
    TOO_LARGE = "the step does too much for one trace"


TOO_LARGE = Size.TOO_LARGE
About = str | list[str] | tuple[type, ...] | Size | None


class Unfusable(BaseException):
    """The step cannot be replayed faithfully; the message says why.

    It is no `Exception`, so that user code which catches those lets it through.

    Args:
        reason: The message.
        at: Where the step does what is refused.
        about: Where no line is known: paths of the state, the types of objects, or the size.

    Attributes:
        obstacles: Each such stack, with its own reason.
        reason_about: The reason that goes with `about`.
    """

    def __init__(self, reason: str, at: Iterable[Stack] = (), about: About = None) -> None:
        super().__init__(reason)
        self.obstacles = [(stack, reason) for stack in at]
        self.about, self.reason_about = about, reason

    @property
    def names_a_line(self) -> bool:
        return any(stack for stack, _ in self.obstacles)


class OverBudget(Unfusable):
    """Setting up would cost more than the ledger allows at present."""


class RareStep(Unfusable):
    """The step takes a path that is too rare to trace. Other steps are still replayed."""


class Retry(BaseException):
    """A traced step was taken back because of what it showed. Another try may succeed."""


class NeedsHost(Exception):
    """The step cannot run on an accelerator alone; the message says why."""


class BackendError(Exception):
    """A back end that generates code has to be given up.

    Attributes:
        backend: Its name.
    """

    def __init__(self, message: str, backend: str) -> None:
        super().__init__(message)
        self.backend = backend


class CompileError(BackendError):
    """Its compiler is missing or does not work."""


class Miscompiled(BackendError):
    """Its code keeps disagreeing with torch, or cannot be launched."""


class KernelFault(Exception):
    """A generated kernel met a value that it cannot take, such as an index out of range."""
