"""A slot holds one value in any of several forms. Those of containers have slots in turn."""

from __future__ import annotations

import types
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from torchrl_ext.envs.compiled.errors import Reason, Restart, TooLarge
from torchrl_ext.envs.compiled.graph import build
from torchrl_ext.envs.compiled.graph.nodes import Node
from torchrl_ext.envs.compiled.python import flow
from torchrl_ext.envs.compiled.python.context import now, reason
from torchrl_ext.envs.compiled.python.dispatch import Symbolic, type_of
from torchrl_ext.envs.compiled.python.objects import (
    Array,
    Iterator,
    List,
    Method,
    Mutable,
    Range,
    Table,
)
from torchrl_ext.envs.compiled.python.values import (
    MISSING,
    Opaque,
    alternatives,
    is_number,
    number_type,
    union,
)
from torchrl_ext.envs.compiled.state.forms import (
    ArrayForm,
    Columns,
    Fixed,
    Form,
    Reference,
    Scalar,
    exclusive,
    is_same,
    readable,
    real_view,
)
from torchrl_ext.envs.compiled.state.lists import ListForm
from torchrl_ext.envs.compiled.state.placeholders import ANYTHING, example_of
from torchrl_ext.envs.compiled.state.rows import Loader, Misfit, Row, Storer
from torchrl_ext.envs.compiled.state.tables import TableForm, TupleForm

MAX_FORMS, MAX_DEPTH = 300, 12
MAX_GROWTHS = 16  # Readings in which a slot gains a shape of array, as under np.append.


class Slot:
    """One place of the state, or one item of a container in it.

    Attributes:
        forms: By name, in the order of the numbers in its own column.
        opaque: Why it keeps nothing, if one of its values cannot be kept.
    """

    def __init__(self, path: str, depth: int = 0) -> None:
        if depth > MAX_DEPTH:
            raise TooLarge(f"{readable(path)} is nested more than {MAX_DEPTH} deep")
        self.path, self.depth = path, depth
        self.forms: dict[str, Form] = {}
        self._growers: set[Storer] = set()
        self._example: Any = ANYTHING
        self.opaque: Reason | None = now().facts.dropped.get(path)

    def columns(self) -> Columns:
        if len(self.forms) > 1:
            yield self.path, 1, None
        for form in self.forms.values():
            yield from form.columns()

    def describe(self) -> Any:
        return [
            (name, [slot.describe() for slot in form.inner()]) for name, form in self.forms.items()
        ]

    def load(self, loader: Loader) -> Any:
        if self.opaque is not None:
            return Opaque(self.opaque)
        if len(self.forms) < 2:
            return next((form.load(loader) for form in self.forms.values()), MISSING)
        context, options = now(), []
        entry, tests = context.path, exclusive(loader.node(self.path), range(len(self.forms)))
        for test, form in zip(tests, self.forms.values(), strict=True):
            context.path = build.both(entry, test)
            options.append((test, form.load(loader)))
        context.path = entry
        return union(options)

    def store(self, value: Any, condition: Node, storer: Storer) -> None:
        for own, each in alternatives(value):
            here = build.both(condition, own)
            if self.opaque is None and flow.possible(here):
                self._store_one(each, here, storer)
        if self.opaque is not None and self._example is ANYTHING:
            self._example = example_of(value)

    def read(self, row: Row) -> Any:
        if self.opaque is not None:
            return row.forgotten(readable(self.path), self._example)
        forms = list(self.forms.values())
        return forms[row[self.path][0] if len(forms) > 1 else 0].read(row) if forms else MISSING

    def write(self, real: Any, row: Row) -> None:
        """Where several forms fit, the one that the row has already is kept."""
        if self.opaque is not None or (real is MISSING and not self.forms):
            return
        fitting = [i for i, form in enumerate(self.forms.values()) if form.accepts(real, row)]
        if not fitting:
            raise Misfit(f"{readable(self.path)} is {real!r:.80}, of a kind that was not foreseen")
        if len(self.forms) > 1:
            tag = row[self.path]
            fitting[0] = tag[0] = tag[0] if tag[0] in fitting else fitting[0]
        list(self.forms.values())[fitting[0]].write(real, row)

    def _store_one(self, value: Any, condition: Node, storer: Storer) -> None:
        if (real := _lasting(value)) is not _CHANGING:
            name = self._name_of(real)
            return self._into(name, lambda path: Fixed(path, real), value, condition, storer)
        if (maker := self._maker(value)) is None:
            storer.grow()
            text = (
                f"{readable(self.path)} holds a {type(value).__name__.lower()}, which cannot be "
                "kept for a later step. Keep numbers, arrays, lists or plain objects there."
            )
            why = value.reason if isinstance(value, Opaque) else reason(text)
            if not self.forms:
                self.opaque = why
                return
            now().facts.dropped[self.path] = why
            raise Restart  # Other forms may refer to what it has held.
        if isinstance(value, Mutable | Array):
            for earlier, target, _ in storer.seen[id(value)]:
                if flow.possible(again := build.both(condition, earlier)):
                    name = f"is {target.translate(_BRACKETS)}"
                    self._into(name, partial(Reference, target=target), value, again, storer)
                    condition = build.both(condition, build.negate(earlier))
            if not flow.possible(condition):
                return
            storer.seen[id(value)].append((condition, f"{self.path}<{maker[0]}>", value))
        self._into(*maker, value, condition, storer)

    def _into(
        self, name: str, make: Callable[[str], Form], value: Any, condition: Node, storer: Storer
    ) -> None:
        if name not in self.forms:
            if len(self.forms) >= MAX_FORMS:
                raise TooLarge(f"{readable(self.path)} takes over {MAX_FORMS} kinds of value")
            self._count_growth(value, storer)
            storer.grow()
            self.forms = dict(sorted([*self.forms.items(), (name, make(f"{self.path}<{name}>"))]))
        storer.add(self.path, condition, build.constant(list(self.forms).index(name)))
        self.forms[name].store(value, condition, storer)

    def _count_growth(self, value: Any, storer: Storer) -> None:
        if isinstance(value, Array) and not storer.is_start:
            self._growers.add(storer)
        if len(self._growers) > MAX_GROWTHS:
            text = f"{readable(self.path)} keeps growing. Give it a fixed size, and keep a count."
            now().facts.dropped[self.path] = reason(text)
            raise Restart

    def _name_of(self, real: Any) -> str:
        """It is the same in every process, so that a saved state fits."""
        for name, form in self.forms.items():
            if isinstance(form, Fixed) and is_same(form.real, real):
                return name
        if isinstance(real, str | None) or real is MISSING:
            return ascii(real).replace("<", r"\x3c").replace(">", r"\x3e")
        return f"{type(real).__name__} {len(self.forms)}"

    def _maker(self, value: Any) -> tuple[str, Callable[[str], Form]] | None:
        kind, inner = type_of(value), partial(Slot, depth=self.depth + 1)
        name = f"np.{kind.__name__}" if issubclass(kind, np.generic) else kind.__name__
        if is_number(value):
            return name, lambda path: Scalar(path, self.path, number_type(value))
        if isinstance(value, Array):
            name = f"{value.dtype} {value.shape}"
            return name, lambda path: ArrayForm(path, value.dtype, value.shape)
        if isinstance(value, tuple):
            return f"{name} {len(value)}", lambda path: TupleForm(path, inner, kind, len(value))
        if isinstance(value, List):
            return f"{name} {value.maxlen}", lambda path: ListForm(path, inner, kind, value.maxlen)
        if isinstance(value, Table):
            return name, lambda path: TableForm(path, inner, kind)
        return None


_CHANGING: Any = object()
_BRACKETS = str.maketrans("<>", "{}")


def _lasting(value: Any) -> Any:
    """The real object, if the value is a constant or was there from the start."""
    if isinstance(value, Array):
        view = real_view(value)
        return _CHANGING if view is None else view
    if isinstance(value, Mutable):
        return _CHANGING if value.real is None else value.real
    if isinstance(value, Method) and isinstance(value.function, types.FunctionType):
        receiver = _lasting(value.receiver)
        return receiver if receiver is _CHANGING else types.MethodType(value.function, receiver)
    is_ours = isinstance(value, tuple | Opaque | Symbolic | Iterator | Range | Method | slice)
    return _CHANGING if is_ours or is_number(value) else value
