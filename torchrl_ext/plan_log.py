"""The file through which a script tells `torchrl-ext explain` its plans. It imports no torch."""

from __future__ import annotations

import json
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

VARIABLE = "TORCHRL_EXT_PLAN_LOG"  # Names the file. Without it, nothing is logged.


class Entry(NamedTuple):
    """A plan as it was after a call or a batch.

    Attributes:
        kind: What has the plan.
        owner: Tells that from the others of its name.
        name: The qualified name of the function, or the collector's class.
        definition: "path:line" of the function, if it has one.
        site: "path:line" of the user's code that made the call.
        reasons: The clauses of the plan's reason. This and the other fields are as in `Plan`.
    """

    kind: Literal["function", "collector"]
    owner: str
    name: str
    definition: str
    site: str
    path: str
    reasons: list[str]
    compiled: bool
    obstacles: list[str]
    simulator: str | None = None
    switched_off: bool = False


def append(log: str, entry: Entry) -> None:
    """Write at once, as the process may end without cleaning up. It may also outlive the file."""
    with suppress(OSError), open(log, "a") as file:
        file.write(json.dumps(entry) + "\n")


def read(log: Path) -> list[Entry]:
    """Leaves out a last line that was cut short."""
    lines = log.read_text().split("\n")[:-1]
    return [Entry(*json.loads(line)) for line in lines]
