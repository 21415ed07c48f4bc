"""Data for a row of updates, in memory that stays in place so that a graph can read it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

Data = dict[Any, Tensor]


def draw_order_(order: Tensor, rows: int, epochs: int) -> None:
    """Fill an order as `Minibatches.shuffle` does, but on its device and with no `randperm`.

    Not every GPU can capture that. Among millions of float32 keys some are equal, and those rows
    keep their order. But they lie side by side, so only a tie across the end of a minibatch has
    any say in what it holds.
    """
    shuffled = torch.rand(epochs, rows, device=order.device).argsort(dim=1, stable=True)
    order.view(epochs, -1).copy_(shuffled[:, : order.numel() // epochs])


class Minibatches:
    """Attributes: `data`, the frames, of which each call of `next` gives some."""

    def __init__(self) -> None:
        self.data: Data = {}

    def allocate(self, like: Data, order: Tensor, device: torch.device) -> None:
        """Make room for frames like these, to be read in the [minibatches, size] order."""
        data = {k: torch.zeros(v.shape, dtype=v.dtype, device=device) for k, v in like.items()}
        self.adopt(data, order.to(device))

    def adopt(self, data: Data, order: Tensor) -> None:
        """Read these very tensors, which the caller fills."""
        self.data, self._order, self._cursor = data, order, order.new_zeros(1)

    def shuffle(self, data: Data, epochs: int, count: int) -> None:
        """Take a batch, and order it anew for each epoch. Rows that are left over sit it out."""
        some = next(iter(data.values()))
        rows = some.shape[0]
        if not self.data:
            order = torch.zeros(epochs * count, rows // count, dtype=torch.int64)
            self.allocate(data, order, some.device)
        torch._foreach_copy_([self.data[key] for key in data], list(data.values()))
        for epoch in self._order.view(epochs, -1).unbind():
            if rows % count:
                epoch.copy_(torch.randperm(rows)[: rows - rows % count])
            else:
                torch.randperm(rows, out=epoch)

    def rewind(self) -> None:
        self._cursor.zero_()

    def past_first(self) -> Tensor:
        """Whether another minibatch came before the one that `next` gave last."""
        return self._cursor[0] > 1

    def next(self) -> Data:
        rows = self._order.index_select(0, self._cursor)[0]
        self._cursor += 1
        return {key: value.index_select(0, rows) for key, value in self.data.items()}
