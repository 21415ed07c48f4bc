"""What ranks tell each other through the launcher's store, outside any collective."""

from __future__ import annotations

import json
import time
import uuid
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from torchrl_ext.errors import RunError

POLL_SECONDS = 0.02
ROLL_CALL_SECONDS = 3.0


class Rendezvous:
    """A part of the store that belongs to this start of the ranks alone.

    After `torchrun --max-restarts` the store still holds the keys of the dead ranks, and nodes
    may count restarts differently. So each rank posts a fresh word, and trusts only a prefix that
    rank 0 offers together with that word.
    """

    def __init__(self, rank: int, world_size: int, timeout: float) -> None:
        self._rank, self._everyone, self._timeout = rank, range(world_size), timeout
        try:
            shared, _, _ = next(dist.rendezvous("env://", timeout=timedelta(seconds=timeout)))
        except dist.DistError as error:
            raise self._late(f"Some ranks ({str(error).strip().splitlines()[0]})") from None
        lobby, word = dist.PrefixStore("torchrl_ext", shared), uuid.uuid4().hex
        lobby.set(f"word/{rank}", word)
        deadline = time.monotonic() + timeout
        meet = self._offer if rank == 0 else self._accept
        while (prefix := meet(lobby, word)) is None:
            if time.monotonic() > deadline:
                absent = [r for r in self._everyone[1:] if not lobby.check([f"{word}/here/{r}"])]
                raise self._late(f"Ranks {absent if rank == 0 else [0]}")
            time.sleep(POLL_SECONDS)
        self.store = dist.PrefixStore(prefix, lobby)

    def _late(self, who: str) -> RunError:
        return RunError(
            f"{who} did not start within {self._timeout:g} s. Check that every node runs the same "
            "command and reaches MASTER_ADDR, or raise distributed.timeout."
        )

    def _offer(self, lobby: dist.Store, word: str) -> str | None:
        posted = [r for r in self._everyone if lobby.check([f"word/{r}"])]
        lobby.set("offer", " ".join(lobby.get(f"word/{r}").decode() for r in posted))
        return word if lobby.check([f"{word}/here/{r}" for r in self._everyone[1:]]) else None

    def _accept(self, lobby: dist.Store, word: str) -> str | None:
        words = lobby.get("offer").decode().split() if lobby.check(["offer"]) else []
        if word not in words:
            return None
        lobby.set(f"{words[0]}/here/{self._rank}", "")
        return words[0]

    def exchange(self, topic: str, value: Any) -> list[Any]:
        """The value of every rank. Each topic can be used once."""
        self.store.set(f"{topic}/{self._rank}", json.dumps(value))
        return [json.loads(self.store.get(f"{topic}/{rank}")) for rank in self._everyone]

    def report_failure(self, error: BaseException) -> None:
        with suppress(RuntimeError):
            self.store.set(f"fate/{self._rank}", f"{type(error).__name__}: {error}"[:2000])

    def abandoned(self) -> bool:
        """Whether some rank has given up on a collective."""
        return self.store.check(["abandoned"])

    def diagnose(self) -> str:
        """After a failed collective: which ranks are at fault, and how."""
        try:
            self.store.set(f"fate/{self._rank}", "")
            self.store.set("abandoned", "")
            deadline = time.monotonic() + ROLL_CALL_SECONDS
            names = [f"fate/{rank}" for rank in self._everyone]
            while not self.store.check(names) and time.monotonic() < deadline:
                time.sleep(POLL_SECONDS)
            fates = [self.store.get(n).decode() if self.store.check([n]) else None for n in names]
        except RuntimeError:
            return "The launcher's store is gone, so the node of rank 0 has probably stopped."
        if failed := [f"Rank {rank} failed with {fate}" for rank, fate in enumerate(fates) if fate]:
            return failed[0]
        if silent := [rank for rank, fate in enumerate(fates) if fate is None]:
            return (
                f"Ranks {silent} stopped answering: killed, frozen, or slower than "
                f"distributed.timeout={self._timeout:g} s."
            )
        return "Every rank is alive, so the network failed or the ranks ran different collectives."
