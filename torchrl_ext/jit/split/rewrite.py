"""Makes the pieces of a function, and the function that calls them.

A piece takes the variables that it reads, and returns how it ended, the value of a `return`, and
the variables that are needed after it. All code keeps the lines and the names of the source.
"""

from __future__ import annotations

import ast
import copy
import enum
import itertools
import types
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

from torchrl_ext.jit.split import liveness
from torchrl_ext.jit.split.callbacks import OPERATORS
from torchrl_ext.jit.split.cuts import Cut, Way, is_native
from torchrl_ext.jit.split.liveness import LOOPS, Live, Names
from torchrl_ext.jit.split.ordering import Ordering, has_operations
from torchrl_ext.jit.split.source import (
    Definition,
    Source,
    arguments_of,
    called_name,
    in_scope,
    walk_all,
    walk_scope,
)

# Free variables of the new code. No source can spell these.
HOOKS, PIECES, UNBOUND = "<hooks>", "<pieces>", "<unbound>"
_EXITS = {ast.Return: 1, ast.Break: 2, ast.Continue: 3}


class Unbound(enum.Enum):
    """What is passed for a variable that has no value."""

    VALUE = 0


class PieceCode(NamedTuple):
    """`key` is the same whenever these statements are made a piece in the same way."""

    key: str
    line: int
    code: types.CodeType
    outputs: list[str]
    operators: int


class Rewriter:
    """Rewrites one function once.

    Args:
        source: Its syntax tree.
        code: Its code, which says which of its variables are free.
        cuts: All that are known, by their number.
    """

    def __init__(self, source: Source, code: types.CodeType, cuts: Mapping[int, Cut]) -> None:
        self._source, self._code, self._body = source, code, source.copy_of_body()
        self._awkward: set[int] = set()
        self._passing: dict[int, list[tuple[int, int]]] = defaultdict(list)  # Cuts, and depths.
        self._calling: dict[int, list[tuple[int, int]]] = defaultdict(list)
        self._callbacks: set[int] = set()
        self._on_the_way: set[int] = set()
        for number, cut in cuts.items():
            *calls, leaf = (id(place.node) for place in cut.places)
            if cut.way is Way.CALLBACK:
                self._on_the_way.update(calls)
                self._callbacks.add(leaf)
            else:
                self._awkward.update(calls, [leaf])
                self._passing[leaf].append((number, len(calls)))
                for depth, call in enumerate(calls):
                    self._calling[call].append((number, depth))
        self._own = liveness.local_names(source.node)
        self._declarations: list[ast.stmt] = list(liveness.declarations(source.node))
        self._pieces: list[PieceCode] = []
        self._by_python: set[ast.stmt] = set()

    def with_callbacks(self) -> types.CodeType:
        """The whole function, for a piece to call."""
        return self._compile(self._signature(), self._for_a_graph(self._body))

    def split(self) -> tuple[types.CodeType, list[PieceCode]]:
        self._name_the_instance()
        body = [_WithoutDeclarations().visit(each) for each in self._body]
        kept, changing = liveness.captured(self._source.node, self._source.file.parents)
        assigned_inside = (each for each in walk_all(body) if isinstance(each, ast.NamedExpr))
        ordering = Ordering(
            lambda node: _original(node) in self._awkward,
            self._own - set(liveness.stores(assigned_inside)),
            changing,
        )
        body = ordering.take_apart(body)
        self._own |= set(ordering.temporaries)
        self._by_python = ordering.by_python
        body = self._block(body, Live(always=kept))
        # A variable that only pieces assign is still no global.
        own = _parse("if False: NAMES = ()", self._source.node, NAMES=_stored(sorted(self._own)))
        return self._compile(self._signature(), [*self._declarations, *own, *body]), self._pieces

    def _block(self, block: list[ast.stmt], live: Live) -> list[ast.stmt]:
        made: list[ast.stmt] = []
        groups = itertools.groupby(block, self._by_python.__contains__)
        for by_python, run in reversed([(key, list(group)) for key, group in groups]):
            if by_python:
                for statement in reversed(run):
                    before = liveness.live_before([statement], live)
                    made[:0] = self._for_python(statement, live)
                    live = live._replace(after=before)
            else:
                before = liveness.live_before(run, live)
                made[:0] = self._call_piece(run, live) if has_operations(run) else run
                live = live._replace(after=before)
        return made

    def _for_python(self, statement: ast.stmt, live: Live) -> list[ast.stmt]:
        passed = []
        if isinstance(statement, ast.If):  # What it skips now, it may run in another call.
            for each in map(_original, in_scope(statement)):
                passed += self._passing[each] + self._calling[each]
        blocks = list(liveness.blocks_of(statement, live))
        inner = [self._block(*each) for each in blocks]
        for block, _ in blocks:
            block.clear()
        nodes = in_scope(statement)
        passed += [each for node in nodes for each in self._passing[_original(node)]]
        for node in nodes:
            if isinstance(node, ast.Call) and called_name(node) != "super":
                node.func = _hook("split", node.func, node.func)
        for (block, _), statements in zip(blocks, inner, strict=True):
            block += statements
        notes = (_hook("passed", statement, *map(ast.Constant, each)) for each in set(passed))
        return [*(ast.copy_location(ast.Expr(each), statement) for each in notes), statement]

    def _call_piece(self, run: list[ast.stmt], live: Live) -> list[ast.stmt]:
        exits = _Exits()
        needed = self._own & live.anywhere
        outputs = sorted(needed & set(liveness.stores(run)))
        inputs = sorted(
            (self._own & liveness.live_before(run, Live())) | (needed & liveness.deletions(run))
        )
        body = [exits.visit(each) for each in self._for_a_graph(run)]
        self._add_piece(body, inputs, outputs)

        where, piece = run[0], _parse_value(f"PIECES[{len(self._pieces) - 1}]", run[0])
        call = ast.Call(piece, [_load(f"{name}'") for name in inputs], [])
        made = [each for name in inputs for each in _read(name, where)]
        made += _parse("EXIT, VALUE, LEFT = CALL", where, CALL=call)
        if live.always:
            on_error = _parse("LEFT = PIECE.left_behind()", where, PIECE=piece)
            on_error += [*self._take(inputs, outputs, where), *_parse("raise", where)]
            made[-1:] = _parse("try: BODY\nexcept: ERROR", where, BODY=made[-1:], ERROR=on_error)
        made += self._take(inputs, outputs, where)
        for kind in exits.found:
            leave = "return VALUE" if kind is ast.Return else kind.__name__.lower()
            made += _parse(f"if EXIT == {_EXITS[kind]}: {leave}", where)
        return made

    def _add_piece(self, body: list[ast.stmt], inputs: list[str], outputs: list[str]) -> None:
        where = body[0]
        unbind = "if NAME is UNBOUND: del NAME"
        start = [each for name in inputs for each in _parse(unbind, where, NAME=name)]
        collect = [each for name in outputs for each in _read(name, where)]
        values = ast.List([_load(f"{name}'") for name in outputs], ast.Load())
        collect += _parse("LEFT += VALUES", where, VALUES=values)
        text = "LEFT = []\ntry:\n  BODY\n  return 0, None, LEFT\nfinally: COLLECT"
        whole = [*self._declarations, *start, *_parse(text, where, BODY=body, COLLECT=collect)]
        key = f"{where.lineno}:{where.col_offset} {inputs} {ast.dump(ast.Module(whole, []))}"
        operators = sum(isinstance(each, ast.BinOp | ast.Subscript) for each in walk_all(body))
        code = self._compile(arguments_of(inputs), whole)
        self._pieces.append(PieceCode(key, where.lineno, code, outputs, operators))

    def _take(self, inputs: list[str], outputs: list[str], where: ast.AST) -> list[ast.stmt]:
        """An output without a value was deleted if it went in, and else was not assigned."""
        made = []
        for i, name in enumerate(outputs):
            text = f"if LEFT[{i}] is not UNBOUND: NAME = LEFT[{i}]"
            if name in inputs:
                text = f"NAME = LEFT[{i}]\nif NAME is UNBOUND: del NAME"
            made += _parse(text, where, NAME=name)
        return made

    def _for_a_graph(self, block: list[ast.stmt]) -> list[ast.stmt]:
        return [_ForAGraph(self._callbacks, self._on_the_way).visit(each) for each in block]

    def _name_the_instance(self) -> None:
        """`super()` takes the first argument of its frame, which in a piece is another."""
        first = liveness.parameters(self._source.node)[:1]
        for node in walk_scope(ast.Module(self._body, [])):
            is_bare = isinstance(node, ast.Call) and getattr(node.func, "id", None) == "super"
            if isinstance(node, ast.Call) and is_bare and not node.args and first:
                node.args = [ast.copy_location(_load(n), node) for n in ("__class__", *first)]

    def _signature(self) -> ast.arguments:
        """The defaults are the function's, and not evaluated again."""
        arguments = copy.deepcopy(self._source.node.args)
        arguments.defaults, arguments.kw_defaults = [], [None] * len(arguments.kwonlyargs)
        for each in ast.walk(arguments):
            if isinstance(each, ast.arg):
                each.annotation = None
        return arguments

    def _compile(self, arguments: ast.arguments, body: list[ast.stmt]) -> types.CodeType:
        return self._source.compile(self._code, arguments, body, [HOOKS, PIECES, UNBOUND])


class _InScope(ast.NodeTransformer):
    def visit(self, node: ast.AST) -> Any:
        return node if isinstance(node, Definition | ast.ClassDef) else super().visit(node)


class _WithoutDeclarations(_InScope):
    def visit_Global(self, node: ast.AST) -> ast.stmt:
        return ast.copy_location(ast.Pass(), node)

    visit_Nonlocal = visit_Global


class _Exits(_InScope):
    """Turns the jumps that leave a piece into its results."""

    def __init__(self) -> None:
        self.found: dict[type, None] = {}
        self._loops = 0

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, LOOPS):
            self._loops += 1
            node.body = list(map(self.visit, node.body))
            self._loops -= 1
            node.orelse = list(map(self.visit, node.orelse))
            return node
        if type(node) not in _EXITS or (self._loops and not isinstance(node, ast.Return)):
            return super().visit(node)
        self.found[type(node)] = None
        value = getattr(node, "value", None) or ast.Constant(None)
        return _parse(f"return {_EXITS[type(node)]}, RESULT, LEFT", node, RESULT=value)[0]


class _ForAGraph(_InScope):
    """Routes the operations that are callbacks, and the calls that lead to some, through hooks."""

    def __init__(self, callbacks: set[int], on_the_way: set[int]) -> None:
        self._callbacks, self._on_the_way = callbacks, on_the_way

    def visit(self, node: ast.AST) -> Any:
        is_callback = _original(node) in self._callbacks or is_native(node)
        node = super().visit(node)
        if isinstance(node, ast.Call) and is_callback:
            callee = node.func
            if isinstance(callee, ast.Attribute) and not callee.attr.startswith("__"):
                node.func = _hook("member", callee, callee.value, ast.Constant(callee.attr))
            else:
                node.func = _hook("callback", callee, callee)
        elif isinstance(node, ast.Call) and _original(node) in self._on_the_way:
            node.func = _hook("with_callbacks", node.func, node.func)
        elif is_callback and (operation := _as_operation(node)) is not None:
            return _hook("operate", node, *operation)
        return node


def _as_operation(node: ast.AST) -> list[ast.expr] | None:
    """The name of an operator, and its operands."""
    if isinstance(node, ast.BinOp):
        kind, operands = type(node.op).__name__, [node.left, node.right]
    elif isinstance(node, ast.Compare) and len(node.ops) == 1:
        kind, operands = type(node.ops[0]).__name__, [node.left, *node.comparators]
    elif isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Load):
        kind, operands = "Subscript", [node.value, node.slice]
    else:
        return None
    return [ast.Constant(kind), *operands] if kind in OPERATORS else None


def _original(node: ast.AST) -> int:
    return vars(node).get("original", 0)


def _hook(name: str, where: ast.AST, *operands: ast.expr) -> ast.expr:
    hook = ast.Attribute(_load(HOOKS), name, ast.Load())
    return ast.copy_location(ast.Call(hook, list(operands), []), where)


def _load(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def _stored(names: Names | list[str]) -> ast.expr:
    return ast.Tuple([ast.Name(name, ast.Store()) for name in names], ast.Store())


def _read(name: str, where: ast.AST) -> list[ast.stmt]:
    text = "try: COPY = NAME\nexcept: COPY = UNBOUND"
    return _parse(text, where, COPY=f"{name}'", NAME=name)


def _parse_value(text: str, where: ast.AST) -> ast.expr:
    return vars(_parse(text, where)[0])["value"]


def _parse(text: str, where: ast.AST, **parts: Any) -> list[ast.stmt]:
    """Statements from a template. Each name stands for a part, or else for a variable of ours."""
    module = ast.parse(text)
    line = vars(where)["lineno"]
    for node in ast.walk(module):  # A traceback shows the line, and no instruction is the user's.
        vars(node).update(lineno=line, end_lineno=line, col_offset=0, end_col_offset=0)

    class Fill(ast.NodeTransformer):
        def visit_Expr(self, node: ast.Expr) -> Any:
            statements = parts.get(getattr(node.value, "id", ""))
            return statements if isinstance(statements, list) else self.generic_visit(node)

        def visit_Name(self, node: ast.Name) -> ast.AST:
            part = parts.get(node.id, f"<{node.id.lower()}>")
            return ast.copy_location(ast.Name(part, node.ctx), node) if type(part) is str else part

    return Fill().visit(module).body
