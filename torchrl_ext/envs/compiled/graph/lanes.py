"""Divides a program into stages, most of which can work on several envs with one instruction."""

from __future__ import annotations

import functools
import itertools
from dataclasses import replace
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from torchrl_ext.envs.compiled.graph.nodes import (
    BOOL,
    COMPARISONS,
    EXACT,
    INEXACT,
    INT,
    LOGIC,
    Node,
)
from torchrl_ext.envs.compiled.graph.program import Program

SMALL = (16, 4)  # The largest array that is split into numbers, at the first and the second try.
MAX_NODES, MAX_STAGES, MAX_KEPT = 1500, 60, 200  # The C++ compiler would take long over more.
MAX_ELEMENTS = 256  # Of an env's arrays between stages. More would crowd the cache.
ELEMENTWISE = {*EXACT, *INEXACT, *COMPARISONS, *LOGIC, "select", "cast", "bits", "unit", "before"}
VECTORISED = ELEMENTWISE - {*INEXACT, "floor_divide", "remainder", "fmod"}
FUNCTIONS = {"sin", "cos", "exp", "log", "log1p", "remainder"}  # Of floats, in lanes.h.


class Kind(IntEnum):
    SCALAR = 0  # A loop that takes one env at a time.
    VECTOR = 1  # A loop without calls, branches or gathers.
    CALLS = 2  # Functions that each take all lanes.


class Stage(NamedTuple):
    kind: Kind
    nodes: list[Node]


def staged(program: Program) -> tuple[Program, list[Stage]]:
    """An equal program, and its nodes other than constants. The last stage is a scalar one."""
    for small in SMALL if len(program.nodes()) <= MAX_NODES else ():
        split = _split(program, small)
        if len(split.nodes()) > MAX_NODES:
            continue
        stages = _stages(split)
        held = kept(split, stages)
        size = sum(x.size for x in held if x.size > 1)
        if len(stages) <= MAX_STAGES and len(held) <= MAX_KEPT and size <= MAX_ELEMENTS:
            return split, stages
    return program, [Stage(Kind.SCALAR, [x for x in program.nodes() if not x.is_constant])]


def needs(program: Program, stages: list[Stage], stage: Stage) -> list[Node]:
    """What a stage takes from earlier ones."""
    used = [x for node in stage.nodes for x in node.args]
    used += program.results() if stage is stages[-1] else []
    own = set(stage.nodes)
    return [x for x in dict.fromkeys(used) if x not in own and not x.is_constant]


def kept(program: Program, stages: list[Stage]) -> set[Node]:
    """The nodes whose values are held for each lane. A scalar stage reads inputs anew."""
    found = {x for stage in stages if stage.kind == Kind.CALLS for x in stage.nodes}
    for stage in stages:
        needed = needs(program, stages, stage)
        found.update(x for x in needed if x.op != "read" or stage.kind != Kind.SCALAR)
    return found


def _stages(program: Program) -> list[Stage]:
    """The kinds take turns. Each node comes as late as it can, so that few arrays are kept."""
    from_end: dict[Node, int] = {}
    stages = {0: Stage(Kind.SCALAR, [])}
    for node in reversed([x for x in program.nodes() if not x.is_constant]):
        kind, at = _kind(node), from_end.get(node, 0)
        at += (kind - at) % len(Kind)
        stages.setdefault(at, Stage(kind, [])).nodes.insert(0, node)
        from_end |= {x: max(at, from_end.get(x, 0)) for x in node.args}
    return [stages[at] for at in sorted(stages, reverse=True)]


def _kind(node: Node) -> Kind:
    if node.size == 1 and node.op in FUNCTIONS and node.dtype.kind == "f":
        return Kind.CALLS
    return Kind.VECTOR if node.size == 1 and node.op in VECTORISED else Kind.SCALAR


def _split(program: Program, small: int) -> Program:
    """Each small array becomes its numbers, and is joined again for the ops that need it whole."""
    whole: dict[Node, Node] = {}
    parts: dict[Node, list[Node]] = {}
    for node in program.nodes():
        numbers = _numbers(node, parts) if 0 < node.size <= small else None
        if numbers and node.args:
            joined = Node("concat", tuple(numbers), node.dtype, node.size)
            whole[node] = numbers[0] if node.size == 1 else joined
        elif node.args:
            args = tuple(whole[x] for x in node.args)
            whole[node] = Node(node.op, args, node.dtype, node.size, node.detail)
        else:
            whole[node] = node
        if node.size == 1:
            parts[node] = [whole[node]]
        elif 0 < node.size <= small:
            places = map(_constant, np.arange(node.size, dtype=INT))
            parts[node] = numbers or [Node("take", (whole[node], i), node.dtype, 1) for i in places]
    writes = [
        (key, start + i, part)
        for key, start, node in program.writes
        for i, part in enumerate(parts.get(node, [whole[node]]))
    ]
    faults = [fault._replace(when=whole[fault.when]) for fault in program.faults]
    return replace(program, writes=writes, faults=faults)


def _numbers(node: Node, parts: dict[Node, list[Node]]) -> list[Node] | None:
    op, dtype, each = node.op, node.dtype, range(node.size)
    if not all(x in parts for x in node.args):
        return None
    args = [parts[x] for x in node.args]
    if op == "constant":
        return list(map(_constant, node.detail))
    if op == "read":
        return [Node(op, (), dtype, 1, (node.detail[0], node.detail[1] + i)) for i in each]
    if op in ELEMENTWISE:
        return [Node(op, tuple(x[i % len(x)] for x in args), dtype, 1) for i in each]
    if op == "concat":
        return [x for part in args for x in part]
    if op == "take" and node.args[1].is_constant:
        return [args[0][i] for i in node.args[1].detail.clip(0, len(args[0]) - 1)]
    if op == "take" and node.size * len(args[0]) <= SMALL[0]:
        return [_picked(args[0], at) for at in args[1]]
    if op in ("reduce", "accumulate"):
        name, length = node.detail
        rows = [args[0][i : i + length] for i in range(0, len(args[0]), length)]
        combine = functools.partial(_apply, name)
        if op == "accumulate":
            return [x for row in rows for x in itertools.accumulate(row, combine)]
        special = {"add": _sum, "argmax": _argmax}.get(name)
        return [special(row) if special else functools.reduce(combine, row) for row in rows]
    if op == "put" and node.args[1].is_constant:
        written = dict(zip(node.args[1].detail.clip(0, node.size - 1), args[2], strict=True))
        return [written.get(i, args[0][i]) for i in each]
    return None


def _picked(numbers: list[Node], at: Node) -> Node:
    result = numbers[0]
    for i, number in enumerate(numbers[1:], 1):
        result = _apply("select", _apply("less", at, _constant(np.int64(i))), result, number)
    return result


def _sum(row: list[Node]) -> Node:
    """In the order of `sum` in numpy.h."""
    add, end = functools.partial(_apply, "add"), len(row) // 8 * 8
    zero = _constant(row[0].dtype.type(0))
    sums = [functools.reduce(add, row[k:end:8], zero) for k in range(8 if end else 1)]
    while len(sums) > 1:
        sums = list(map(add, sums[::2], sums[1::2]))
    return functools.reduce(add, row[end:], sums[0])


def _argmax(row: list[Node]) -> Node:
    best, at = row[0], _constant(np.int64(0))
    for i, number in enumerate(row[1:], 1):
        is_better = _apply("before", best, number)
        best = _apply("select", is_better, number, best)
        at = _apply("select", is_better, _constant(np.int64(i)), at)
    return at


def _apply(op: str, *args: Node) -> Node:
    """Unlike `build.apply`, it needs no graph."""
    return Node(op, args, BOOL if op in ("less", "before") else args[-1].dtype, 1)


def _constant(value: np.generic) -> Node:
    node = Node("constant", (), value.dtype, 1, np.array([value]))
    if value.dtype == INT:
        node.low = node.high = int(node.detail[0])
    return node
