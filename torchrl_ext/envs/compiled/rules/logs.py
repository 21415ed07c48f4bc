"""Lists that keep growing. The state keeps only their length, and the last items that are read."""

from __future__ import annotations

from typing import Any

from torchrl_ext.envs.compiled.errors import Reason
from torchrl_ext.envs.compiled.python.context import now, reason, refuse
from torchrl_ext.envs.compiled.python.dispatch import UNREAD, rule
from torchrl_ext.envs.compiled.python.flow import narrow
from torchrl_ext.envs.compiled.python.heap import skipped
from torchrl_ext.envs.compiled.python.objects import List
from torchrl_ext.envs.compiled.python.values import Opaque

MAX_ITEMS = 128  # Of a list whose length varies.


def is_log(value: Any) -> bool:
    return isinstance(value, List) and narrow(value.forgotten) != 0


def why_not_whole(path: str) -> Reason:
    facts = now().facts

    def learn() -> None:
        facts.whole.add(path)
        facts.tails.pop(path, None)
        facts.bitmaps.pop(path, None)

    text = (
        f"This needs the older items of {path}, whose length has no bound of {MAX_ITEMS} or less "
        "that the source shows. Keep a running total, or use an array of a fixed size or a deque "
        "with a maxlen."
    )
    return reason(text, None if path in facts.whole else learn)


@rule(UNREAD)
def unread(value: Any) -> Opaque | None:
    """For a log: what stands for any result that is computed from all of its items."""
    return skipped(Opaque(why_not_whole(value.path))) if is_log(value) else None


def need_whole(value: Any) -> None:
    if is_log(value):
        refuse(why_not_whole(value.path))


def lacks_tail(log: List, count: int) -> Opaque | None:
    """Likewise for a result of its last items, unless that many are kept."""
    tails = now().facts.tails
    if count <= tails.get(log.path, 0):
        return None
    if count > MAX_ITEMS:
        return unread(log)
    return Opaque(reason("", lambda: tails.update({log.path: count})))
