"""The last plans of a script's collectors and fused functions."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from torchrl_ext.explain.source import shorten
from torchrl_ext.plan_log import Entry


@dataclass(eq=False)
class Subject:
    """A fused function with all of its instances, or the collectors that one line runs.

    Attributes:
        kind: Whether it is a "function" or a "collector".
        title: Its name and its place.
        sites: The lines that call it.
        last: The last entry of each instance.
    """

    kind: str
    title: str
    sites: set[str] = field(default_factory=set)
    last: dict[str, Entry] = field(default_factory=dict)

    @property
    def plans(self) -> list[Entry]:
        """The instances' last plans, without repeats."""
        distinct = {(e.path, *e.reasons, *e.obstacles): e for e in self.last.values()}
        return list(distinct.values())


def subjects_of(entries: Iterable[Entry]) -> list[Subject]:
    subjects: dict[str, Subject] = {}
    first_sites: dict[tuple[str, str], str] = {}
    for entry in entries:
        site = shorten(first_sites.setdefault((entry.owner, entry.name), entry.site))
        name = entry.name.replace(".<locals>", "")
        if entry.kind == "collector":
            title = f"collector (run at {site})"
        elif entry.definition:
            title = f"fused {name} ({shorten(entry.definition)})"
        else:
            title = f"fused {name} (called at {site})"
        subject = subjects.setdefault(title, Subject(entry.kind, title))
        subject.sites.add(entry.site)
        subject.last[entry.owner] = entry
    return list(subjects.values())


def obstacles_of(plan: Entry) -> list[str]:
    """Where a plan lists none, its reason has a part for each path that was ruled out."""
    return plan.obstacles or plan.reasons
