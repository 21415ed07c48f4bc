"""Runs what is computed once for each batch as one device graph."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from torchrl_ext.algorithms.minibatches import Data
from torchrl_ext.algorithms.updates import ACCELERATOR_UPDATES, Updates
from torchrl_ext.distributed.ranks import Ranks


class BatchGraph:
    """A function of a batch's tensors, which reads no value on the host.

    Args:
        function: From the tensors to a flat result.
        state: All else that it reads and writes, by name.
        carried: The tensors of that state which it hands from one batch to the next.
        ranks: As for `Updates`, like `fuse` and `total_updates`. So it is fused if the update is.

    Attributes:
        inputs: Copies of the last batch's tensors, which stay in place.
        average: Inside the function, gives the mean of a flat tensor over the ranks.
    """

    def __init__(
        self,
        function: Callable[[Data], Tensor],
        state: Mapping[str, object],
        carried: list[Tensor],
        ranks: Ranks,
        fuse: bool | str,
        total_updates: int,
    ) -> None:
        self.inputs: Data = {}
        self._carried = carried
        state = {**state, "inputs": self.inputs, "carried": carried}
        total = min(total_updates, ACCELERATOR_UPDATES)  # One run a batch does not repay Inductor.
        self._updates = Updates(lambda: function(self.inputs), state, ranks, fuse, total)
        self.average = self._updates.average

    def __call__(self, tensors: Data) -> Tensor:
        if not self.inputs:
            self.inputs.update({key: t.new_empty(t.shape) for key, t in tensors.items()})
        for dtype in {tensor.dtype for tensor in tensors.values()}:  # One launch for each.
            keys = [key for key, tensor in tensors.items() if tensor.dtype is dtype]
            torch._foreach_copy_([self.inputs[k] for k in keys], [tensors[k] for k in keys])
        self._updates.warm_up(self._carried, lambda: None)
        return self._updates.run(1)[0]
