"""One rank's replay buffer, and the way from it to the minibatches of a fused update."""

from __future__ import annotations

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor
from torchrl.data import ReplayBuffer, TensorStorage

from torchrl_ext.algorithms.minibatches import Data, Minibatches
from torchrl_ext.config.off_policy import OffPolicyConfig
from torchrl_ext.devices import CPU
from torchrl_ext.devices.transfer import Transfer
from torchrl_ext.distributed.ranks import Ranks
from torchrl_ext.errors import TooLarge

LOAD_BYTES = 1 << 24  # Minibatches are drawn this many bytes at a time,
LOAD_UPDATES = 32  # and for no more updates than this.


class Replay:
    """Keeps the newest frames, and draws from them uniformly.

    Args:
        frame: Zeros like one frame, by name.
        config: Its sizes and its place.
        ranks: This rank.
        group: The minibatches that one update reads.

    Attributes:
        draws_on: The device whose generator picks the frames; at first the one that holds them.
    """

    def __init__(self, frame: Data, config: OffPolicyConfig, ranks: Ranks, group: int) -> None:
        self._ranks, self._capacity = ranks, config.buffer_frames
        self._home = home = CPU if config.buffer_on_host else ranks.device
        self.draws_on = home
        size = sum(value.nbytes for value in frame.values())
        sharers = int(os.environ.get("LOCAL_WORLD_SIZE", "1")) if home == CPU else 1
        if (need := sharers * size * self._capacity) > (have := home.total_memory()):
            raise TooLarge(
                f"{sharers * self._capacity:,} frames of replay buffer need {need / 2**30:,.1f} "
                f"GiB, and {home} has {have / 2**30:,.1f} GiB. Lower algo.buffer_frames"
                f"{'' if home == CPU else ', or set algo.buffer_on_host=true'}."
            )
        self._room = room = {
            name: value.new_empty((self._capacity, *value.shape), device=home.torch)
            for name, value in frame.items()
        }
        storage = TensorStorage(TensorDict(room, [self._capacity], home.torch), device=home.torch)
        self.buffer = ReplayBuffer(storage=storage)
        self.buffer.empty()
        self._cursor, self._rows = 0, group * config.batch_size
        self._updates = max(1, min(LOAD_UPDATES, LOAD_BYTES // (size * self._rows)))
        rows = self._updates * self._rows
        like = {name: value.expand(rows, *value.shape) for name, value in frame.items()}
        self.minibatches = Minibatches()
        self.minibatches.allocate(
            like, torch.arange(rows).view(-1, config.batch_size), ranks.device.torch
        )
        self._staged, self._upload = self.minibatches.data, None
        if home != ranks.device:
            self._staged = {name: value.clone() for name, value in like.items()}
            targets = list(self.minibatches.data.values())
            self._upload = Transfer(ranks.device, targets, list(self._staged.values()))

    def add(self, frames: Data) -> None:
        moved = {name: value.to(self._home.torch) for name, value in frames.items()}
        count = len(next(iter(moved.values())))
        if count:
            self.buffer.extend(TensorDict(moved, [count], self._home.torch))
        self._cursor = (self._cursor + count) % self._capacity

    def loads(self, updates: int) -> Iterator[int]:
        """Fill `minibatches` again and again, each time for as many updates as it yields."""
        count = updates * self._rows
        indices = torch.randint(len(self.buffer), (count,), device=self.draws_on.torch)
        parts = indices.to(self._home.torch).split(self._updates * self._rows)
        if self._upload is None:
            for part in parts:
                self._gather(part)
                yield len(part) // self._rows
            return
        with ThreadPoolExecutor(1) as pool:  # It gathers the next load while the card learns.
            gathered = pool.submit(self._gather, parts[0])
            for part, following in zip(parts, [*parts[1:], None], strict=True):
                gathered.result()
                self._upload()
                if following is not None:
                    gathered = pool.submit(self._gather, following)
                yield len(part) // self._rows

    def state(self) -> dict[str, Any]:
        frames = self.buffer[: len(self.buffer)].items() if len(self.buffer) else ()
        # Copies, because a view would be saved with all of the buffer.
        kept = {name: value.to(CPU.torch, copy=True) for name, value in frames}
        return {"frames": kept, "cursor": self._cursor}

    def load(self, parts: list[dict[str, Any]]) -> None:
        """With as many ranks as before, each gets its own back. Otherwise the frames are dealt."""
        rank, world_size = self._ranks.rank, self._ranks.world_size
        if not parts[0]["frames"]:
            return
        if len(parts) == world_size:
            frames, cursor = parts[rank]["frames"], parts[rank]["cursor"]
            self.add(frames)
            if self._cursor != cursor:  # Writing the same frames again moves the cursor.
                self.add({name: value[:cursor] for name, value in frames.items()})
            return

        def dealt(name: str) -> Tensor:
            by_age = [part["frames"][name].roll(-part["cursor"], 0) for part in parts]
            return torch.stack(by_age, 1).flatten(0, 1)[rank::world_size][-self._capacity :]

        self.add({name: dealt(name) for name in parts[0]["frames"]})

    def _gather(self, indices: Tensor) -> None:
        for name, values in self._room.items():
            torch.index_select(values, 0, indices, out=self._staged[name][: len(indices)])
