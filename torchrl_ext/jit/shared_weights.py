"""Parameters in shared memory, as for collectors in other processes.

An audit steps the weights, takes that back and steps them again. Other processes must not see that.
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
def in_private_memory(parameter: Tensor) -> Iterator[None]:
    """Inside, its storage is a copy. What changes there is added to what others have written."""
    storage: Any = parameter.untyped_storage()
    with torch.inference_mode(False):
        whole = torch.empty(0, dtype=parameter.dtype, device=parameter.device).set_(storage)
        old = whole.clone()
        other = old.clone().untyped_storage()
    storage._swap_data_ptr_(other)
    try:
        yield
    finally:
        new = whole.clone()
        storage._swap_data_ptr_(other)
        if not new.equal(old) and whole.equal(old):
            whole.copy_(new)
        elif not new.equal(old):
            whole.add_(new - old)
