"""Indexing by a tensor without dimensions, as in `prices[t]` or `prices[t : t + 8]`.

torch reads such an index as a number and returns a view, so each value would need its own trace.
Here the part is gathered into a copy instead. To the step it behaves as the view would: a write to
either side is repeated on the other.
"""

from __future__ import annotations

import sys
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchrl_ext.fusion.ir.ops import SourceLine
from torchrl_ext.fusion.ir.traces import storage_id
from torchrl_ext.fusion.ir.tree_spec import is_plain
from torchrl_ext.fusion.trace.watch import locate

aten = torch.ops.aten


class _Lookup(NamedTuple):
    table: Tensor
    indices: list[Tensor | None]
    copy: Tensor
    where: SourceLine


class Lookups:
    """The lookups of one step.

    Args:
        as_views: The lines to leave to torch, because the step keeps what they give.
        exact: Leave it to torch wherever its view would not be contiguous, as the copy is.
    """

    def __init__(self, as_views: Collection[SourceLine], exact: bool) -> None:
        self._as_views, self._exact = as_views, exact
        self._made: list[_Lookup] = []
        self._repeating = False

    def __bool__(self) -> bool:
        return bool(self._made) and not self._repeating

    def rewrite(self, table: Tensor, index: Any) -> tuple[Tensor, Any]:
        """A tensor and an index that select the same, with no tensor left to read as a number."""
        items = list(index) if type(index) is tuple else [index]
        if not any(_is_lookup(item, table) for item in items) or not _can_gather(table, items):
            return table, index
        if (where := locate(sys._getframe())) in self._as_views:
            return table, index
        widths = list(map(_width, items))
        for i, item in enumerate(items):
            after_ellipsis = any(each is ... for each in items[:i])
            dim = table.ndim - sum(widths[i:]) if after_ellipsis else sum(widths[:i])
            if not _is_lookup(item, table) or not table.size(dim):
                continue
            if self._exact and not (table.is_contiguous() and table.shape[:dim].numel() == 1):
                continue
            if (positions := _positions(item, table.size(dim))) is not None:
                indices = [*[None] * dim, positions]
                copy = aten.index.Tensor(table, indices)
                if table.shape[:dim].numel() > 1 and len(positions) < table.size(dim):
                    # As the view has gaps, so must this. Else `contiguous()` would make no copy.
                    padded = torch.cat([copy, copy.narrow(dim, 0, 1)], dim)
                    copy = padded.narrow(dim, 0, len(positions))
                self._made.append(_Lookup(table.detach(), indices, copy.detach(), where))
                table, items[i] = copy, slice(None) if isinstance(item, slice) else 0
        return table, tuple(items)

    def after_writes(self, written: Iterable[Tensor]) -> None:
        """Repeat writes to a copy in its table, and writes to a table in its copies."""
        self._repeating = True
        try:
            for tensor in filter(is_plain, written):
                current = {storage_id(tensor)}
                for table, indices, copy, _ in reversed(self._made):
                    if storage_id(copy) in current:
                        aten.index_put_.default(table, indices, copy)
                        current.add(storage_id(table))
                for table, indices, copy, _ in self._made:
                    if storage_id(table) in current and storage_id(copy) not in current:
                        copy.copy_(aten.index.Tensor(table, indices))
                        current.add(storage_id(copy))
        finally:
            self._repeating = False

    def kept_in(self, tensors: Iterable[Tensor]) -> set[SourceLine]:
        """The lines whose copies are among these. After the step, no write would be repeated."""
        storages = set(map(storage_id, tensors)) if self._made else ()
        return {each.where for each in self._made if storage_id(each.copy) in storages}


def _is_lookup(item: Any, table: Tensor) -> bool:
    if isinstance(item, slice):
        return item.step is None and _is_lookup(item.start, table) and _is_lookup(item.stop, table)
    return (
        type(item) is Tensor
        and not item.ndim
        and item.dtype in (torch.int64, torch.int32)
        and item.device == table.device
    )


def _can_gather(table: Tensor, items: list[Any]) -> bool:
    ordinary = (int, slice, type(None), type(...), Tensor)
    return (
        is_plain(table)
        and not (table.requires_grad and torch.is_grad_enabled())
        and all(type(item) in ordinary for item in items)
        and sum(map(_width, items)) <= table.ndim
    )


def _width(item: Any) -> int:
    """How many dimensions an item of an index takes."""
    if isinstance(item, Tensor) and item.dtype in (torch.bool, torch.uint8):
        return item.ndim
    return 0 if item is None or item is ... else 1


def _positions(item: Tensor | slice, size: int) -> Tensor | None:
    """The positions as a tensor of their own. None for a slice that Python would clip or wrap."""
    if isinstance(item, Tensor):
        return item.reshape(1).clone()
    if not (item.start >= 0) & (item.start < item.stop) & (item.stop <= size):
        return None
    return item.start + torch.arange(int(item.stop - item.start), device=item.start.device)
