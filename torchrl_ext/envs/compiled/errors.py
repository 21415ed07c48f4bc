"""The ways in which compiling an env ends early."""

from __future__ import annotations

import linecache
from collections.abc import Callable
from typing import NamedTuple

from torchrl_ext.errors import UsageError

NO_RULE_FOR_ARGUMENTS = (
    "There is no rule for a call here with these arguments. Leave out its rarer options, or write "
    "it with NumPy's basic functions."
)


class Line(NamedTuple):
    """A place in the env's source."""

    file: str
    number: int

    def __str__(self) -> str:
        text = linecache.getline(self.file, self.number).strip()
        return f"{self.file}:{self.number}\n    {text}\n" if self.number else ""


class Reason(NamedTuple):
    """Why something cannot be compiled.

    Attributes:
        line: Where it happens.
        text: The cause and the remedy.
        learn: Changes an assumption, after which another reading of the source may succeed.
    """

    line: Line
    text: str
    learn: Callable[[], None] | None = None


class Refusal(UsageError):
    """The env does something for which there is no rule."""

    @classmethod
    def of(cls, reason: Reason) -> Refusal:
        return cls(f"This env cannot be compiled. {reason.line}{reason.text}")


class Disagreement(UsageError):
    """The compiled env differs from the real one."""


class Restart(Exception):
    """An assumption has changed, so the source has to be read again."""


class TooLarge(Exception):
    """The graph has outgrown a limit, which the message names."""
