"""Dicts. Their keys are constants, though a key that varies may choose among them."""

from __future__ import annotations

import collections
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from torchrl_ext.envs.compiled.graph import build
from torchrl_ext.envs.compiled.graph.nodes import BOOL, FALSE, TRUE, Node
from torchrl_ext.envs.compiled.python import flow
from torchrl_ext.envs.compiled.python.context import now, refuse
from torchrl_ext.envs.compiled.python.dispatch import Symbolic, call, method, rule
from torchrl_ext.envs.compiled.python.heap import known, lift
from torchrl_ext.envs.compiled.python.loops import iterate, truth, where_present, with_items
from torchrl_ext.envs.compiled.python.objects import Array, Dict, Instance, List
from torchrl_ext.envs.compiled.python.values import (
    MISSING,
    Number,
    Opaque,
    Union,
    alternatives,
    is_number,
    like,
    node_of,
    number,
    union,
)
from torchrl_ext.envs.compiled.rules import casts
from torchrl_ext.envs.compiled.rules.tables import pick, pick_real
from torchrl_ext.envs.compiled.rules.written import python as written

MAX_GRID = 1 << 20  # Keys of whole numbers are looked up in an array of at most this size.
VARIES: Any = object()


def _real_key(key: Any) -> Any:
    """What Python's dicts take, or `VARIES`."""
    if isinstance(key, tuple):
        parts = list(map(_real_key, key))
        return VARIES if any(part is VARIES for part in parts) else like(key, parts)
    if isinstance(key, List | Dict | Array):
        flow.throw(TypeError, "unhashable type")
    if isinstance(key, Instance):
        return key.real if key.real is not None else refuse("Use a number or a text as this key.")
    return VARIES if isinstance(known(key), Number | Union) else key


def _find(keys: list[Any], key: Any) -> tuple[Node, Node]:
    """The position of a key that varies among constant ones, and whether it is there."""
    rows = [each if isinstance(each, tuple) else (each,) for each in keys]
    parts: Any = key if isinstance(key, tuple) else (key,)
    parts = [
        call(int, x) if all(casts.is_whole(y) for _, y in alternatives(x)) else x for x in parts
    ]
    is_alike = all(isinstance(each, tuple) == isinstance(key, tuple) for each in keys)
    is_alike &= all(
        len(row) == len(parts) and all(map(casts.is_whole, row)) for row in [*rows, parts]
    )
    if is_alike and len(keys) > 2 and np.prod(np.ptp(rows, 0) + 1.0) <= MAX_GRID:
        return _find_in_grid(np.array(rows, np.int64), list(map(node_of, parts)))
    tests = [truth(call(written.same, lift(each), key)) for each in keys]
    options = [(test, build.constant(i)) for i, test in enumerate(tests)]
    return build.chosen(options or [(TRUE, build.constant(0))]), build.any_of(tests)


def _find_in_grid(rows: np.ndarray, parts: list[Node]) -> tuple[Node, Node]:
    lows, highs = rows.min(0), rows.max(0)
    grid = np.full(highs - lows + 1, -1)
    grid[tuple((rows - lows).T)] = np.arange(len(rows))
    place, is_inside = build.constant(0), TRUE
    for part, low, high in zip(parts, lows.tolist(), highs.tolist(), strict=True):
        is_inside = build.both(is_inside, build.negate(build.outside(part, low, high)))
        own = build.apply("subtract", build.clamp(part, low, high), build.constant(low))
        place = build.apply(
            "add", build.apply("multiply", place, build.constant(high - low + 1)), own
        )
    if np.array_equal(grid.ravel(), np.arange(len(rows))):
        return place, is_inside
    is_there = build.take(build.constant(grid >= 0, BOOL), place)
    return build.take(build.constant(grid.clip(0)), place), build.both(is_inside, is_there)


def _for_key(key: Any, then: Callable[[Any], Any]) -> Any:
    """Numbers of several types stay together, as they are found alike."""
    is_numeric = all(is_number(each) for _, each in alternatives(key))
    return then(key) if is_numeric else flow.each(then, key)


def _look_up(table: Dict, key: Any) -> Any:
    """The value, or `MISSING`."""
    if (real := _real_key(key)) is not VARIES:
        return table.get(real)
    keys = table.keys()
    position, is_there = _find(keys, key)

    def value() -> Any:
        if table.real is not None and not now().world.is_state(table.real):
            found = pick_real(position, list(table.real.values()), table.real)
            if found is not None:
                return found
        return pick(position, list(map(table.get, keys)))

    return flow.fork(is_there, value, lambda: MISSING)


@method(dict, "__getitem__")
def _get_item(table: Dict, key: Any) -> Any:
    def one(key: Any) -> Any:
        if isinstance(key, Opaque):
            return key
        value = _look_up(table, key)
        if table.default is not None:
            return flow.each(lambda x: _made(table, key) if x is MISSING else x, value)
        return flow.present(value, KeyError, "a key is missing")

    return _for_key(key, one)


def _made(table: Dict, key: Any) -> Any:
    _set_item(table, key, value := call(table.default))
    return value


@method(dict, "__contains__")
def _contains(table: Dict, key: Any) -> Any:
    return _for_key(key, lambda one: number(_is_there(_look_up(table, one)), bool))


def _is_there(value: Any) -> Node:
    return build.negate(build.any_of(c for c, each in alternatives(value) if each is MISSING))


@method(dict, "__setitem__")
def _set_item(table: Dict, key: Any, value: Any) -> None:
    def one(key: Any) -> None:
        if (real := _real_key(key)) is not VARIES:
            return table.set(real, value)
        few = flow.few_values(key) if isinstance(key, Number) else None
        if few is not None:
            return flow.each(lambda each: table.set(each, value), few)
        keys = table.keys()
        position, is_there = _find(keys, key)
        text = "A key that varies is added to a dict. Give the dict all its keys, or use an array"
        flow.escape_if(build.negate(is_there), text)
        flow.each(
            lambda i: table.set(keys[i], value), pick(position, list(map(_Index, range(len(keys)))))
        )

    _for_key(key, one)


class _Index(int):
    """A number that `pick` keeps apart from others."""


@method(dict, "__delitem__")
def _delete(table: Dict, key: Any) -> None:
    flow.throw_if(build.negate(truth(_contains(table, key))), KeyError)
    _set_item(table, key, MISSING)


def entries(table: Dict) -> list[tuple[Node, Any, Any]]:
    """Each key and value, with the condition under which they are there."""
    found = [(_is_there(table.get(key)), key, table.get(key)) for key in table.keys()]  # noqa: SIM118
    return [(TRUE if flow.certain(c) else c, key, x) for c, key, x in found if c is not FALSE]


def is_ordered(table: Dict) -> bool:
    return table.is_ordered and id(table.real) not in now().world.unordered


@method(dict, "__len__")
def _length(table: Dict) -> Any:
    return call(sum, tuple(number(condition, bool) for condition, _, _ in entries(table)))


@dataclass(eq=False)
class View(Symbolic):
    """The keys, the values or the items of a dict."""

    table: Dict
    part: str

    @property
    def type(self) -> Any:
        return type(getattr({}, self.part)())


for _name in ("keys", "values", "items"):
    method(dict, _name)(partial(View, part=_name))
method(View, "__len__")(lambda view: _length(view.table))


@method(View, "__contains__")
def _in_view(view: View, item: Any) -> Any:
    if view.part == "keys":
        return _contains(view.table, item)
    return call(written.contains, in_any_order(view), item)


def in_any_order(view: View) -> Any:
    def item(key: Any, value: Any) -> Any:
        if isinstance(value, Union):
            value = union((c, x) for c, x in value.alternatives if x is not MISSING)
        return {"keys": lift(key), "values": value, "items": (lift(key), value)}[view.part]

    return where_present([(c, item(key, value)) for c, key, value in entries(view.table)])


@method(View, "__iter__")
def _iterate(view: View) -> Any:
    if not is_ordered(view.table):
        refuse("The order of this dict's keys can differ. Give it all its keys when it is made.")
    return in_any_order(view)


method(dict, "__iter__")(lambda table: View(table, "keys"))


@method(dict, "__ior__")
def update(table: Dict, other: Any = (), /, **more: Any) -> Dict:
    def store(pair: Any) -> None:
        with_items(pair, lambda items: _set_item(table, *items))

    def one(source: Any) -> None:
        if isinstance(source, Dict):
            table.is_ordered &= is_ordered(source)
            source = in_any_order(View(source, "items"))
        iterate(source, store)

    flow.each(one, other)
    for key, value in more.items():
        table.set(key, value)
    return table


method(dict, "update")(lambda table, *args, **more: update(table, *args, **more) and None)
for _kind in (dict, collections.OrderedDict):
    rule(_kind)(lambda *args, _kind=_kind, **more: update(Dict(_kind), *args, **more))


@rule(collections.defaultdict)
def _default_dict(factory: Any = None, *args: Any) -> Dict:
    table = update(Dict(collections.defaultdict), *args)
    table.default = factory
    return table


@method(dict, "copy")
def copy_dict(table: Dict) -> Dict:
    copy = Dict(table.type)
    copy.cells = {key: table.get(key) for key in table.keys()}  # noqa: SIM118
    copy.default, copy.is_ordered = table.default, is_ordered(table)
    return copy


method(dict, "__or__")(lambda table, other: update(copy_dict(table), other))


@method(dict, "clear")
def _clear(table: Dict) -> None:
    for key in table.keys():  # noqa: SIM118
        table.set(key, MISSING)


@method(dict, "__eq__")
def _equal(a: Dict, b: Any) -> Any:
    if not isinstance(b, Dict):
        return False
    tests = (call(written.same, a.get(key), b.get(key)) for key in {*a.keys(), *b.keys()})
    return number(build.all_of(map(truth, tests)), bool)


for _name in ("get", "setdefault", "pop"):
    method(dict, _name)(partial(call, getattr(written, f"dict_{_name}")))
rule(dict.fromkeys)(partial(call, written.dict_fromkeys))
