"""`x[mask] += y[mask] * 2` and its kin, in a form whose sizes do not depend on the mask.

Python gets the part that it has asked for, but the trace works on the whole tensor, and a write
through an equal mask keeps what that selects. Any other use of the part may tell its size. So
before that the trace selects it after all, behind a guard on the size.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchrl_ext.fusion.ir import schemas
from torchrl_ext.fusion.ir.traces import storage_id
from torchrl_ext.fusion.ir.tree_spec import is_bare, is_plain

# These cannot fail for an element that is not selected, and round alike wherever it lies.
_ARITHMETIC = {
    *("add", "sub", "mul", "div", "neg", "abs", "add_", "sub_", "mul_", "div_"),
    *("__radd__", "__rsub__", "__rmul__"),
}
# The whole of a tensor is worked on if it has at most so many elements, or so many in a row.
SMALL_TENSOR, SMALL_ROW = 1 << 18, 64


class _Selection(NamedTuple):
    part: weakref.ref[Tensor]
    whole: Tensor
    mask: Tensor  # A copy.
    origin: Tensor  # The step's own mask.


class Selections:
    """The parts that one step has selected by a mask, and whose size it has not learnt.

    Args:
        unrecorded: Inside it, ops stay out of the trace.
    """

    def __init__(self, unrecorded: Callable[[], AbstractContextManager[None]]) -> None:
        self._unrecorded = unrecorded
        self._open: dict[int, _Selection] = {}  # By the id of the part.

    def __bool__(self) -> bool:
        return bool(self._open)

    def read(self, table: Tensor, mask: Any) -> Tensor | None:
        """`table[mask]`, or None if that is no selection of this kind."""
        if not _selects_rows(mask, table):
            return None
        if table.numel() > max(SMALL_TENSOR, SMALL_ROW * mask.numel()):
            return None
        with self._unrecorded():
            part = table[mask]
        return self._add(part, table.clone(), mask.clone(), mask)

    def compute(self, function: Any, name: str, args: tuple[Any, ...]) -> Tensor | None:
        """The result of arithmetic on parts and numbers, or None for any other call."""
        found = list(map(self._find, args))
        if name not in _ARITHMETIC or not any(found) or (name[-2:] != "__" and not found[0]):
            return None
        first, *others = filter(None, found)
        numbers = (arg for arg, each in zip(args, found, strict=True) if each is None)
        if not all(type(each) in (int, float) for each in numbers):
            return None
        if not all(_are_alike(first, each.whole, each.mask, each.origin) for each in others):
            return None
        with self._unrecorded():
            part = function(*args)
        wholes = (each.whole if each else arg for arg, each in zip(args, found, strict=True))
        return self._add(part, function(*wholes), first.mask, first.origin)

    def write(self, table: Tensor, mask: Any, part: Any) -> bool:
        """`table[mask] = part`, if the part comes from an equal mask. Says whether it does."""
        found = self._find(part)
        if found is None or self._find(table) or self._find(mask):
            return False
        if not _selects_rows(mask, table) or table.dtype is not part.dtype:
            return False
        if not _are_alike(found, table, mask, mask):
            return False
        selected = mask.reshape(*mask.shape, *[1] * (table.ndim - mask.ndim))
        table.copy_(torch.where(selected, found.whole, table))
        return True

    def settle(self, values: Any) -> None:
        """Have the trace select the parts that are among these values."""
        for part in schemas.tensors_in(values):
            if found := self._find(part):
                del self._open[id(part)]
                selected = found.whole[found.mask]
                with self._unrecorded():
                    part.data = selected

    def settle_all(self) -> None:
        """At the end of the step, for those that it has kept."""
        self.settle([each.part() for each in list(self._open.values())])

    def holds_any(self, values: Any) -> bool:
        """Whether any of these values lies in the memory of a part."""
        parts = [each.part() for each in list(self._open.values())]
        storages = {storage_id(part) for part in parts if part is not None}
        tensors = filter(is_bare, schemas.tensors_in(values))
        return any(storage_id(each) in storages for each in tensors)

    def after_writes(self, written: list[Tensor]) -> None:
        """A mask that is written no longer stands for its copy."""
        storages = {storage_id(each) for each in written if is_plain(each)}
        for key, each in list(self._open.items()):
            if storage_id(each.origin) in storages:
                self._open[key] = each._replace(origin=each.mask)

    def _add(self, part: Tensor, whole: Tensor, mask: Tensor, origin: Tensor) -> Tensor:
        key = id(part)
        reference = weakref.ref(part, lambda _: self._open.pop(key, None))
        self._open[key] = _Selection(reference, whole, mask, origin)
        return part

    def _find(self, value: Any) -> _Selection | None:
        return self._open.get(id(value))


def _selects_rows(mask: Any, table: Tensor) -> bool:
    return (
        is_bare(mask)
        and is_bare(table)
        and mask.dtype is torch.bool
        and mask.ndim > 0
        and (mask.shape, mask.device) == (table.shape[: mask.ndim], table.device)
    )


def _are_alike(selection: _Selection, whole: Tensor, mask: Tensor, origin: Tensor) -> bool:
    """Whether both select the same places. That is a guard, which `~done` twice always passes."""
    shapes = (whole.shape, mask.shape, mask.device)
    if shapes != (selection.whole.shape, selection.mask.shape, selection.mask.device):
        return False
    return origin is selection.origin or bool((mask == selection.mask).all())
