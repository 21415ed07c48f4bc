"""Parameters in shared memory, as for collectors in other processes.

An audit takes the real call back, and replays it. Other processes must see only the real call.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from torchrl_ext.fusion import Snapshot, storage_id

_CAN_SWAP = hasattr(torch.UntypedStorage, "_swap_data_ptr_")


def shared_weights(snapshot: Snapshot) -> dict[int, Tensor]:
    """One parameter for each such storage, by the id of that."""
    parameters = (each for each in snapshot.tensors if isinstance(each, torch.nn.Parameter))
    return {storage_id(p): p for p in parameters if _CAN_SWAP and p.is_cpu and p.is_shared()}


@contextmanager
def in_private_memory(snapshot: Snapshot) -> Iterator[bool]:
    """Inside, each of their storages is a copy, which is then dropped. Says if there are any.

    The user's function must not run there, as it might keep an address.
    """
    with torch.inference_mode(False):
        storages: list[Any] = [each.untyped_storage() for each in shared_weights(snapshot).values()]
        others = [each.clone() for each in storages]
    for storage, other in zip(storages, others, strict=True):
        storage._swap_data_ptr_(other)
    try:
        yield bool(storages)
    finally:
        for storage, other in zip(storages, others, strict=True):
            storage._swap_data_ptr_(other)
