"""A slot holds one value in any of several forms. Those of containers have slots in turn."""

from __future__ import annotations

import collections
import types
from collections.abc import Callable
from typing import Any

from torchrl_ext.envs.compiled.errors import Reason, Restart, TooLarge
from torchrl_ext.envs.compiled.graph import build
from torchrl_ext.envs.compiled.graph.nodes import TRUE, Node
from torchrl_ext.envs.compiled.python import flow
from torchrl_ext.envs.compiled.python.context import now, reason, refuse
from torchrl_ext.envs.compiled.python.dispatch import Symbolic, type_of
from torchrl_ext.envs.compiled.python.heap import own_names, own_value
from torchrl_ext.envs.compiled.python.objects import (
    Array,
    Dict,
    Instance,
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
    node_of,
    number,
    number_type,
    union,
)
from torchrl_ext.envs.compiled.rules.logs import MAX_ITEMS
from torchrl_ext.envs.compiled.state.forms import (
    ArrayForm,
    Columns,
    Fixed,
    Form,
    Reference,
    Scalar,
    is_same,
    readable,
    real_view,
)
from torchrl_ext.envs.compiled.state.rows import FORGOTTEN, Loader, Misfit, Row, Storer
from torchrl_ext.envs.compiled.state.world import set_value

MAX_FORMS, MAX_DEPTH = 300, 12
GROWTHS = 2  # A list that has outgrown its slot this often is taken to go on growing.


class Slot:
    """Attributes:
    forms: By name, in the order of the numbers in its own column.
    opaque: Why it keeps nothing, if one of its values cannot be kept.
    """

    def __init__(self, path: str, depth: int = 0) -> None:
        if depth > MAX_DEPTH:
            raise TooLarge(f"{readable(path)} is nested more than {MAX_DEPTH} deep")
        self.path, self.depth = path, depth
        self.forms: dict[str, Form] = {}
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

    def read(self, row: Row) -> Any:
        if self.opaque is not None:
            return FORGOTTEN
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
            text = f"{readable(self.path)} holds a {type_of(value).__name__}, which cannot be kept."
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
                    self._into(
                        name, lambda path, to=target: Reference(path, to), value, again, storer
                    )  # type: ignore[misc]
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
            storer.grow()
            self.forms = dict(sorted([*self.forms.items(), (name, make(f"{self.path}<{name}>"))]))
        storer.add(self.path, condition, build.constant(list(self.forms).index(name)))
        self.forms[name].store(value, condition, storer)

    def _name_of(self, real: Any) -> str:
        """It is the same in every process, so that a saved state fits."""
        for name, form in self.forms.items():
            if isinstance(form, Fixed) and is_same(form.real, real):
                return name
        if isinstance(real, str | None) or real is MISSING:
            return ascii(real).replace("<", r"\x3c").replace(">", r"\x3e")
        return f"{type(real).__name__} {len(self.forms)}"

    def _maker(self, value: Any) -> tuple[str, Callable[[str], Form]] | None:
        kind, depth = type_of(value), self.depth + 1
        name = f"{kind.__module__.partition('.')[0].startswith('numpy') * 'np.'}{kind.__name__}"
        if is_number(value):
            return name, lambda path: Scalar(path, self.path, number_type(value))
        if isinstance(value, Array):
            name = f"{value.dtype} {value.shape}"
            return name, lambda path: ArrayForm(path, value.dtype, value.shape)
        if isinstance(value, tuple):
            return f"{name} {len(value)}", lambda path: TupleForm(path, depth, kind, len(value))
        if isinstance(value, List):
            return f"{name} {value.maxlen}", lambda path: ListForm(path, depth, kind, value.maxlen)
        if isinstance(value, Table):
            return name, lambda path: TableForm(path, depth, kind)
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


def exclusive(node: Node, values: Any) -> list[Node]:
    """Whether the node has each of the values. It is known to have one."""
    tests, rest = [], TRUE
    for value in list(values)[:-1]:
        is_it = build.apply("equal", node, build.constant(value))
        tests.append(build.both(rest, is_it))
        rest = build.both(rest, build.negate(is_it))
    return [*tests, rest]


class TupleForm(Form):
    def __init__(self, path: str, depth: int, kind: Any, length: int) -> None:
        super().__init__(path)
        self.kind, self.slots = kind, [Slot(f"{path}[{i}]", depth) for i in range(length)]

    def inner(self) -> list[Slot]:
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

    def __init__(self, path: str, depth: int, kind: Any) -> None:
        super().__init__(path)
        self.kind, self.depth, self.is_dict = kind, depth, issubclass(kind, dict)
        self.slots: dict[Any, Slot] = {}
        self.default = Slot(f"{path}.default_factory", depth)
        self._is_ordered, self._is_new = True, True

    def inner(self) -> list[Slot]:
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
                self.slots[key] = Slot(
                    self.path + (f"[{key!r}]" if self.is_dict else f".{key}"), self.depth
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


class ListForm(Form):
    """A list, a deque or a set.

    Attributes:
        lengths: Those that it may have, apart from what a log has forgotten.
        log: The path under which it counts as a log, if it is one.
    """

    def __init__(self, path: str, depth: int, kind: Any, maxlen: int | None) -> None:
        super().__init__(path)
        self.kind, self.depth, self.maxlen = kind, depth, maxlen
        self.slots: list[Slot] = []
        self.lengths: list[int] = []
        self.forgotten = Scalar(f"{path} forgotten", f"{path} forgotten", int)
        self.log, self._growths = readable(path), 0

    def columns(self) -> Columns:
        if len(self.lengths) > 1:
            yield self.path, 1, None
        yield from ((name, size, None) for name, size, _ in self.forgotten.columns())
        yield from super().columns()

    def inner(self) -> list[Slot]:
        return self.slots

    def load(self, loader: Loader) -> Any:
        loader.objects[self.path] = items = List((), self.kind, None, self.maxlen)
        items.items = [slot.load(loader) for slot in self.slots]
        tests = exclusive(loader.node(self.path), self.lengths) if len(self.lengths) > 1 else [TRUE]
        items.length = union(zip(tests, self.lengths, strict=True))
        items.forgotten, items.path, items.frozen = (
            self.forgotten.load(loader),
            self.log,
            self.frozen,
        )
        return items

    def store(self, value: List, condition: Node, storer: Storer) -> None:
        self.freeze(value.frozen, storer)
        if value.forgotten != 0 and value.path != self.log:
            storer.grow()
            self.log = value.path
        lengths = [
            (c, n) for c, n in value.all_lengths() if flow.possible(build.both(condition, c))
        ]
        if not lengths:
            return
        items, forgotten, tail = value.items, value.forgotten, now().facts.tails.get(self.log)
        if tail is not None:
            items = [
                union((c, items[max(n - tail, 0) + i]) for c, n in lengths if n > i)
                for i in range(min(tail, lengths[-1][1]))
            ]
            cut = union((c, max(n - tail, 0)) for c, n in lengths)
            forgotten = number(build.apply("add", node_of(forgotten), node_of(cut)), int)
            lengths = [(c, min(n, tail)) for c, n in lengths]
        longest = self._make_room([n for _, n in lengths], storer)
        storer.add(self.path, condition, node_of(union(lengths)))
        self.forgotten.store(forgotten, condition, storer)
        for i, slot in enumerate(self.slots):
            if i < lengths[-1][1]:
                has_it = build.any_of(c for c, n in lengths if n > i)
                slot.store(items[i], build.both(condition, has_it), storer)
            elif i >= longest:  # A slot that is made in advance takes after the last item.
                slot.store(items[lengths[-1][1] - 1], condition, Storer(is_start=True))

    def _make_room(self, lengths: list[int], storer: Storer) -> int:
        """Returns the first slot that is new and that none of these lengths reaches."""
        if set(lengths) <= set(self.lengths):
            return len(self.slots)
        storer.grow()
        facts, longest = now().facts, max(lengths)
        wanted, is_longer = {*self.lengths, *lengths}, longest > len(self.slots)
        self._growths += is_longer and bool(self.lengths) and not storer.is_start
        if is_longer and self._growths >= GROWTHS:
            ahead = facts.tails.get(self.log, self.maxlen or min(2 * longest, MAX_ITEMS))
            is_endless = max(longest, ahead) > MAX_ITEMS
            if self.log not in facts.tails and (is_endless or self.log not in facts.whole):
                facts.tails[self.log] = 0
                raise Restart
            wanted |= set(range(longest, ahead + 1))
        self.lengths, first = sorted(wanted), max(longest, len(self.slots))
        self.slots += (
            Slot(f"{self.path}[{i}]", self.depth) for i in range(len(self.slots), max(wanted))
        )
        return first

    def read(self, row: Row) -> Any:
        made = self.kind() if self.maxlen is None else self.kind(maxlen=self.maxlen)
        row.objects[self.path] = made
        length = row[self.path][0] if len(self.lengths) > 1 else self.lengths[0]
        items = [FORGOTTEN] * self.forgotten.read(row) + [
            slot.read(row) for slot in self.slots[:length]
        ]
        (made.update if self.kind is set else made.extend)(items)
        return made

    def accepts(self, real: Any, row: Row) -> bool:
        is_alike = type(real) is self.kind and getattr(real, "maxlen", None) == self.maxlen
        return is_alike and self.may_copy(real, row)

    def write(self, real: Any, row: Row) -> None:
        row.objects.setdefault(id(real), (self.path, real))
        length = (
            min(len(real), len(self.slots))
            if self.forgotten.varies
            else len(real) - self.forgotten.read(row)
        )
        if length not in self.lengths:
            raise Misfit(f"{readable(self.path)} has {len(real)} items, which was not foreseen")
        items = list(real)[len(real) - length :]
        if self.kind is set:  # Its order is free, so the row's is kept.
            items = self._in_the_rows_order(items, row)
        if len(self.lengths) > 1:
            row[self.path][0] = length
        self.forgotten.write(len(real) - length, row)
        for slot, item in zip(self.slots, items, strict=False):
            slot.write(item, row)

    def _in_the_rows_order(self, items: list[Any], row: Row) -> list[Any]:
        try:
            listed = [slot.read(row) for slot in self.slots[: len(items)]]
        except (IndexError, KeyError, OverflowError):  # The row is that of a fault.
            return items
        return sorted(items, key=lambda item: listed.index(item) if item in listed else len(listed))
