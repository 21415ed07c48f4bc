"""One process per device: joining the other ranks, and exchanging with them."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torchrl_ext.distributed.launch import join_ranks
    from torchrl_ext.distributed.ranks import Ranks

__all__ = ["Ranks", "join_ranks"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from torchrl_ext.distributed import launch  # Only now, because torch is slow to import.

    return getattr(launch, name)
