"""Adds nodes to the current graph. Equal nodes are one, and what is constant is worked out."""

from __future__ import annotations

import functools
import hashlib
import itertools
import sys
from collections.abc import Iterable, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from torchrl_ext.envs.compiled.errors import TooLarge
from torchrl_ext.envs.compiled.graph.formulas import ALWAYS, NEVER, Formulas, TooHard
from torchrl_ext.envs.compiled.graph.nodes import (
    BOOL,
    COMPARISONS,
    DOUBLE,
    FALSE,
    HIGHEST,
    INEXACT,
    INT,
    LOGIC,
    LOWEST,
    TRUE,
    Node,
    bounds,
    computed,
)

MAX_NODES = 150_000  # Unused ones included.
MAX_SIZE = 1 << 18  # Of an array that is not constant.
MAX_CASES = 260
FEW_CASES = 4

Cases = list[tuple[Node, np.ndarray]]  # Conditions that exclude each other, each with a value.


class Graph:
    def __init__(self) -> None:
        self.nodes: dict[Any, Node] = {}
        self.formulas = Formulas()
        self.flags = {NEVER: FALSE, ALWAYS: TRUE}  # The first node of each formula.
        self.cases: dict[Node, Cases | None] = {}


current: ContextVar[Graph] = ContextVar("graph")


def constant(values: Any, dtype: np.dtype = INT) -> Node:
    if type(values) is int and dtype is INT:  # The most common case by far.
        known = current.get().nodes.get((INT, 1, values.to_bytes(8, sys.byteorder, signed=True)))
        if known is not None:
            return known
    with np.errstate(over="ignore"):
        flat = np.array(values, dtype).reshape(-1)
    if dtype == BOOL and flat.size == 1:
        return TRUE if flat[0] else FALSE
    content = flat.tobytes() if flat.size < 64 else hashlib.blake2b(flat.data).digest()
    return _intern((dtype, flat.size, content), "constant", (), dtype, flat.size, flat)


def read(name: Any, start: int, size: int, dtype: np.dtype, limits: Any = None) -> Node:
    """Columns of an input. `limits` are bounds that its integers are known to keep."""
    if not size:
        return constant([], dtype)
    node = _intern((name, start, size, dtype), "read", (), dtype, size, (name, start))
    if limits is not None:
        node.low, node.high = limits
    return node


def apply(op: str, *args: Node) -> Node:
    """An elementwise op, by the name of its ufunc."""
    size = _common_size(args)
    if op in LOGIC and size == 1:
        return {"logical_and": both, "logical_or": either, "logical_not": negate}[op](*args)  # type: ignore[operator]
    if args[0].dtype == INT and (simple := _simplify_integers(op, args, size)) is not None:
        return simple
    return _node(op, args, BOOL if op in COMPARISONS else args[0].dtype, size)


def cast(node: Node, dtype: np.dtype) -> Node:
    if node.dtype == dtype:
        return node
    if dtype == BOOL:
        return apply("logical_not", apply("equal", node, constant(0, node.dtype)))
    return _node("cast", (node,), dtype, node.size)


def select(condition: Node, then: Node, otherwise: Node) -> Node:
    size = _common_size((condition, then, otherwise))
    if condition is TRUE or then is otherwise:
        return spread(then, size)
    if condition is FALSE:
        return spread(otherwise, size)
    if then.dtype == BOOL and size == 1:
        return _flag("select", (condition, then, otherwise), condition, then, otherwise)
    return _node("select", (condition, then, otherwise), then.dtype, size)


def chosen(options: Sequence[tuple[Node, Node]]) -> Node:
    """The value whose condition holds. The last one's is not looked at."""
    result = options[-1][1]
    if len(options) > FEW_CASES and all(x.is_constant and x.size == 1 for _, x in options):
        return _one_of(options)
    for condition, value in reversed(options[:-1]):
        result = select(condition, value, result)
    return result


def _one_of(options: Sequence[tuple[Node, Node]]) -> Node:
    """Of many constants. Their conditions exclude each other, so they are its cases as they are."""
    by_value: dict[Node, Node] = {}
    for condition, value in options:
        by_value[value] = either(by_value.get(value, FALSE), condition)
    *others, result = by_value
    if result.dtype == BOOL:
        return by_value.get(TRUE, FALSE) if others else result
    for value in reversed(others):
        args = by_value[value], value, result
        result = _intern(("one of", args), "select", args, result.dtype, 1, None)
    if others and result.dtype == INT:
        current.get().cases.setdefault(result, [(c, x.detail) for x, c in by_value.items()])
    return result


def unrelated(op: str, flags: Iterable[Node]) -> Node:
    """The "logical_and" or "logical_or" of flags, as a condition of which nothing else is known.

    That keeps the formulas small where no relation to other conditions would be of use.
    """
    decisive = TRUE if op == "logical_or" else FALSE
    open_flags = [flag for flag in dict.fromkeys(flags) if flag is not negate(decisive)]
    if decisive in open_flags:
        return decisive
    if not open_flags:
        return negate(decisive)
    return functools.reduce(
        lambda a, b: _intern((op, (a, b), 0), op, (a, b), BOOL, 1, None), open_flags
    )


def both(a: Node, b: Node) -> Node:
    return _flag("logical_and", (a, b), a, b, FALSE)


def either(a: Node, b: Node) -> Node:
    return _flag("logical_or", (a, b), a, TRUE, b)


def negate(a: Node) -> Node:
    return a.args[0] if a.op == "logical_not" else _flag("logical_not", (a,), a, FALSE, TRUE)


def all_of(flags: Iterable[Node]) -> Node:
    return functools.reduce(both, flags, TRUE)


def any_of(flags: Iterable[Node]) -> Node:
    return functools.reduce(either, flags, FALSE)


def possible(*flags: Node) -> bool:
    return current.get().formulas.possible(*(flag.formula for flag in flags))


def anywhere(flags: Node) -> Node:
    """Whether any element holds."""
    if flags.size == 1:
        return flags
    return reduce("logical_or", flags, flags.size) if flags.size else FALSE


def outside(node: Node, low: int, high: int) -> Node:
    """Whether any of these integers lies beyond the bounds."""
    below, above = apply("less", node, constant(low)), apply("less", constant(high), node)
    return anywhere(apply("logical_or", below, above))


def clamp(node: Node, low: int, high: int) -> Node:
    return apply("minimum", apply("maximum", node, constant(low)), constant(high))


def spread(node: Node, size: int) -> Node:
    return node if node.size == size else take(node, constant(np.zeros(size)))


def take(source: Node, at: Node) -> Node:
    if not (at.size and source.size):
        return constant(np.zeros(at.size), source.dtype)
    if at.is_constant and not source.is_constant and (simple := _take_known(source, at)):
        return simple
    return _node("take", (source, at), source.dtype, at.size)


def put(source: Node, at: Node, values: Node) -> Node:
    if not (at.size and source.size):
        return source
    values = spread(values, at.size)
    if at.is_constant and at.size == source.size:
        return take(values, constant(at.detail.argsort()))
    return _node("put", (source, at, values), source.dtype, source.size)


def concat(parts: Sequence[Node], dtype: np.dtype) -> Node:
    joined: list[Node] = []
    for is_constant, group in itertools.groupby(parts, lambda part: part.is_constant):
        if is_constant:
            joined.append(constant(np.concatenate([part.detail for part in group]), dtype))
        else:
            joined += group
    joined = [part for part in joined if part.size]
    if len(joined) > 1 and (source := _common_source(joined)) is not None:
        return take(source, constant(np.concatenate([part.args[1].detail for part in joined])))
    if len(joined) < 2:
        return joined[0] if joined else constant([], dtype)
    return _node("concat", tuple(joined), dtype, sum(part.size for part in joined))


def _common_source(parts: list[Node]) -> Node | None:
    """The array from whose constant positions all of them were taken, if there is one."""
    if all(part.op == "take" and part.args[1].is_constant for part in parts):
        sources = {part.args[0] for part in parts}
        return sources.pop() if len(sources) == 1 else None
    return None


def reduce(name: str, rows: Node, length: int) -> Node:
    if length == 1 and name != "argmax":
        return rows
    dtype = INT if name == "argmax" else rows.dtype
    return _node("reduce", (rows,), dtype, rows.size // length, (name, length))


def accumulate(name: str, rows: Node, length: int) -> Node:
    return _node("accumulate", (rows,), rows.dtype, rows.size, (name, length))


def argsort(rows: Node, length: int) -> Node:
    return _node("argsort", (rows,), INT, rows.size, (None, length))


def draw(op: str, counters: Node) -> Node:
    dtype = INT if op == "bits" else DOUBLE
    if not counters.size:
        return constant([], dtype)
    return _intern((op, counters), op, (counters,), dtype, counters.size, None)


def cases(node: Node) -> Cases | None:
    """The few values that a node can have, if it only chooses among constants."""
    return [(TRUE, node.detail)] if node.is_constant else current.get().cases.get(node)


def _common_size(args: Sequence[Node]) -> int:
    return next((x.size for x in args if x.size != 1), 1)


def _node(op: str, args: tuple[Node, ...], dtype: np.dtype, size: int, detail: Any = None) -> Node:
    graph, key = current.get(), (op, args, dtype, detail)
    if key in graph.nodes:
        return graph.nodes[key]
    if not size:
        return constant([], dtype)
    if all(x.is_constant for x in args):
        return constant(computed(op, [x.detail for x in args], dtype, detail), dtype)
    known = _cases_of(op, args, dtype, detail)
    if known and dtype == BOOL and size == 1:
        node = any_of(condition for condition, value in known if value[0])
        return graph.nodes.setdefault(key, TRUE if all(x[0] for _, x in known) else node)
    is_choice = op == "select" and args[0].size == 1
    is_dear = not is_choice and (op in INEXACT or size > FEW_CASES)
    if known and is_dear and len(known) <= FEW_CASES:
        node = chosen([(condition, constant(value, dtype)) for condition, value in known])
        return graph.nodes.setdefault(key, node)
    node = _intern(key, op, args, dtype, size, detail)
    graph.cases.setdefault(node, known)
    return node


def _cases_of(op: str, args: tuple[Node, ...], dtype: np.dtype, detail: Any) -> Cases | None:
    options: list[Any] = list(map(cases, args))
    if op == "select" and args[0].size == 1 and all(options[1:]):
        sides = zip((args[0], negate(args[0])), options[1:], strict=True)
        pairs: list[Any] = [(side, *case) for side, each in sides for case in each]
        if len(pairs) > (MAX_CASES if dtype == INT else FEW_CASES):
            return None
        size = _common_size(args)
        found = [(both(side, c), x if x.size == size else x.repeat(size)) for side, c, x in pairs]
    elif all(options):
        counts = sorted(map(len, options))
        if len(counts) > 1 and counts[-2] > 1 and np.prod(counts, dtype=float) > FEW_CASES**2:
            return None
        found = []
        for row in itertools.product(*options):
            flags, values = zip(*row, strict=True)
            found.append((all_of(flags), computed(op, list(values), dtype, detail)))
    else:
        return None
    by_value: dict[bytes, tuple[Node, np.ndarray]] = {}
    for flag, value in found:
        if flag is not FALSE:
            other = by_value.get(value.tobytes(), (FALSE,))[0]
            by_value[value.tobytes()] = either(other, flag), value
    return list(by_value.values()) or None


def _intern(
    key: Any, op: str, args: tuple[Node, ...], dtype: np.dtype, size: int, detail: Any
) -> Node:
    graph = current.get()
    if key in graph.nodes:
        return graph.nodes[key]
    if len(graph.nodes) > MAX_NODES:
        raise TooLarge("it has too many operations, with its loops unrolled")
    if size > MAX_SIZE and op != "constant":
        raise TooLarge(f"an array that changes has {size:,} elements, of at most {MAX_SIZE:,}")
    node = graph.nodes[key] = Node(op, args, dtype, size, detail)
    if dtype == INT:
        low, high = bounds(node)
        if low >= LOWEST and high <= HIGHEST:
            node.low, node.high = low, high
    elif dtype == BOOL and size == 1:
        node.formula = graph.formulas.unknown()
        graph.flags[node.formula] = node
    return node


def _flag(op: str, args: tuple[Node, ...], condition: Node, then: Node, otherwise: Node) -> Node:
    graph = current.get()
    try:
        formula = graph.formulas.choose(condition.formula, then.formula, otherwise.formula)
    except TooHard:
        return _intern((op, args), op, args, BOOL, 1, None)
    if formula not in graph.flags:
        node = graph.flags[formula] = _intern((op, args), op, args, BOOL, 1, None)
        node.formula = formula
    return graph.flags[formula]


def _simplify_integers(op: str, args: tuple[Node, ...], size: int) -> Node | None:
    a, b = args[0], args[-1]
    if op in COMPARISONS:
        never = {"less": a.low >= b.high, "less_equal": a.low > b.high}
        always = {"less": a.high < b.low, "less_equal": a.high <= b.low}
        if always.get(op, a is b):
            return constant(np.ones(size), BOOL)
        if never.get(op, a.low > b.high or a.high < b.low):
            return constant(np.zeros(size), BOOL)
        # One form for `a <= b` and `b < a`, so that they are known to be opposites.
        return apply("logical_not", apply("less", b, a)) if op == "less_equal" else None
    for x, y in ((a, b), (b, a))[: 1 if op in ("subtract", "floor_divide") else 2]:
        neutral = {"add": 0, "subtract": 0, "multiply": 1, "floor_divide": 1}.get(op)
        keeps = {"minimum": x.high <= y.low, "maximum": x.low >= y.high}
        if y.low == y.high == neutral or keeps.get(op):
            return spread(x, size)
    return None


def _take_known(source: Node, at: Node) -> Node | None:
    """Finds the elements where they were made, if that is simpler."""
    positions, first, last = at.detail, at.low, at.high
    if first < 0 or last >= source.size:
        return None
    is_run = at.size == 1 or np.array_equal(positions, np.arange(first, last + 1))
    if is_run and at.size == source.size:
        return source
    if is_run and source.op == "read":
        name, start = source.detail
        return read(name, start + first, at.size, source.dtype, (source.low, source.high))
    if source.op == "take" and (source.args[1].is_constant or source.args[1].op == "add"):
        return take(source.args[0], take(source.args[1], constant(positions)))
    if source.op == "concat":
        start = 0
        for part in source.args:
            if start <= first and last < start + part.size:
                return take(part, constant(positions - start))
            start += part.size
    while source.op == "put" and source.args[1].is_constant:
        before, written, values = source.args
        hits = np.isin(positions, written.detail)
        if hits.all():
            order = written.detail.argsort()
            return take(
                values, constant(order[written.detail.searchsorted(positions, sorter=order)])
            )
        if hits.any():
            break
        source = before
        if source.op != "put":
            return take(source, at)
    return None
