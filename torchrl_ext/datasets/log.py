"""What the formats share: flat arrays by name, with a row for each step, as in D4RL."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np
from gymnasium import Space

Arrays = dict[str, np.ndarray]

OBSERVATIONS, ACTIONS, MASKS = "observations", "actions", "action_masks"
REWARDS, TERMINALS, TIMEOUTS = "rewards", "terminals", "timeouts"
NEXT = "next_"  # Before the name of an observation or a mask: the one after the step.


class Piece(NamedTuple):
    """Some consecutive steps.

    Attributes:
        arrays: Their rows, by entry.
        place: With the number of a row after it, this says where that lies.
        first: The number of its first row.
        is_last: Whether its episode goes no further, whatever its flags say.
    """

    arrays: Arrays
    place: str
    first: int
    is_last: bool


class Log:
    """An open source of logged episodes. It unpickles nothing, and imports nothing that it names.

    Attributes:
        source: As the user named it.
        names: Its entries.
        notes: What the user should hear about it.
    """

    def __init__(self, source: str) -> None:
        self.source = source
        self.names: list[str] = []
        self.notes: list[str] = []

    def pieces(self, names: Collection[str]) -> Iterator[Piece]:
        """All steps of these entries, in order. No piece is empty."""
        raise NotImplementedError

    def explain_absence(self, name: str) -> str:
        """A sentence on why an entry may be missing, or nothing."""
        return ""


class Writer:
    """Makes a new log, and refuses to replace one.

    Args:
        target: As the user named it.
        spaces: The observation space and the action space of what is added.
        description: Says where the episodes come from, if the format has room for that.
    """

    def __init__(self, target: str, spaces: tuple[Space, Space], description: str) -> None:
        self.target, self.spaces, self.description = target, spaces, description

    def add(self, episode: Arrays) -> None:
        """One whole episode, with all entries, next observations included."""
        raise NotImplementedError

    def finish(self) -> None:
        """Keep what was added."""
        raise NotImplementedError

    def close(self) -> None:
        """Unless it is finished, nothing of it is left."""
        raise NotImplementedError
