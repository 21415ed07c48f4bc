"""Other threads. A function is rehearsed, replayed and taken back only where none can tell."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Iterable

import torch

from torchrl_ext.fusion.state.reach import Reach
from torchrl_ext.fusion.state.snapshot import Snapshot

RECHECK_CALLS = 256  # A thread that shared the state is looked at again after so many plain calls.
QUIET_SECONDS, QUIET_TRIES = 0.02, 4
# A thread that draws seldom is known only by the names in its code.
DRAWS = {
    *("rand", "randn", "randint", "randperm", "rand_like", "randn_like", "multinomial"),
    *("bernoulli", "normal", "sample", "rsample"),
}


class Threads:
    """Whether another thread can reach some state, as it was found for the present threads.

    Attributes:
        run_user_code: Whether one does, and so may use globals that the state does not have yet.
        may_draw: Whether the code of one seems to draw from torch's default generators.
        reason: Why calls run plainly; None while no thread is known to share the state.
    """

    def __init__(self) -> None:
        self.reason: str | None = None
        self.may_draw = self.run_user_code = False
        self._known: list[threading.Thread] = []
        self._calls = 0

    def need_a_look(self) -> bool:
        """Ask once for each call."""
        if threading.active_count() == 1:
            self.reason = None
            return False
        self._calls += self.reason is not None
        return self._calls > RECHECK_CALLS or threading.enumerate() != self._known

    def look(self, snapshot: Snapshot, arguments: list[object], afresh: bool = True) -> list[str]:
        """The paths that another thread can reach.

        Args:
            snapshot: The state.
            arguments: Their tensors and containers.
            afresh: Also look at the threads that have shared nothing before.
        """
        afresh |= self.reason is not None
        cleared = set() if afresh else {thread.ident for thread in self._known if thread.is_alive()}
        self.may_draw &= not afresh
        self.run_user_code &= not afresh
        self.reason, self._known, self._calls = None, threading.enumerate(), 0
        frames = sys._current_frames()
        del frames[threading.get_ident()]
        names = {thread.ident: thread.name for thread in self._known}
        for ident, frame in frames.items():
            if ident in cleared or ident not in names:  # Libraries start the nameless ones.
                continue
            reach = Reach(snapshot)
            reach.add_frames(frame)
            self.run_user_code |= bool(reach.names)
            draws = not reach.names.isdisjoint(DRAWS) and "generator" not in reach.names
            self.may_draw |= draws and "torch" in reach.names and "random" not in reach.names
            if paths := reach.shared() or [
                "an argument" for each in arguments if reach.holds(each)
            ]:
                self.reason = (
                    f"another thread ({names[ident]}) can reach {paths[0]}. Give it "
                    "copies, as through a queue, or use a process"
                )
                return paths
        return []


def busy_generators(generators: Iterable[torch.Generator]) -> list[torch.Generator]:
    """Those that another thread keeps drawing from. One that prefetches soon comes to rest."""
    busy = list(generators) if threading.active_count() > 1 else []
    for _ in range(QUIET_TRIES):
        if not busy:
            break
        states = [each.get_state() for each in busy]
        time.sleep(QUIET_SECONDS)
        busy = [g for g, state in zip(busy, states, strict=True) if not g.get_state().equal(state)]
    return busy
