"""One rank's replay buffer, and the way from it to the minibatches of a fused update."""

from __future__ import annotations

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from torchrl_ext.algorithms.minibatches import Data, Minibatches
from torchrl_ext.config.replay import ReplayConfig
from torchrl_ext.devices import CPU
from torchrl_ext.devices.transfer import Transfer
from torchrl_ext.distributed.ranks import Ranks

LOAD_BYTES = 1 << 24  # Minibatches are drawn this many bytes at a time,
LOAD_UPDATES = 32  # and for no more updates than this.
CHUNK_BYTES = 1 << 22  # Frames are saved and loaded in pieces of at most this size,
LEAST_CHUNKS = 64  # and a large buffer in at least so many.


class Reader:
    """The buffer as a fused update sees it."""

    def __init__(self, minibatches: Minibatches) -> None:
        self._minibatches = minibatches

    def rewind(self) -> None:
        self._minibatches.rewind()

    def next(self) -> Data:
        """A minibatch. With prioritized replay, it has the [frames] importance `WEIGHT`s too."""
        return self._minibatches.next()

    def report(self, errors: Tensor) -> None:
        """Take the absolute TD error of each frame of the last minibatch, as [frames]."""


class Replay:
    """Keeps the newest frames, and draws from them uniformly.

    Args:
        frame: Zeros like one frame, by name.
        config: Its sizes and its place.
        ranks: This rank.
        group: The minibatches that one update reads.

    Attributes:
        draws_on: The device whose generator picks the frames; at first the one that holds them.
        count: How many frames it holds.
    """

    def __init__(self, frame: Data, config: ReplayConfig, ranks: Ranks, group: int) -> None:
        self._ranks, self._capacity = ranks, config.buffer_frames
        self._home = home = CPU if config.buffer_on_host else ranks.device
        self.draws_on = home
        size = sum(value.nbytes for value in frame.values())
        self._room = {
            name: value.new_empty((self._capacity, *value.shape), device=home.torch)
            for name, value in frame.items()
        }
        self.count, self._cursor = 0, 0
        self._rows = group * config.batch_size
        chunk_bytes = min(CHUNK_BYTES, max(1 << 16, size * self._capacity // LEAST_CHUNKS))
        self._chunk_frames = max(1, chunk_bytes // size)
        self._dealt, self._own_back = 0, False
        self._updates = max(1, min(LOAD_UPDATES, LOAD_BYTES // (size * self._rows)))
        rows = self._updates * self._rows
        like = {name: value.expand(rows, *value.shape) for name, value in frame.items()}
        self.minibatches = Minibatches()
        order = torch.arange(rows).view(-1, config.batch_size)
        self.minibatches.allocate(like, order, ranks.device.torch)
        self.reader = Reader(self.minibatches)
        self._staged, self._upload = self.minibatches.data, None
        if home != ranks.device:
            self._staged = {name: value.clone() for name, value in like.items()}
            targets = list(self.minibatches.data.values())
            self._upload = Transfer(ranks.device, targets, list(self._staged.values()))

    def add(self, frames: Data) -> None:
        count = len(next(iter(frames.values())))
        for start in range(0, count, self._capacity):
            size = min(count - start, self._capacity)
            before_end = min(size, self._capacity - self._cursor)
            for name, room in self._room.items():
                values = frames[name][start : start + size]
                room[self._cursor : self._cursor + before_end] = values[:before_end]
                if before_end < size:
                    room[: size - before_end] = values[before_end:]
            self._cursor = (self._cursor + size) % self._capacity
        self.count = min(self._capacity, self.count + count)

    def frames(self) -> Data:
        """Views of all that it holds, in no order."""
        return {name: room[: self.count] for name, room in self._room.items()}

    def loads(self, updates: int) -> Iterator[int]:
        """Fill `minibatches` again and again, each time for as many updates as it yields."""
        count = updates * self._rows
        indices = torch.randint(self.count, (count,), device=self.draws_on.torch)
        parts = indices.to(self._home.torch).split(self._updates * self._rows)
        if self._upload is None:
            for part in parts:
                self._gather(part)
                yield len(part) // self._rows
            return
        with ThreadPoolExecutor(1) as pool:  # It gathers the next load while the device learns.
            gathered = pool.submit(self._gather, parts[0])
            for part, following in zip(parts, [*parts[1:], None], strict=True):
                gathered.result()
                self._upload()
                if following is not None:
                    gathered = pool.submit(self._gather, following)
                yield len(part) // self._rows

    def state_dict(self) -> dict[str, Any]:
        """All but the frames, which `chunks` gives."""
        return {"count": self.count, "cursor": self._cursor}

    def chunks(self) -> Iterator[Data]:
        """Copies of the frames on the host, a few at a time and the oldest first."""
        for start in range(0, self.count, self._chunk_frames):
            ages = torch.arange(start, min(self.count, start + self._chunk_frames))
            rows = ((ages + self._cursor - self.count) % self._capacity).to(self._home.torch)
            yield {name: room.index_select(0, rows).cpu() for name, room in self._room.items()}

    def begin_loading(self, states: list[dict[str, Any]]) -> None:
        """With as many ranks as before, each gets its own frames back, each in its place."""
        self._own_back = len(states) == self._ranks.world_size
        if self._own_back:
            own = states[self._ranks.rank]
            self._cursor = (own["cursor"] - own["count"]) % self._capacity

    def load_chunk(self, source: int, frames: Data) -> None:
        """Take this rank's share of a chunk that an earlier run's rank `source` has saved."""
        rank, world_size = self._ranks.rank, self._ranks.world_size
        if not self._own_back:
            first = (rank - self._dealt) % world_size
            self._dealt += len(next(iter(frames.values())))
            self.add({name: value[first::world_size] for name, value in frames.items()})
        elif source == rank:
            self.add(frames)

    def release(self) -> None:
        """Free the frames now. The algorithm may wait long for the garbage collector."""
        self._room, self.count = {}, 0

    def _gather(self, indices: Tensor) -> None:
        for name, values in self._room.items():
            torch.index_select(values, 0, indices, out=self._staged[name][: len(indices)])
