"""Proportional prioritized replay (Schaul et al., 2016), in a few of torch's ops."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from torchrl_ext.algorithms.minibatches import Data, Minibatches
from torchrl_ext.algorithms.replay.storage import Reader, Replay
from torchrl_ext.config.replay import ReplayConfig
from torchrl_ext.distributed.ranks import Ranks

WEIGHT = "priority_weight"  # TorchRL's losses weigh each frame by this entry.
PRIORITY = "priority"
# Priorities are integers, in which 1 is this. Their sums are then exact in any order, on any
# device and without float64, so a resumed run draws the same frames.
ONE = 1 << 20
LEAST_ERROR = 1e-6  # It is added to each, so that any frame can be drawn again.


class PrioritizedReplay(Replay):
    """Draws each frame in proportion to its priority. A new frame has the highest so far.

    Frames lie in blocks. A draw picks a block by the sums of all, and then a frame in it. The
    minibatches of a load are drawn together, and their errors count from the next load on.
    """

    reader: PriorityReader

    def __init__(self, frame: Data, config: ReplayConfig, ranks: Ranks, group: int) -> None:
        super().__init__(frame | {PRIORITY: torch.tensor(0)}, config, ranks, group)
        self.reader = PriorityReader(self.minibatches, config)
        size, rows, home = config.batch_size, self._updates * self._rows, self._home.torch
        self._shares = torch.arange(size, device=home).unsqueeze(1) / size
        # A load passes once over all the sums, and a few times over one block for each row.
        self._width = 2 ** max(1, round(math.log2(self._capacity / rows / 2) / 2))
        self._sums = torch.zeros(-(-self._capacity // self._width), dtype=torch.int64, device=home)
        self._blocks = self._sums.new_zeros(len(self._sums), self._width)
        self._room[PRIORITY] = self._blocks.view(-1)[: self._capacity]
        self._highest = self._sums.new_full((), ONE)

    def add(self, frames: Data) -> None:
        count, first = len(next(iter(frames.values()))), self._cursor
        super().add({PRIORITY: self._highest.expand(count)} | frames)
        for start, stop in ((first, first + count), (0, first + count - self._capacity)):
            if start < stop:
                touched = slice(start // self._width, -(-stop // self._width))
                self._sums[touched] = self._blocks[touched].sum(1)

    def loads(self, updates: int) -> Iterator[int]:
        for start in range(0, updates, self._updates):
            count = min(self._updates, updates - start)
            indices = self._draw(count * self._rows)
            self._gather(indices)
            if self._upload is not None:
                self._upload()
            reported = self.reader.priorities.view(-1).copy_(self.minibatches.data[PRIORITY])
            yield count
            self._reprioritize(indices, reported[: len(indices)].to(self._home.torch))

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"highest_priority": int(self._highest)}

    def begin_loading(self, states: list[dict[str, Any]]) -> None:
        super().begin_loading(states)
        sources = [states[self._ranks.rank]] if self._own_back else states
        self._highest.fill_(max(each["highest_priority"] for each in sources))

    def release(self) -> None:
        super().release()
        self._blocks = self._sums = self._sums.new_zeros(0)

    @torch.inference_mode()  # It saves time, as these ops are small.
    def _draw(self, count: int) -> Tensor:
        """A minibatch's blocks come from equal shares of the total, one from each share."""
        size, home = len(self._shares), self._home.torch
        # Two numbers for each frame, as the 24 bits of one cannot tell millions of frames apart.
        first, second = torch.rand(2, count, 1, device=self.draws_on.torch).to(home)
        ends = self._sums[: -(-self.count // self._width)].cumsum(0)
        points = self._shares.add(first.view(size, -1), alpha=1 / size).mul_(ends[-1])
        blocks = torch.searchsorted(ends[:-1], points.view(-1).long(), right=True)
        ends = self._blocks.index_select(0, blocks).cumsum(1)
        places = (ends <= (second * ends[:, -1:]).long()).sum(1)
        indices = places.add_(blocks, alpha=self._width).clamp_(max=self.count - 1)
        return indices.view(size, -1).T.flatten()  # So far, those of one share lay side by side.

    @torch.inference_mode()
    def _reprioritize(self, indices: Tensor, priorities: Tensor) -> None:
        """A frame that was drawn several times gets the highest."""
        self._highest.clamp_(min=priorities.max())
        self._room[PRIORITY].scatter_reduce_(0, indices, priorities, "amax", include_self=False)
        blocks = indices.div(self._width, rounding_mode="trunc")
        self._sums.scatter_(0, blocks, self._blocks.index_select(0, blocks).sum(1))


class PriorityReader(Reader):
    """Turns priorities into weights and errors into priorities, as part of the fused update.

    It writes nothing that a later update reads, so one that is undone leaves no trace.

    Attributes:
        priorities: [minibatches, frames], the new ones of a load.
    """

    def __init__(self, minibatches: Minibatches, config: ReplayConfig) -> None:
        super().__init__(minibatches)
        self._alpha, self._beta = config.priority_alpha, config.priority_beta
        self._limit = 2**62 / config.buffer_frames
        self.priorities = torch.zeros_like(minibatches.data[PRIORITY]).view(-1, config.batch_size)
        self._numbers = torch.arange(len(self.priorities), device=self.priorities.device)
        self._last = self._numbers.new_full((), -1)

    def rewind(self) -> None:
        super().rewind()
        self._last.fill_(-1)

    def next(self) -> Data:
        """The largest weight in a minibatch is 1."""
        data = super().next()
        self._last += 1
        logs = data.pop(PRIORITY).float().log()
        return data | {WEIGHT: (self._beta * (logs.amin() - logs)).exp()}

    def report(self, errors: Tensor) -> None:
        errors = errors.detach().flatten().float().abs() + LEAST_ERROR
        new = ONE * (self._alpha * errors.log()).exp()
        # NaN becomes 1, so that a run which diverges gets as far as the trainer's own message.
        new = new.where(new > 1, 1).clamp(max=self._limit).long()
        is_last = (self._numbers == self._last).unsqueeze(1)
        self.priorities.copy_(new.where(is_last, self.priorities))
