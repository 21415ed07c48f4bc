"""The syntax tree of a function, and code that is compiled from a rewritten one."""

from __future__ import annotations
import __future__

import ast
import copy
import functools
import itertools
import linecache
import types
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
Span = tuple[tuple[int, int], tuple[int, int]]  # From a line and a column, to another.

# These see the frame's own variables, or suspend it.
_INTROSPECTION = {"locals", "eval", "exec", "_getframe", "currentframe", "breakpoint"}
_SUSPENSIONS = (ast.Yield, ast.YieldFrom, ast.Await, ast.AsyncFunctionDef)


class Source:
    """One function, as it is written."""

    def __init__(self, file: _File, node: Definition) -> None:
        self.file, self.node = file, node

    @functools.cached_property
    def can_be_rewritten(self) -> bool:
        for node in ast.walk(self.node):
            name = getattr(node, "id", None) or getattr(node, "attr", None)
            if name in _INTROSPECTION and not (name == "eval" and isinstance(node, ast.Attribute)):
                return False
            if called_name(node) in ("vars", "dir") and not getattr(node, "args", None):
                return False
        own = [self.node, *walk_scope(self.node)]
        is_generic = bool(getattr(self.node, "type_params", None))
        return not is_generic and not any(isinstance(each, _SUSPENSIONS) for each in own)

    def node_at(self, span: Span) -> ast.AST | None:
        """The innermost expression or statement around an instruction."""
        found = None
        for node in walk_scope(self.node):  # A parent comes before its children.
            if isinstance(node, ast.expr | ast.stmt):
                start, end = span_of(node)
                if start <= span[0] and span[1] <= end:
                    found = node
        return found

    def copy_of_body(self) -> list[ast.stmt]:
        """Each of its nodes has the `original` that it was copied from."""
        node = self.node
        body: Any = node.body
        if isinstance(node, ast.Lambda):
            body = [ast.copy_location(ast.Return(node.body), node.body)]
        copied = copy.deepcopy(body)
        for old, new in zip(walk_all(body), walk_all(copied), strict=True):
            vars(new)["original"] = id(old)
        return copied

    def compile(
        self, like: types.CodeType, arguments: ast.arguments, body: list[ast.stmt], more: list[str]
    ) -> types.CodeType:
        """Code with the name, the lines and the free variables of another, and `more` of those."""
        function = self._define("<rewritten>", arguments, body)
        outer: ast.stmt = self._define(
            "<scope>", arguments_of([*like.co_freevars, *more]), [function]
        )
        classes = (each for each in self.file.around(self.node) if isinstance(each, ast.ClassDef))
        if (owner := next(classes, None)) is not None:  # It gives private names their prefix.
            outer = _located(f"class {owner.name}: pass", self.node, body=[outer])
        module = self.file.compile([ast.fix_missing_locations(outer)], like)
        code = next(each for each in codes_in(module) if each.co_name == "<rewritten>")
        code = code.replace(co_name=like.co_name, co_qualname=like.co_qualname)
        self.file.verified.update(codes_in(code))
        return code

    def _define(self, name: str, arguments: ast.arguments, body: list[ast.stmt]) -> ast.stmt:
        return _located("def f(): pass", self.node, name=name, args=arguments, body=body)


class _File:
    """Attributes:
    verified: The code that is known to come from this text.
    """

    def __init__(self, path: str, text: str) -> None:
        self.path = path
        with warnings.catch_warnings(action="ignore"):
            self._tree = ast.parse(text)
        pairs = ((node, ast.iter_child_nodes(node)) for node in ast.walk(self._tree))
        self.parents = {child: node for node, children in pairs for child in children}
        self._sources = {n: Source(self, n) for n in self.parents if isinstance(n, Definition)}
        self.verified: set[types.CodeType] = set()
        self._compiled: set[ast.AST] = set()

    def source_of(self, code: types.CodeType) -> Source | None:
        spans = filter(None, map(_as_span, code.co_positions()))
        inner = [span for span in spans if span[0] != span[1]]
        named = [
            node
            for node in self._sources
            if getattr(node, "name", "<lambda>") == code.co_name
            and _first_line(node) <= code.co_firstlineno <= node.lineno
        ]
        if len(named) > 1:  # Lambdas on one line. The outermost instruction is its whole body.
            named = [node for node in named if span_of(node.body) in inner]
        return self._sources[named[0]] if named and self._is_from_here(code, named[0]) else None

    def around(self, node: ast.AST) -> Iterator[ast.AST]:
        while node in self.parents:
            yield (node := self.parents[node])

    def compile(self, body: list[ast.stmt], like: types.CodeType) -> types.CodeType:
        flags = like.co_flags & __future__.annotations.compiler_flag
        with warnings.catch_warnings(action="ignore"):
            return compile(ast.Module(body, []), self.path, "exec", flags, dont_inherit=True)

    def _is_from_here(self, code: types.CodeType, node: ast.AST) -> bool:
        """The file may have been edited since. A notebook compiles each statement by itself."""
        statement: Any = [node, *self.around(node)][-2]
        for key, body in ((statement, [statement]), (self._tree, self._tree.body)):
            if code not in self.verified and key not in self._compiled:
                self._compiled.add(key)
                self.verified.update(codes_in(self.compile(body, code)))
        return code in self.verified


def source_of(code: types.CodeType) -> Source | None:
    """None if it cannot be read or rewritten."""
    linecache.checkcache(code.co_filename)  # The file may have been edited and loaded again.
    text = "".join(linecache.getlines(code.co_filename))
    try:
        source = _parse(code.co_filename, text).source_of(code)
    except (SyntaxError, ValueError, RecursionError):
        return None
    return source if source is not None and source.can_be_rewritten else None


_parse = functools.lru_cache(maxsize=64)(_File)


def instruction_span(code: types.CodeType, offset: int) -> Span | None:
    return _as_span(next(itertools.islice(code.co_positions(), offset // 2, None), (None,) * 4))


def span_of(node: Any) -> Span:
    return (node.lineno, node.col_offset), (node.end_lineno, node.end_col_offset)


def walk_all(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    return itertools.chain.from_iterable(map(ast.walk, nodes))


def walk_scope(node: ast.AST) -> Iterator[ast.AST]:
    """All below a node, but for the bodies of the functions and classes that it defines."""
    for child in ast.iter_child_nodes(node):
        yield child
        if not isinstance(child, Definition | ast.ClassDef):
            yield from walk_scope(child)


def in_scope(node: ast.AST) -> list[ast.AST]:
    """The same with the node itself, which may be such a definition."""
    return [node] if isinstance(node, Definition | ast.ClassDef) else [node, *walk_scope(node)]


def codes_in(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for each in code.co_consts:
        if isinstance(each, types.CodeType):
            yield from codes_in(each)


def called_name(node: ast.AST) -> str | None:
    """`f` for `f(x)` and for `a.f(x)`."""
    if not isinstance(node, ast.Call):
        return None
    return getattr(node.func, "id", None) or getattr(node.func, "attr", None)


def arguments_of(names: Iterable[str]) -> ast.arguments:
    return ast.arguments([], [ast.arg(name) for name in names], None, [], [], None, [])


def _located(text: str, where: ast.AST, **fields: Any) -> ast.stmt:
    (statement,) = ast.parse(text).body
    vars(statement).update(fields)
    return ast.copy_location(statement, where)


def _as_span(position: tuple[Any, ...]) -> Span | None:
    line, last_line, column, last_column = position
    return None if None in position else ((line, column), (last_line, last_column))


def _first_line(node: Any) -> int:
    return min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
