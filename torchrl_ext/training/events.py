"""What a run tells its `RunWriter`. They cross processes, so they hold plain data."""

from __future__ import annotations

from typing import Any, NamedTuple


class Began(NamedTuple):
    frames: int
    last_frame: int
    setting: str


class Iterated(NamedTuple):
    row: dict[str, Any]


class Saved(NamedTuple):
    state: dict[str, Any]


class Stopped(NamedTuple):
    """The run has saved and will not go on, as this signal asked."""

    frames: int
    signal: int


class Ended(NamedTuple):
    summary: dict[str, Any]


Event = Began | Iterated | Saved | Stopped | Ended
