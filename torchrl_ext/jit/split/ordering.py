"""Takes statements apart, so that only their awkward operations are left to Python.

`y = f(g(x), float(z))` becomes `a = f`, `b = g(x)`, `c = float(z)` and `y = a(b, c)`. Everything is
evaluated once, and in its old order.
"""

from __future__ import annotations

import ast
import copy
from collections.abc import Callable, Collection
from typing import Any

from torchrl_ext.jit.split.liveness import Live, Names, blocks_of, reads, stores
from torchrl_ext.jit.split.source import in_scope

_OPERANDS: dict[type, tuple[str, ...]] = {
    ast.Call: ("func", "args", "keywords"),
    ast.keyword: ("value",),
    ast.BinOp: ("left", "right"),
    ast.UnaryOp: ("operand",),
    ast.Compare: ("left", "comparators"),
    ast.Attribute: ("value",),
    ast.Subscript: ("value", "slice"),
    ast.Slice: ("lower", "upper", "step"),
    ast.Tuple: ("elts",),
    ast.List: ("elts",),
}
# The expression that each kind of statement begins by evaluating, once.
_HEADS = {ast.If: "test", ast.For: "iter"} | dict.fromkeys(
    (ast.Expr, ast.Assign, ast.AnnAssign, ast.Return), "value"
)


class Ordering:
    """That of one function.

    Args:
        is_awkward: Says of a node that Python has to run it.
        own: The variables that only the function's own statements assign.
        changing: Those that closures share with it. A statement that uses one is left to Python.

    Attributes:
        by_python: The statements that no piece may hold.
        temporaries: The variables that it has added.
    """

    def __init__(self, is_awkward: Callable[[ast.AST], bool], own: Names, changing: Names) -> None:
        self.by_python: set[ast.stmt] = set()
        self.temporaries: list[str] = []
        self._is_awkward, self._own, self._changing = is_awkward, own - changing, changing
        self._made: list[ast.stmt] = []

    def take_apart(self, block: list[ast.stmt]) -> list[ast.stmt]:
        outer, self._made = self._made, []
        for statement in block:
            self._add(statement)
        made, self._made = self._made, outer
        return made

    def _add(self, statement: ast.stmt) -> None:
        if self._has_awkward(statement):
            head = _HEADS.get(type(statement))
            if head and (value := getattr(statement, head)) is not None:
                lifted = self._lift(value)
                setattr(statement, head, lifted)
                if head == "value" and self._has_awkward(statement):
                    setattr(statement, head, self._keep(lifted))
            elif isinstance(statement, ast.AugAssign) and _is_path(statement.target):
                return self._add_update(statement)
        if self._has_awkward(statement):
            self.by_python.add(statement)
            for block, _ in list(blocks_of(statement, Live())):
                block[:] = self.take_apart(block)
        self._made.append(statement)

    def _add_update(self, statement: ast.AugAssign) -> None:
        """`a.b += c` reads `a.b` first, and writes it last."""
        target: Any = statement.target
        if not isinstance(target, ast.Name):
            self._lift_operands(target, every=True)
        old = copy.copy(target)
        old.ctx = ast.Load()
        name = self._assign(old, by_python=True)
        value = self._keep(self._lift(statement.value))
        update = ast.AugAssign(ast.Name(name.id, ast.Store()), statement.op, value)
        vars(update)["original"] = vars(statement)["original"]
        for each in (update, ast.Assign([target], name)):
            self._made.append(ast.copy_location(each, statement))
            self.by_python.add(each)

    def _lift(self, node: ast.expr) -> ast.expr:
        """An expression with nothing awkward in it, after statements for all that was."""
        if not self._has_awkward(node):
            return node
        if isinstance(node, ast.IfExp | ast.BoolOp) and not self._is_awkward(node):
            return self._branch(node)
        if not _is_orderly(node):
            return self._assign(node, by_python=True)
        if not self._is_awkward(node):
            self._lift_operands(node, every=False)
        if not self._has_awkward(node):
            return node
        self._lift_operands(node, every=True)
        return self._assign(node, by_python=True)

    def _branch(self, node: ast.IfExp | ast.BoolOp) -> ast.Name:
        """The same choice as an `if`."""
        name = self._new_name(node)

        def assign(value: ast.expr) -> ast.stmt:
            return ast.copy_location(ast.Assign([ast.Name(name.id, ast.Store())], value), value)

        if isinstance(node, ast.IfExp):
            choice = ast.If(node.test, [assign(node.body)], [assign(node.orelse)])
            self._add(ast.copy_location(choice, node))
            return name
        self._add(assign(node.values[0]))
        for value in node.values[1:]:
            test = name if isinstance(node.op, ast.And) else ast.UnaryOp(ast.Not(), name)
            self._add(ast.copy_location(ast.If(test, [assign(value)], []), value))
        return name

    def _lift_operands(self, node: ast.AST, every: bool) -> None:
        """Evaluate them beforehand: all, or up to the last that is awkward."""
        places = _places(node)
        if every and all(_is_lookup(holder[key]) for holder, key in places):
            return
        awkward = [i for i, (holder, key) in enumerate(places) if self._has_awkward(holder[key])]
        needed = places if every else places[: max(awkward, default=-1) + 1]
        for i, (holder, key) in enumerate(needed):
            lifted = self._lift(holder[key])
            holder[key] = lifted if not every and i == awkward[-1] else self._keep(lifted)

    def _keep(self, node: ast.expr) -> ast.expr:
        """An expression that gives the node's present value, whatever runs in between."""
        if isinstance(node, ast.Constant):
            return node
        if isinstance(node, ast.Name) and (node.id in self._own or node.id in self.temporaries):
            return node
        # A piece that only looked something up would have to watch all of it.
        return self._assign(node, by_python=_is_lookup(node))

    def _assign(self, node: ast.expr, by_python: bool) -> ast.Name:
        name = self._new_name(node)
        statement = ast.copy_location(ast.Assign([ast.Name(name.id, ast.Store())], node), node)
        self._made.append(statement)
        if by_python:
            self.by_python.add(statement)
        return name

    def _new_name(self, node: ast.expr) -> ast.Name:
        """It goes by the place, so that a piece stays the same when others are cut anew."""
        name = f"<{node.lineno}:{node.col_offset}>"
        while name in self.temporaries:
            name += "+"
        self.temporaries.append(name)
        return ast.copy_location(ast.Name(name, ast.Load()), node)

    def _has_awkward(self, node: ast.AST) -> bool:
        if self._changing and not self._changing.isdisjoint([*reads(node), *stores([node])]):
            return True
        return any(map(self._is_awkward, in_scope(node)))


def has_operations(nodes: Collection[ast.AST]) -> bool:
    kinds = (ast.Call, ast.BinOp, ast.AugAssign, ast.Subscript)
    return any(isinstance(each, kinds) for node in nodes for each in in_scope(node))


def _is_lookup(node: ast.AST) -> bool:
    if isinstance(node, ast.Attribute):
        return _is_lookup(node.value)
    return isinstance(node, ast.Name | ast.Constant)


def _is_path(target: ast.expr) -> bool:
    return isinstance(target, ast.Name) or _is_orderly(target)


def _is_orderly(node: ast.AST) -> bool:
    """Whether it evaluates each of its operands once, from left to right, and then acts."""
    if type(node) not in _OPERANDS or len(getattr(node, "comparators", ())) > 1:
        return False
    if any(each.arg is None for each in getattr(node, "keywords", ())):
        return False
    if any(isinstance(each, ast.NamedExpr) for each in ast.walk(node)):
        return False
    return not any(isinstance(holder[key], ast.Starred) for holder, key in _places(node))


def _places(node: ast.AST) -> list[tuple[Any, Any]]:
    """The container and the key of each operand. Keywords and slices stand for their parts."""
    places = []
    holder: Any
    for field in _OPERANDS[type(node)]:
        value = getattr(node, field)
        holder, keys = (
            (value, range(len(value))) if isinstance(value, list) else (vars(node), [field])
        )
        for key in keys:
            item = holder[key]
            if isinstance(item, ast.keyword | ast.Slice) or (
                field == "slice" and isinstance(item, ast.Tuple)
            ):
                places += _places(item)
            elif item is not None:
                places.append((holder, key))
    return places
