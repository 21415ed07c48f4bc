"""One process per device: joining the other ranks, and exchanging with them."""

from torchrl_ext.distributed.launch import join_ranks
from torchrl_ext.distributed.ranks import Ranks

__all__ = ["Ranks", "join_ranks"]
