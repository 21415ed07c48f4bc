"""The four ways in which a layout meets rows: as nodes or as real values, to read or to write."""

from __future__ import annotations

from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from torchrl_ext.envs.compiled.graph import build
from torchrl_ext.envs.compiled.graph.nodes import DOUBLE, INT, Node
from torchrl_ext.envs.compiled.graph.program import FLOATS, INTEGERS, Key
from torchrl_ext.envs.compiled.python.values import storage
from torchrl_ext.envs.compiled.state.placeholders import Unknown

MAX_STORED = 2**53  # Of a Python int in the state.


class Span(NamedTuple):
    """Some columns.

    Attributes:
        key: `FLOATS` or `INTEGERS`.
        dtype: Of the numbers that they hold. None if they say which form or length a value has.
    """

    key: Key
    start: int
    size: int
    dtype: np.dtype | None


Spans = dict[str, Span]


def key_for(dtype: np.dtype | None) -> Key:
    return FLOATS if dtype is not None and dtype.kind == "f" else INTEGERS


class Loader:
    """Gives the nodes that read a state.

    Attributes:
        objects: What has been loaded for each form, for those that refer to it.
    """

    def __init__(self, spans: Spans) -> None:
        self._spans = spans
        self.objects: dict[str, Any] = {}

    def node(self, name: str, limits: tuple[int, int] | None = None) -> Node:
        key, start, size, dtype = self._spans[name]
        node = build.read(key, start, size, DOUBLE if key == FLOATS else INT, limits)
        return node if dtype is None else build.cast(node, storage(dtype))


class Grows(Exception):
    """The layout would have to change."""


class Storer:
    """Collects the nodes that write a state.

    Attributes:
        has_grown: Whether the layout has had to change.
        is_start: Whether the values are those of newly built envs, and no steps lie between them.
        varies: Whether numbers get columns even while they are constant.
        seen: For the id of each object: the forms that hold it, each with its condition.
        views: Likewise for each buffer, with the array.
    """

    def __init__(self, may_grow: bool = True, is_start: bool = False) -> None:
        self.has_grown = self.varies = False
        self._may_grow, self.is_start = may_grow, is_start
        self.nodes: dict[str, list[tuple[Node, Node]]] = defaultdict(list)
        self.seen: dict[int, list[tuple[Node, Any, Any]]] = defaultdict(list)
        self.views: dict[int, list[tuple[Node, Any, Any]]] = defaultdict(list)

    def grow(self) -> None:
        """Before each change to the layout."""
        if not self._may_grow:
            raise Grows
        self.has_grown = True

    def add(self, name: str, condition: Node, node: Node) -> None:
        self.nodes[name].append((condition, node))


class Row:
    """One env's state as real numbers.

    Attributes:
        objects: While reading, the object of each form. While writing, the form of each id.
        unknowns: If it is a list, the values that are not kept are read as its items.
    """

    def __init__(self, spans: Spans, floats: np.ndarray, integers: np.ndarray, world: Any) -> None:
        self._spans, self._arrays = spans, {FLOATS: floats, INTEGERS: integers}
        self.world = world
        self.objects: dict[Any, Any] = {}
        self.unknowns: list[Unknown] | None = None

    def forgotten(self, path: str, example: Any) -> Any:
        if self.unknowns is None:
            return example
        self.unknowns.append(Unknown(path))
        return self.unknowns[-1]

    def __getitem__(self, name: str) -> np.ndarray:
        key, start, size, _ = self._spans[name]
        return self._arrays[key][start : start + size]


class Misfit(Exception):
    """A real value has no place in the layout."""
