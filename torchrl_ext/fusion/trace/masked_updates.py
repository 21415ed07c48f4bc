"""`x[mask] += 1` and its kin, in a form whose sizes do not depend on the mask.

Python reads the part, changes it and writes it back, and no name ever holds it. So the read may
give all of `x`, if the write then keeps only what the mask selects.
"""

from __future__ import annotations

import dis
import functools
import re
import types
from typing import Any

import torch
from torch import Tensor

from torchrl_ext.fusion.ir.tree_spec import is_plain

_BYTECODE = re.compile(r"COPY COPY \S+ LOAD_(CONST|SMALL_INT) [-+*]= SWAP SWAP STORE_SUBSCR")


class MaskedUpdates:
    """The one that is under way, if any."""

    def __init__(self) -> None:
        self._whole: Tensor | None = None

    def read(self, frame: types.FrameType, table: Tensor, mask: Any) -> Tensor | None:
        """What stands for `table[mask]`, if the frame is about to update that."""
        if (
            type(mask) is Tensor
            and mask.dtype is torch.bool
            and is_plain(table)
            and not table.requires_grad
            and (mask.shape, mask.device) == (table.shape[: mask.ndim], table.device)
            and frame.f_lasti in _updates(frame.f_code)
        ):
            self._whole = table.clone()
            return self._whole
        return None

    def write(self, table: Tensor, mask: Any, value: Any) -> bool:
        """Finish the update, if this is its write."""
        if self._whole is None or value is not self._whole:
            return False
        self._whole, selected = None, mask.reshape(*mask.shape, *[1] * (table.ndim - mask.ndim))
        table.copy_(torch.where(selected, value, table))
        return True


@functools.lru_cache(maxsize=4096)
def _updates(code: types.CodeType) -> set[int]:
    """The offsets of the reads that begin such an update."""
    instructions = list(dis.get_instructions(code))
    words = [each.argrepr if each.opname == "BINARY_OP" else each.opname for each in instructions]
    starts = (i for i in range(len(words)) if _BYTECODE.match(" ".join(words[i : i + 8])))
    return {instructions[i + 2].offset for i in starts}
