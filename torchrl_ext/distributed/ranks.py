"""What ranks exchange. With one rank, every method does nothing."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from torchrl_ext.devices import Device
from torchrl_ext.distributed.shared import SharedSum
from torchrl_ext.errors import PeerLost


class Ranks:
    """This process's place among the ranks. Get one from `join_ranks`.

    Public are the methods `average_`, `broadcast_` and `sum`, and the attributes below.

    Gradients go through the device's own backend. Everything else goes through the host,
    so no float64 ever reaches an accelerator.

    Attributes:
        rank: From 0 to `world_size - 1`, over all nodes.
        world_size: How many ranks there are.
        device: This rank's device.

    Examples:
        >>> import torch
        >>> from torchrl_ext.distributed import join_ranks
        >>> with join_ranks("cpu") as ranks:
        ...     ranks.sum(torch.tensor([64])).item() == 64 * ranks.world_size
        True
    """

    def __init__(
        self,
        device: Device,
        rank: int = 0,
        world_size: int = 1,
        host_group: Any = None,
        shared_sum: SharedSum | None = None,
    ) -> None:
        self.device, self.rank, self.world_size = device, rank, world_size
        self._host_group = host_group  # None where the default group is gloo itself.
        self._shared_sum = shared_sum

    def average_(self, tensor: Tensor) -> Tensor:
        """Replace a tensor by its mean over the ranks. One flat tensor is quickest."""
        return self._in_place(self._all_reduce, tensor).div_(self.world_size)

    def broadcast_(self, tensor: Tensor) -> Tensor:
        """Replace a tensor by rank 0's."""
        return self._in_place(lambda value, group: dist.broadcast(value, 0, group), tensor)

    def sum(self, tensor: Tensor) -> Tensor:
        """The sum over the ranks, as float64 on the host."""
        return self._in_place(self._all_reduce, tensor.detach().cpu().to(torch.float64, copy=True))

    def _all_reduce(self, tensor: Tensor, group: Any) -> None:
        if self._shared_sum is not None and tensor.is_cpu:
            self._shared_sum.bind(tensor.detach(), tensor.detach())()
        else:
            dist.all_reduce(tensor, group=group)

    def _in_place(self, collective: Callable[..., object], tensor: Tensor) -> Tensor:
        if self.world_size == 1:
            return tensor
        direct = self._host_group is not None and not tensor.is_cpu
        sent = (tensor if direct else tensor.cpu()).contiguous()
        try:
            collective(sent, group=None if direct else self._host_group)
        except RuntimeError as error:
            raise PeerLost(str(error)) from error
        return tensor if sent is tensor else tensor.copy_(sent)
