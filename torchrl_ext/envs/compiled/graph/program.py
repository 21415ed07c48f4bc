"""A finished graph, with its inputs and outputs."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from torchrl_ext.envs.compiled.errors import Line
from torchrl_ext.envs.compiled.graph.nodes import Node, in_order

Key = tuple[str, ...]
# The tensors of the state. The counter of each env's `Stream` is the first of its integers.
FLOATS: Key = ("_floats",)
INTEGERS: Key = ("_integers",)
FAULT: Key = ("_fault",)  # Marks the envs whose step the real env has to make.


class Column(NamedTuple):
    """An input or an output of one env."""

    shape: tuple[int, ...]
    dtype: np.dtype


class Fault(NamedTuple):
    """A case that the graph does not compute.

    Attributes:
        when: Whether an env meets it.
        line: Where it arises.
        text: What it is.
        site: Of a loop's bound or of a size: the key under which a trial notes what is needed.
        size: The size that was not expected, if it is one.
    """

    when: Node
    line: Line
    text: str
    site: Any = None
    size: Node | None = None


@dataclass
class Program:
    """One env's `step` or `reset`, as a function from columns to columns.

    Attributes:
        inputs: What it may read.
        outputs: What it gives. Parts that no write covers are zero.
        writes: Each node with its output and its first column.
        faults: The cases that it leaves to the real env.
        branches: For each arm in the env's source, the conditions under which it runs.
        limits: Loops that have reached their bound, and go on only by a margin.
    """

    inputs: dict[Key, Column]
    outputs: dict[Key, Column]
    writes: list[tuple[Key, int, Node]]
    faults: list[Fault]
    branches: dict[tuple[Line, Any], list[Node]] = field(default_factory=dict)
    limits: list[Fault] = field(default_factory=list)

    def results(self) -> list[Node]:
        return [*(node for _, _, node in self.writes), *(fault.when for fault in self.faults)]

    def nodes(self) -> list[Node]:
        return in_order(self.results())
