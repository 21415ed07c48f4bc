"""The forms of tuples, dicts and objects, with a slot for each item."""

from __future__ import annotations

import collections
from typing import Any

from torchrl_ext.envs.compiled.graph.nodes import Node
from torchrl_ext.envs.compiled.python.context import refuse
from torchrl_ext.envs.compiled.python.dispatch import Symbolic
from torchrl_ext.envs.compiled.python.heap import own_names, own_value
from torchrl_ext.envs.compiled.python.objects import (
    Dict,
    Instance,
)
from torchrl_ext.envs.compiled.python.values import (
    MISSING,
)
from torchrl_ext.envs.compiled.state.forms import (
    Form,
    MakeSlot,
    readable,
)
from torchrl_ext.envs.compiled.state.rows import Loader, Misfit, Row, Storer
from torchrl_ext.envs.compiled.state.world import set_value


class TupleForm(Form):
    def __init__(self, path: str, slot: MakeSlot, kind: Any, length: int) -> None:
        super().__init__(path)
        self.kind, self.slots = kind, [slot(f"{path}[{i}]") for i in range(length)]

    def inner(self) -> list[Any]:
        return self.slots

    def load(self, loader: Loader) -> Any:
        return tuple.__new__(self.kind, [slot.load(loader) for slot in self.slots])

    def store(self, value: Any, condition: Node, storer: Storer) -> None:
        for slot, item in zip(self.slots, value, strict=True):
            slot.store(item, condition, storer)

    def read(self, row: Row) -> Any:
        return tuple.__new__(self.kind, [slot.read(row) for slot in self.slots])

    def accepts(self, real: Any, row: Row) -> bool:
        return type(real) is self.kind and len(real) == len(self.slots)

    def write(self, real: Any, row: Row) -> None:
        for slot, item in zip(self.slots, real, strict=True):
            slot.write(item, row)


class TableForm(Form):
    """A dict, or an object with attributes."""

    def __init__(self, path: str, slot: MakeSlot, kind: Any) -> None:
        super().__init__(path)
        self.kind, self._slot, self.is_dict = kind, slot, issubclass(kind, dict)
        self.slots: dict[Any, Any] = {}
        self.default = slot(f"{path}.default_factory")
        self._is_ordered, self._is_new = True, True

    def inner(self) -> list[Any]:
        return [self.default, *self.slots.values()]

    def load(self, loader: Loader) -> Any:
        loader.objects[self.path] = table = (Dict if self.is_dict else Instance)(self.kind)
        table.cells = {key: slot.load(loader) for key, slot in self.slots.items()}
        table.frozen = self.frozen
        if isinstance(table, Dict):
            table.default, table.is_ordered = self.default.load(loader), self._is_ordered
        return table

    def store(self, value: Any, condition: Node, storer: Storer) -> None:
        self.freeze(value.frozen, storer)
        for key in value.cells:
            if key not in self.slots:
                storer.grow()
                self.slots[key] = self._slot(
                    self.path + (f"[{key!r}]" if self.is_dict else f".{key}")
                )
                if not self._is_new:  # The values that have been stored lack it.
                    self.slots[key].store(MISSING, condition, storer)
        self._is_new = False
        if self.is_dict:
            self.default.store(_as_lasting(value.default), condition, storer)
            own_order = [key for key in self.slots if key in value.cells]
            if self._is_ordered and not (value.is_ordered and own_order == list(value.cells)):
                storer.grow()
                self._is_ordered = False
        for key, slot in self.slots.items():
            slot.store(value.peek(key), condition, storer)

    def read(self, row: Row) -> Any:
        row.objects[self.path] = made = (
            self.kind() if self.is_dict else self.kind.__new__(self.kind)
        )
        if self.kind is collections.defaultdict:
            made.default_factory = self.default.read(row)
        for key, slot in self.slots.items():
            set_value(made, key, slot.read(row))
        return made

    def accepts(self, real: Any, row: Row) -> bool:
        return type(real) is self.kind and self.may_copy(real, row)

    def write(self, real: Any, row: Row) -> None:
        row.objects.setdefault(id(real), (self.path, real))
        for key in own_names(real):
            if key not in self.slots and own_value(real, key) is not MISSING:
                raise Misfit(f"{readable(self.path)} has gained {key!r}")
        for key, slot in self.slots.items():
            slot.write(own_value(real, key), row)


def _as_lasting(default: Any) -> Any:
    if isinstance(default, Symbolic):
        refuse("A defaultdict with a lambda is kept. Use a class such as int, or a plain dict.")
    return default
