"""The nodes of a graph, and what each op means."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

BOOL, INT, FLOAT, DOUBLE = map(np.dtype, (np.bool_, np.int64, np.float32, np.float64))
LOWEST, HIGHEST = -(2**63), 2**63 - 1

COMPARISONS = ("less", "less_equal", "equal")
LOGIC = ("logical_and", "logical_or", "logical_not")
# Libraries round these differently. All other elementwise ops give NumPy's very bits.
INEXACT = (
    *("exp", "expm1", "exp2", "log", "log1p", "log2", "log10", "power", "hypot", "erf", "lgamma"),
    *("sin", "cos", "tan", "arcsin", "arccos", "arctan", "arctan2"),
    *("sinh", "cosh", "tanh", "arcsinh", "arccosh", "arctanh"),
)
EXACT = (
    *("add", "subtract", "multiply", "divide", "floor_divide", "remainder", "fmod", "negative"),
    *("absolute", "minimum", "maximum", "sqrt", "floor", "ceil", "trunc", "rint", "copysign"),
    *("bitwise_and", "bitwise_or", "bitwise_xor", "left_shift", "right_shift"),
)


def _lgamma(x: float) -> float:
    return math.inf if x <= 0 and x % 1 == 0 else math.lgamma(x)


_BEYOND_NUMPY = {"erf": np.vectorize(math.erf), "lgamma": np.vectorize(_lgamma)}
_serial = itertools.count()


class Node:
    """A flat array of each env. An argument of size 1 is broadcast.

    | Op | Arguments | Detail |
    |---|---|---|
    | constant | | Its values |
    | read | | The name of an input, and the first column |
    | the name of a NumPy ufunc | All of one dtype | |
    | select | A condition and two values | |
    | cast | A value | |
    | take | A source and positions, which are clamped | |
    | put | A source, distinct positions and values | |
    | concat | The parts | |
    | reduce, accumulate | Rows, one after the other | A ufunc or "argmax", and a row's length |
    | argsort | Likewise. It is stable, and puts NaN last | None, and a row's length |
    | bits, unit | Counters of a `Stream` | |

    Attributes:
        low, high: Bounds of its values, if they are integers.
        serial: Rises with each new node, so it orders a node after its arguments.
        formula: Of a single flag: its number in the graph's `Formulas`.
    """

    __slots__ = ("args", "detail", "dtype", "formula", "high", "low", "op", "serial", "size")

    def __init__(
        self, op: str, args: tuple[Node, ...], dtype: np.dtype, size: int, detail: Any = None
    ) -> None:
        self.op, self.args, self.dtype, self.size, self.detail = op, args, dtype, size, detail
        self.low, self.high = (0, 1) if dtype == BOOL else (LOWEST, HIGHEST)
        self.serial, self.formula = next(_serial), -1

    @property
    def is_constant(self) -> bool:
        return self.op == "constant"


FALSE, TRUE = (Node("constant", (), BOOL, 1, np.array([flag])) for flag in (False, True))
FALSE.formula, TRUE.formula = 0, 1


def computed(op: str, values: list[np.ndarray], dtype: np.dtype, detail: Any) -> np.ndarray:
    """What an op gives for these arguments."""
    with np.errstate(all="ignore"):
        return np.asarray(_function(op, detail)(*values)).astype(dtype).reshape(-1)


def _function(op: str, detail: Any) -> Callable[..., Any]:
    if op in ("reduce", "accumulate", "argsort"):
        name, length = detail
        if op == "argsort":
            return lambda x: x.reshape(-1, length).argsort(1, kind="stable")
        along = np.argmax if name == "argmax" else getattr(getattr(np, name), op)
        return lambda x: along(x.reshape(-1, length), axis=1)
    structural: dict[str, Callable[..., Any]] = {
        "select": np.where,
        "cast": np.asarray,
        "take": lambda source, at: source.take(at, mode="clip"),
        "put": _put,
        "concat": lambda *parts: np.concatenate(parts),
    }
    return structural.get(op) or _BEYOND_NUMPY.get(op) or getattr(np, op)


def _put(source: np.ndarray, at: np.ndarray, values: np.ndarray) -> np.ndarray:
    result = source.copy()
    result.put(at, values, mode="clip")
    return result


def bounds(node: Node) -> tuple[int, int]:
    """Of a node of integers, from those of its arguments. They may exceed 64 bits."""
    op, args = node.op, node.args
    if op == "constant":
        return (int(node.detail.min()), int(node.detail.max())) if node.size else (0, 0)
    if op in ("select", "put", "concat", "take"):
        parts = {"select": args[1:], "put": args[::2], "take": args[:1]}.get(op, args)
        return min(x.low for x in parts), max(x.high for x in parts)
    if op == "bits":
        return 0, 2**53 - 1
    if op == "argsort" or (op == "reduce" and node.detail[0] == "argmax"):
        return 0, node.detail[1] - 1
    if not args or args[0].dtype.kind == "f":
        return LOWEST, HIGHEST
    a, b = args[0], args[-1]
    if op in ("reduce", "accumulate"):
        name, length = node.detail
        if name == "add":
            return min(a.low, a.low * length), max(a.high, a.high * length)
        return (LOWEST, HIGHEST) if name == "multiply" else (a.low, a.high)
    return elementwise_bounds(op, a, b)


def elementwise_bounds(op: str, a: Node, b: Node) -> tuple[int, int]:
    corners = list(itertools.product((a.low, a.high), (b.low, b.high)))
    match op:
        case "cast":
            ends = [a.low, a.high]
        case "negative":
            ends = [-a.low, -a.high]
        case "absolute":
            ends = [max(0, a.low, -a.high), abs(a.low), abs(a.high)]
        case "add":
            ends = [x + y for x, y in corners]
        case "subtract":
            ends = [x - y for x, y in corners]
        case "multiply":
            ends = [x * y for x, y in corners]
        case "minimum":
            ends = list(map(min, corners))
        case "maximum":
            ends = list(map(max, corners))
        case "floor_divide" if b.low > 0:
            ends = [x // y for x, y in corners]
        case "floor_divide" | "right_shift":
            ends = [-max(-a.low, a.high), max(-a.low, a.high)]
        case "remainder":
            ends = [min(0, b.low + 1), max(0, b.high - 1)]
        case "bitwise_and" if b.low >= 0:
            ends = [0, b.high]
        case "bitwise_and" | "bitwise_or" | "bitwise_xor":
            power = 1 << max(abs(x) for pair in corners for x in pair).bit_length()
            ends = [0 if min(a.low, b.low) >= 0 else -power, power - 1]
        case _:
            ends = [LOWEST, HIGHEST]
    return min(ends), max(ends)


def in_order(results: Iterable[Node]) -> list[Node]:
    """All that these nodes depend on, each after its arguments."""
    found = set(results)
    pending = list(found)
    while pending:
        new = set(pending.pop().args) - found
        found |= new
        pending += new
    return sorted(found, key=lambda node: node.serial)
