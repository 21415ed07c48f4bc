"""Sums over the ranks of one machine through shared memory.

gloo hands each all-reduce to two more threads. Where every core runs a rank, waking them takes
milliseconds, which is more than a small network's whole update.
"""

from __future__ import annotations

import mmap
import os
import socket
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress

import torch
from torch import Tensor

from torchrl_ext.distributed.rendezvous import Rendezvous
from torchrl_ext.errors import PeerLost

SLOT_BYTES = 1 << 20
MAX_RANKS = 16  # Every rank reads every slot, so beyond this gloo's ring does less work.
SPIN_SECONDS = 0.005


class SharedSum:
    """Each rank writes its slot, and then adds all slots in the same order.

    Sockets to rank 0 carry the signals. They order the writes, and close when a rank dies.
    """

    def __init__(self, rank: int, world_size: int, lines: list[socket.socket], file: int) -> None:
        self._rank, self._lines, self._turn = rank, lines, 0
        memory = torch.frombuffer(mmap.mmap(file, 0), dtype=torch.uint8)
        # Two sets of slots take turns, so that none is written while a slower rank reads it.
        self._slots = memory.view(2, world_size, SLOT_BYTES)

    def bind(self, source: Tensor, target: Tensor) -> Callable[[], None]:
        """A function that sums `source` over the ranks into `target`, which may be the same."""
        size = SLOT_BYTES // source.itemsize
        parts = [
            (mine, total, [s[:, : mine.nbytes].view(mine.dtype).unbind() for s in self._slots])
            for mine, total in zip(*(t.view(-1).split(size) for t in (source, target)), strict=True)
        ]

        def add_up() -> None:
            for mine, total, turns in parts:
                self._turn = 1 - self._turn
                slots = turns[self._turn]
                slots[self._rank].copy_(mine)
                self._barrier()
                torch.add(slots[0], slots[1], out=total)
                for slot in slots[2:]:
                    total.add_(slot)

        return add_up

    def close(self) -> None:
        for line in self._lines:
            line.close()

    def _barrier(self) -> None:
        *others, last = self._lines
        try:
            for line in others:
                _hear(line)
            _tell(last)  # It knows itself whether it is ready, so need not be heard first.
            _hear(last)
            for line in others:
                _tell(line)
        except OSError as error:
            self.close()  # So that the ranks that wait for this one learn of it at once.
            raise PeerLost(f"a rank of this machine fell silent ({error})") from None


def _tell(line: socket.socket) -> None:
    line.sendall(b".")


def _hear(line: socket.socket) -> None:
    deadline = time.monotonic() + SPIN_SECONDS
    while True:
        with suppress(BlockingIOError):
            heard = os.read(line.fileno(), 1) if time.monotonic() < deadline else line.recv(1)
            break
        os.sched_yield()
    if not heard:
        raise ConnectionResetError("its line has closed")


def connect(rendezvous: Rendezvous, rank: int, world_size: int, timeout: float) -> SharedSum | None:
    """Every rank calls it. All get None unless all are on one machine and can reach each other."""
    local = os.environ.get("LOCAL_WORLD_SIZE") == str(world_size) and world_size <= MAX_RANKS
    if not all(rendezvous.exchange("local", local)):
        return None
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as end:
        path = os.path.join(folder, "ranks")
        with suppress(OSError):  # The path may be too long.
            if rank == 0:
                end.bind(path)
                end.listen(world_size)
        path = rendezvous.exchange("socket", path)[0]
        reached = True
        try:
            if rank:
                end.connect(path)
        except OSError:
            reached = False
        if not all(rendezvous.exchange("reached", reached)):
            return None
        lines = [end.dup()] if rank else [end.accept()[0] for _ in range(world_size - 1)]
    for line in lines:
        line.settimeout(timeout)
    if rank:
        _, (file,), _, _ = socket.recv_fds(lines[0], 1, 1)
    else:
        file = _memory(2 * world_size * SLOT_BYTES)
        for line in lines:
            socket.send_fds(line, [b"."], [file])
    try:
        return SharedSum(rank, world_size, lines, file)
    finally:
        os.close(file)


def _memory(size: int) -> int:
    """A file without a name, so that nothing is left when the ranks are killed."""
    if hasattr(os, "memfd_create"):
        file = os.memfd_create("torchrl_ext")
    else:
        file, name = tempfile.mkstemp()
        os.unlink(name)
    os.ftruncate(file, size)
    return file
