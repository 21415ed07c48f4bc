"""The lines of the report, and how an env's exception becomes one."""

from __future__ import annotations

import sysconfig
import traceback
from enum import Enum
from pathlib import Path
from typing import NamedTuple

from torchrl_ext.errors import UsageError

_CALLERS = ("torchrl_ext", "torchrl", "tensordict", "torch", "numpy")
_INSTALLED = {"site-packages", "dist-packages"}


class Level(Enum):
    OK = "ok"
    INFO = "info"
    WARNING = "warning"  # It may be meant, or does no harm in training.
    FAILED = "FAILED"


class Finding(NamedTuple):
    check: str
    level: Level
    text: str

    def line(self) -> str:
        return f"{self.level.value:<8}{self.check:<10}{self.text}"


def describe_error(error: Exception) -> str:
    """The exception, with the user's line in place of a traceback."""
    text = str(error).strip()
    if isinstance(error, UsageError):
        return text
    text = f"{type(error).__name__}: {text}" if text else type(error).__name__
    frame = None if isinstance(error, SyntaxError) else _users_frame(error)
    if frame is None:
        return text
    return f"{_short(frame.filename)}:{frame.lineno}, `{frame.line}`, raised {text}"


def _users_frame(error: Exception) -> traceback.FrameSummary | None:
    """The innermost frame in the user's files or, failing that, in an installed env's."""
    own, installed = None, None
    summaries = traceback.extract_tb(error.__traceback__)
    for (frame, _), summary in zip(traceback.walk_tb(error.__traceback__), summaries, strict=True):
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        path = Path(summary.filename)
        if package in _CALLERS or not summary.line:
            continue
        if _INSTALLED.intersection(path.parts):
            installed = summary
        elif not path.is_relative_to(sysconfig.get_path("stdlib")):
            own = summary
    return own or installed


def _short(filename: str) -> Path:
    path = Path(filename)
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
