"""What a simulator does to the TensorDict that it is given.

A graph gives the simulator a copy. So its changes travel back in the result, and the step makes
them again on the original, where they reach whatever shares that memory.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable

import torch
from tensordict import TensorDictBase
from torch import Tensor

from torchrl_ext.fusion import is_plain

# The entries that were written in place, those that were set, and those that were removed.
WRITTEN, SET, REMOVED = "_written_inputs", "_set_inputs", "_removed_inputs"

Call = Callable[[TensorDictBase], TensorDictBase]


def reporting_changes(call: Call, data: TensorDictBase) -> TensorDictBase:
    """The call's result, with what it has changed in its argument."""
    given = dict(data.items(True, True))
    # Values are compared, as a write through NumPy or `.data` leaves a tensor's version alone.
    before = {key: _contents(value) for key, value in given.items() if is_plain(value)}
    result = call(data)
    now = dict(data.items(True, True))
    changes = {
        WRITTEN: {key: given[key] for key, old in before.items() if _differs(given[key], old)},
        SET: {key: value for key, value in now.items() if value is not given.get(key)},
        REMOVED: {key: value for key, value in given.items() if key not in now},
    }
    for name, entries in changes.items():
        if entries:
            groups = data.select(*entries, strict=False)  # They keep their batch sizes.
            result = result.copy().set(name, groups.update(entries))
    return result


def applying_changes(call: Call, data: TensorDictBase) -> TensorDictBase:
    """Make a call that reports its changes, and make those in `data`."""
    given = data.copy()
    result = call(data)
    if (written := result.pop(WRITTEN, None)) is not None:
        for key, value in written.items(True, True):
            given.get(key).copy_(value)
    if (entries := result.pop(SET, None)) is not None:
        data.update(entries)
    if (removed := result.pop(REMOVED, None)) is not None:
        data.exclude(*removed.keys(True, True), inplace=True)
    return result


def _contents(tensor: Tensor) -> bytes | Tensor:
    dense = tensor.contiguous()
    if dense.is_cpu:
        return ctypes.string_at(dense.data_ptr(), dense.nbytes)
    return dense.detach().flatten().clone().view(torch.uint8)


def _differs(tensor: Tensor, old: bytes | Tensor) -> bool:
    new = _contents(tensor)
    if isinstance(new, Tensor) and isinstance(old, Tensor):
        return not torch.equal(new, old)
    return new != old
