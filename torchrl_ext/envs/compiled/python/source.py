"""Finds the syntax tree of a function."""

from __future__ import annotations

import ast
import functools
import linecache
import types
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

from torchrl_ext.envs.compiled.python.context import refuse

Definition = ast.FunctionDef | ast.Lambda


class Source(NamedTuple):
    """A function's definition, and the name of the class around it, which private names get."""

    tree: Definition
    owner: str


def source_of(function: types.FunctionType) -> Source:
    code = function.__code__
    lines = linecache.getlines(code.co_filename, function.__globals__)
    if (found := _find(code, "".join(lines))) is None:
        refuse(
            f"The source of {function.__qualname__} cannot be found, or has changed since it was "
            "imported. Define it in a file or a notebook, and start Python again after an edit."
        )
    return found


@functools.lru_cache(2048)
def _find(code: types.CodeType, text: str) -> Source | None:
    definitions, codes = _parse(text)
    is_rewritten = "@py_builtins" in code.co_names  # By pytest, which changes assertions.
    twins = (
        x for x in codes if (x.co_name, x.co_firstlineno) == (code.co_name, code.co_firstlineno)
    )
    if not (is_rewritten or any(_essence(twin) == _essence(code) for twin in twins)):
        return None
    found = definitions.get((code.co_name, code.co_firstlineno), [])
    if len(found) > 1:  # Lambdas on one line. The innermost that holds all of its code is meant.
        spots = [(x[0], x[2]) for x in code.co_positions() if x[2] or x[3]]
        found = [each for each in found if all(_holds(each.tree, spot) for spot in spots)]
    return found[-1] if found else None


def _holds(tree: Any, spot: Any) -> bool:
    body = tree.body
    return (body.lineno, body.col_offset) <= spot <= (body.end_lineno, body.end_col_offset)


def _essence(code: types.CodeType) -> Any:
    constants = [x for x in code.co_consts if not isinstance(x, types.CodeType)]
    return constants, set(code.co_names), code.co_varnames


@functools.lru_cache(64)
def _parse(text: str) -> tuple[dict[Any, list[Source]], list[types.CodeType]]:
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(text)
            module = compile(tree, "", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    except SyntaxError:
        return {}, []
    codes, definitions = [module], dict[Any, list[Source]]()
    for code in codes:  # It grows.
        codes += [x for x in code.co_consts if isinstance(x, types.CodeType)]
    for source in _definitions(tree, ""):
        first = [*getattr(source.tree, "decorator_list", ()), source.tree][0]
        name = getattr(source.tree, "name", "<lambda>")
        definitions.setdefault((name, first.lineno), []).append(source)
    return definitions, codes


def _definitions(tree: ast.AST, owner: str) -> Iterator[Source]:
    for child in ast.iter_child_nodes(tree):
        if isinstance(child, Definition):
            yield Source(child, owner)
        yield from _definitions(child, child.name if isinstance(child, ast.ClassDef) else owner)


def _own_nodes(tree: ast.AST) -> Iterator[ast.AST]:
    """Those of one scope."""
    for child in ast.iter_child_nodes(tree):
        yield child
        if not isinstance(child, Definition | ast.comprehension):
            yield from _own_nodes(child)


@functools.lru_cache(2048)
def local_names(tree: Definition) -> frozenset[str]:
    names, outer = set(), set()
    for node in _own_nodes(tree):
        match node:
            case ast.Name(id=name, ctx=ast.Store() | ast.Del()) | ast.arg(arg=name):
                names.add(name)
            case ast.FunctionDef(name=str(name)) | ast.ExceptHandler(name=str(name)):
                names.add(name)
            case ast.MatchAs(name=str(name)):
                names.add(name)
            case ast.alias(name=name, asname=alias):
                names.add(alias or name.partition(".")[0])
            case ast.Nonlocal(names=listed) | ast.Global(names=listed):
                outer.update(listed)
    return frozenset(names - outer)


@functools.lru_cache(2048)
def is_generator(tree: Definition) -> bool:
    return any(isinstance(node, ast.Yield | ast.YieldFrom) for node in _own_nodes(tree))
