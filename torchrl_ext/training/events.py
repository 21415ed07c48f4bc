"""What a run tells its `RunWriter`. They cross processes, so they hold plain data."""

from __future__ import annotations

from typing import Any, NamedTuple


class Loaded(NamedTuple):
    """The ranks have taken one chunk of the saved replay buffers, and want the next."""


class Began(NamedTuple):
    frames: int
    last_frame: int
    setting: str
    model: list[str]


class Iterated(NamedTuple):
    row: dict[str, Any]


class Evaluated(NamedTuple):
    """It has a `state` for `best.pt` if this is the best policy so far."""

    row: dict[str, Any]
    state: dict[str, Any] | None
    video: bytes | None


class Saving(NamedTuple):
    """A checkpoint begins. Any `Chunk` of it follows, and then `Saved`.

    A `spare` one is kept only until the next.
    """

    state: dict[str, Any]
    spare: bool


class Chunk(NamedTuple):
    content: bytes


class Saved(NamedTuple):
    pass


class Stopped(NamedTuple):
    """The run has saved and will not go on, as this signal asked."""

    frames: int
    signal: int


class Failed(NamedTuple):
    """The run has saved and will not go on: a callback or the last evaluation raised this."""

    error: BaseException
    report: str


class Ended(NamedTuple):
    summary: dict[str, Any]


Event = Loaded | Began | Iterated | Evaluated | Saving | Chunk | Saved | Stopped | Failed | Ended
