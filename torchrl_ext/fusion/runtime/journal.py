"""Keeps just the values that a step overwrites in a large table, so that it can be taken back."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchrl_ext.fusion.backends.base import Cursor
from torchrl_ext.fusion.ir import schemas
from torchrl_ext.fusion.ir.interpreter import Resolver
from torchrl_ext.fusion.ir.ops import Op, View, map_views

aten = torch.ops.aten

Undo = Callable[[], object]


class Journal:
    """The writes of the step that is under way."""

    def __init__(self, cursor: Cursor) -> None:
        self._cursor, self._step = cursor, -1
        self._undos: list[Undo] = []

    def bind(self, op: Op, target: View, tensor: Resolver) -> Callable[[], None]:
        """A function to call just before the op, which writes `target`."""
        named = schemas.arguments(op.target, op.args, op.kwargs)
        named = {name: map_views(tensor, value) for name, value in named.items()}
        indexed = target == op.args[0] and schemas.writes_at_indices(op.target)
        name, table = schemas.name_of(op.target) if indexed else "", tensor(target)

        def save() -> None:
            if self._step != self._cursor.step:
                self._step, self._undos = self._cursor.step, []
            self._undos.append(_save(name, table, named))

        return save

    def clear(self) -> None:
        self._step, self._undos = -1, []

    def take_back(self) -> None:
        for undo in reversed(self._undos) if self._step == self._cursor.step else ():
            undo()


def _save(name: str, table: Tensor, named: dict[str, Any]) -> Undo:
    if name.startswith("scatter"):
        dim, index = named["dim"], named["index"].clone()
        return partial(table.scatter_, dim, index, table.gather(dim, index))
    if name == "put_":
        return partial(table.put_, index := named["index"].clone(), table.take(index))
    if "index_put" in name:
        indices = [None if each is None else each.clone() for each in named["indices"]]
    elif name.startswith("index_"):
        indices = [*[None] * (named["dim"] % table.ndim), named["index"].clone()]
    else:
        return partial(table.copy_, table.clone())
    return partial(aten.index_put_.default, table, indices, aten.index.Tensor(table, indices))
