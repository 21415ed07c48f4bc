"""Errors that speak to the user."""

import inspect
import os
import re
from collections.abc import Callable, Iterable
from difflib import get_close_matches
from importlib.util import find_spec
from pathlib import Path
from typing import Any


class UsageError(ValueError):
    """Bad input. The message names the cause and the remedy, and needs no traceback.

    Examples:
        >>> from torchrl_ext import train
        >>> train("ppo", {"algo.gama": 0.9})
        Traceback (most recent call last):
        torchrl_ext.errors.UsageError: Unknown key 'algo.gama'. Did you mean 'algo.gamma'? ...
    """


def nearest(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the closest known word, or nothing if none is close."""
    matches = get_close_matches(word, list(known), n=1)
    return f" Did you mean {matches[0]!r}?" if matches else ""


def check_call(label: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    """Refuse arguments that a function does not take, before calling it."""
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError as error:
        raise UsageError(
            f"{label}{inspect.signature(function)} cannot be called: {error}."
        ) from None


def require(module: str, extra: str, purpose: str) -> None:
    if find_spec(module) is None:
        raise UsageError(f"{purpose} needs {module}: pip install 'torchrl-ext[{extra}]'")


def expand(path: str | os.PathLike[str]) -> Path:
    """A path that the user gave, with any home folder for its "~"."""
    if "\0" in os.fspath(path):
        raise UsageError(f"The path {path!r} holds a null character.")
    try:
        return Path(path).expanduser()
    except RuntimeError:
        raise UsageError(f"The home folder in {path} is unknown. Give the path in full.") from None


def is_out_of_memory(error: BaseException) -> bool:
    """On the host, torch says so only in the words of a RuntimeError."""
    words = r"(?i)can(no|')t allocate memory|out of memory|not enough memory|bad_alloc"
    named = type(error).__name__ == "OutOfMemoryError"
    return isinstance(error, MemoryError) or named or bool(re.search(words, str(error)))


class RefusedBatch(UsageError):
    """All ranks have found a batch unfit before they learnt from it, so the run can be saved."""


class RunError(RuntimeError):
    """A run cannot go on. The message says why, and needs no traceback.

    Examples:
        >>> from torchrl_ext import train
        >>> train("ppo/pendulum", {"env.kwargs.g": float("nan")})
        Traceback (most recent call last):
        torchrl_ext.errors.RunError: ...
    """


class SlowPathWarning(UserWarning):
    """Something that was to be fused, compiled or captured runs in a slower way."""


class PeerLost(RunError):
    """A collective failed, or ran out of time. `join_ranks` finds out why, and raises `Lost`."""


class Lost(RunError):
    """Another process of the run has died or fallen silent. With a new one it could go on."""


class TooLarge(UsageError):
    """What is asked for cannot fit in memory."""
