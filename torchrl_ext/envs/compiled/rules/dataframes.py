"""Rows of a constant DataFrame or Series, at a place that varies."""

from __future__ import annotations

import operator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from torchrl_ext.envs.compiled.graph import build
from torchrl_ext.envs.compiled.python import flow
from torchrl_ext.envs.compiled.python.context import reason, refuse
from torchrl_ext.envs.compiled.python.dispatch import Symbolic, attribute, call, method
from torchrl_ext.envs.compiled.python.heap import Varies, fresh, is_numeric, real_of
from torchrl_ext.envs.compiled.python.objects import Array, Dict
from torchrl_ext.envs.compiled.python.values import Opaque, node_of, number
from torchrl_ext.envs.compiled.rules import indexing
from torchrl_ext.envs.compiled.rules.tables import checked_index, pick

MAX_TEXTS = 64  # Different ones in a column that is read.
SUMMARIES = {"mean": np.mean, "sum": np.sum, "min": np.min, "max": np.max, "median": np.median}


@dataclass(eq=False)
class Indexer(Symbolic):
    """`.iloc` or `.loc` of a real table, or of `Rows`."""

    table: Any
    by_label: bool


@dataclass(eq=False)
class Rows(Symbolic):
    """Some rows of a real table, from a start that varies. With a count of None, it is one row."""

    table: Any
    start: Any
    count: int | None

    @property
    def first(self) -> Any:
        """The same part of the real table at its start, which has the same types."""
        return self.table.iloc[0 if self.count is None else slice(self.count)]

    @property
    def type(self) -> Any:
        return type(self.first)


def _constant(key: Any) -> Any:
    try:
        return real_of(key)
    except Varies:
        refuse("The columns that are read have to be constant. Look the value up in .to_numpy().")


def _cell(column: Any, position: Any, kind: type | None = None) -> Any:
    values = column.to_numpy()
    if is_numeric(values):
        value = indexing.get_item(Array.constant(values), position)
        return value if kind is None else call(kind, value)
    codes, distinct = column.factorize(use_na_sentinel=False)
    if len(distinct) > MAX_TEXTS:
        return Opaque(
            reason(f"The column {column.name!r} holds no numbers. Convert it in __init__.")
        )
    return pick(build.take(build.constant(codes), node_of(position)), list(distinct))


def _rows(table: Any, start: Any, count: int | None) -> Any:
    return _cell(table, start) if count is None and table.ndim == 1 else Rows(table, start, count)


def _position(table: Any, label: Any) -> Any:
    """Of a label, in an index of whole numbers that follow each other."""
    labels = table.index.to_numpy()
    if labels.dtype.kind not in "iu" or (np.diff(labels) != 1).any() or not len(labels):
        refuse("The index of this table is not 0, 1, 2... Use .iloc, or reset_index() in __init__.")
    return call(operator.sub, call(operator.index, label), int(labels[0]))


@method(Indexer, "__getitem__")
def _locate(indexer: Indexer, key: Any) -> Any:
    table, name = indexer.table, "loc" if indexer.by_label else "iloc"
    if isinstance(table, Rows):
        return _locate_within(table, indexer.by_label, key)
    try:
        return fresh(flow.really(operator.getitem, getattr(table, name), real_of(key)))
    except Varies:
        rows, *columns = key if isinstance(key, tuple) else (key,)
    if columns:
        table = flow.really(
            operator.getitem, getattr(table, name), (slice(None), *map(_constant, columns))
        )
    if not isinstance(rows, slice):
        position = _position(table, rows) if indexer.by_label else call(operator.index, rows)
        if indexer.by_label:
            flow.throw_if(build.outside(node_of(position), 0, len(table) - 1), KeyError)
        return _rows(
            table, number(checked_index(node_of(position), build.constant(len(table))), int), None
        )
    if indexer.by_label:  # Its end counts, and labels before the first are no negative indices.
        start, stop = (x if x is None else _position(table, x) for x in (rows.start, rows.stop))
        stop = stop if stop is None else call(operator.add, stop, 1)
        start, stop = (x if x is None else call(max, x, 0) for x in (start, stop))
        rows = slice(start, stop, rows.step)
    return _window(table, rows, 0, len(table))


def _window(table: Any, rows: slice, offset: Any, length: int) -> Any:
    def one(part: Any) -> Rows:
        if isinstance(part, slice):
            span = range(length)[part]
            part = indexing.Window(build.constant(span.start), len(span), span.step)
        if part.step != 1:
            refuse("Rows of a table have to follow each other. Take the slice of .to_numpy().")
        return Rows(table, call(operator.add, offset, number(part.start, int)), part.count)

    return flow.each(one, indexing.window(rows, length))


def _locate_within(rows: Rows, by_label: bool, key: Any) -> Any:
    if rows.count is None:
        return _of_row(
            rows, key if by_label else rows.first.index[_constant(key)], is_real=not by_label
        )
    if by_label or isinstance(key, tuple):
        refuse("Take these rows of the whole table, or index .to_numpy() of this part.")
    if isinstance(key, slice):
        return _window(rows.table, key, rows.start, rows.count)
    index = checked_index(node_of(call(operator.index, key)), build.constant(rows.count))
    return _rows(rows.table, call(operator.add, rows.start, number(index, int)), None)


def _of_row(row: Rows, key: Any, is_real: bool = False) -> Any:
    """A row has one dtype for all its columns, unless that is `object`."""
    key = key if is_real else _constant(key)
    first = flow.really(operator.getitem, row.first, key)
    table = row.table if row.first.dtype == object else row.table.astype(row.first.dtype)
    if getattr(first, "ndim", 0):
        return Rows(table[first.index].astype(first.dtype), row.start, None)
    column = table[key].infer_objects()
    return _cell(column, row.start, type(first) if is_numeric(column.to_numpy()) else None)


@method(Rows, "__getitem__")
def _get_item(rows: Rows, key: Any) -> Any:
    if rows.count is None:
        return flow.each(partial(_of_row, rows), key)
    if isinstance(key, slice):
        return _window(rows.table, key, rows.start, rows.count)
    if rows.table.ndim == 1:
        refuse("Use .iloc or .to_numpy() on a part of a column.")
    return Rows(flow.really(operator.getitem, rows.table, _constant(key)), rows.start, rows.count)


@method(Rows, "to_numpy")
def _values(rows: Rows, dtype: Any = None) -> Any:
    values = flow.really(rows.table.to_numpy, dtype)
    if values.dtype == object:
        values = rows.table.infer_objects().to_numpy()
        if not is_numeric(values):
            return Opaque(reason("These columns are not all numbers. Choose some that are."))
    whole = Array.constant(values)
    shift = build.apply(
        "multiply", node_of(rows.start), build.constant(whole.positions.strides[0] // 8)
    )
    whole.buffer.frozen = reason("This may be a view of the DataFrame. Add .copy().")
    return Array(
        whole.buffer, whole.positions[0 if rows.count is None else slice(rows.count)], shift
    )


attribute(Rows, "values")(_values)
attribute(Rows, "iloc", "iat")(lambda rows: Indexer(rows, False))
attribute(Rows, "loc", "at")(lambda rows: Indexer(rows, True))
for _name in ("shape", "size", "empty", "columns", "dtype", "ndim"):
    attribute(Rows, _name)(lambda rows, name=_name: flow.really(getattr, rows.first, name))
method(Rows, "__len__")(lambda rows: len(rows.first))
method(Rows, "copy")(lambda rows: rows)
method(Rows, "astype")(
    lambda rows, dtype: Rows(flow.really(rows.table.astype, dtype), rows.start, rows.count)
)
method(Rows, "tolist", "to_list")(lambda rows: call(call(getattr, _values(rows), "tolist")))
method(Rows, "__iter__")(
    lambda rows: tuple(rows.first) if rows.first.ndim == 2 else call(call(getattr, rows, "tolist"))
)


@method(Rows, "__contains__")
def _has(rows: Rows, key: Any) -> bool:
    if rows.count is not None and rows.table.ndim == 1:
        refuse("`in` looks at the labels of a Series. Use it on .to_numpy().")
    return _constant(key) in rows.first


@method(Rows, "get")
def _get(rows: Rows, key: Any, default: Any = None) -> Any:
    return _get_item(rows, key) if _has(rows, key) else default


@method(Rows, "drop")
def _drop(rows: Rows, *labels: Any, **options: Any) -> Rows:
    real = {name: _constant(value) for name, value in options.items()}
    if real.get("inplace") or (
        rows.count is not None and "columns" not in real and not real.get("axis")
    ):
        refuse("Only columns can be dropped here, and not in place.")
    left = flow.really(rows.first.drop, *map(_constant, labels), **real)
    return _get_item(rows, fresh(list(left.keys())))


@method(Rows, "to_dict")
def _to_dict(row: Rows) -> Any:
    if row.count is not None:
        return Opaque(reason("Only one row can become a dict. Use .to_numpy()."))
    table, native = Dict(dict), row.first.to_dict()
    for key, first in native.items():
        value = _of_row(row, key)
        table.set(key, call(type(first), value) if isinstance(first, int | float) else value)
    return table


def _summary(function: Any, rows: Rows, **options: Any) -> Any:
    if rows.first.ndim == 2 or rows.table.isna().to_numpy().any():
        return Opaque(reason("pandas skips NaN and works by columns here. Use .to_numpy()."))
    return call(function, _values(rows), **options)


for _name, _function in SUMMARIES.items():
    method(Rows, _name)(partial(_summary, _function))
method(Rows, "std")(partial(_summary, np.std, ddof=1))
method(Rows, "var")(partial(_summary, np.var, ddof=1))


@method(Rows, "__getattr__")
def _other(rows: Rows, name: str) -> Any:
    if not hasattr(rows.type, name):
        flow.really(getattr, rows.first, name)
        return _get_item(rows, name)
    return Opaque(reason(f"There is no rule for `.{name}` of rows that vary. Use .to_numpy()."))


def is_table(value: Any) -> bool:
    return type(value).__name__ in ("DataFrame", "Series") and hasattr(value, "iloc")


def subscript(table: Any, key: Any) -> Any:
    """`table[key]`, for a key that varies."""
    if table.ndim == 2 and not isinstance(key, slice):
        refuse("The rows of a table have to be chosen by position. Use .iloc or .to_numpy().")
    return _locate(Indexer(table, not isinstance(key, slice)), key)
