"""One process per device: joining the other ranks, and exchanging with them."""

from typing import TYPE_CHECKING

from torchrl_ext.lazy import exports

if TYPE_CHECKING:
    from torchrl_ext.distributed.launch import join_ranks
    from torchrl_ext.distributed.ranks import Ranks

__all__ = ["Ranks", "join_ranks"]

__getattr__ = exports(__name__, {"Ranks": "ranks", "join_ranks": "launch"})
