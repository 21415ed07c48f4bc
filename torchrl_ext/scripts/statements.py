"""What a top-level statement of a script reads, changes and starts."""

from __future__ import annotations

import ast
import symtable
from collections.abc import Iterator, Set
from functools import lru_cache
from typing import Any

TRAINING = {"train", "tune"}
DEFINITIONS = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
IMPORTS = ast.Import | ast.ImportFrom
_ARGUMENTS = {"argv", "parse_args", "parse_known_args", "cli"}
# Calls and assignments through which a script sets up a library for its own definitions.
_SET_UP = {"register", "register_envs", "environ", "set_default_dtype"}


def run_by(node: ast.AST) -> Iterator[ast.AST]:
    """The nodes of a statement, without those in scopes of their own."""
    yield node
    if not isinstance(node, DEFINITIONS | ast.Lambda):
        for name, field in ast.iter_fields(node):
            if not (name == "target" and isinstance(node, ast.comprehension)):
                for child in field if isinstance(field, list) else [field]:
                    if isinstance(child, ast.AST):
                        yield from run_by(child)


@lru_cache(maxsize=4096)
def changed_by(statement: ast.stmt, by_calls: bool = True) -> frozenset[str]:
    """The names that a statement binds, or whose objects it changes."""
    targets: list[Any] = []
    for node in run_by(statement):
        if isinstance(node, DEFINITIONS):
            targets.append(node.name)
        elif isinstance(node, ast.alias):
            targets.append(node.asname or node.name.partition(".")[0])
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            targets.append(_root(node))
        elif by_calls and isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            function, arguments = node.value.func, node.value.args
            if isinstance(function, ast.Attribute):
                targets.append(_root(function))
            elif _root(function) == "setattr" and arguments:
                targets.append(_root(arguments[0]))
    return frozenset(filter(None, targets))


def _root(node: ast.AST) -> str | None:
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return node.id if isinstance(node, ast.Name) else None


def changes_only(statement: ast.stmt, names: Set[str]) -> bool:
    """Whether it changes these names alone, so that their values stand for all that it did."""
    changed = changed_by(statement)
    return bool(changed) and changed <= names


@lru_cache(maxsize=4096)
def used_by(statement: ast.stmt) -> frozenset[str]:
    """The global names that a statement and the functions in it use."""
    found, tables = set(), [symtable.symtable(ast.unparse(statement), "", "exec")]
    for table in tables:  # It grows.
        tables += table.get_children()
        used = (each for each in table.get_symbols() if each.is_referenced())
        found |= {each.get_name() for each in used if each.is_global() or table is tables[0]}
    return frozenset(found)


def _words(statement: ast.stmt) -> set[str]:
    nodes = run_by(statement)
    return {getattr(node, "attr", None) or getattr(node, "id", "") for node in nodes}


def calls(nodes: Iterator[ast.AST], names: set[str]) -> bool:
    """A method such as `module.train()` takes no preset, and is not ours."""
    for node in nodes:
        if isinstance(node, ast.Call):
            function = node.func
            if isinstance(function, ast.Name) and function.id in names:
                return True
            is_method = isinstance(function, ast.Attribute) and function.attr in TRAINING
            if is_method and any(not isinstance(getattr(a, "value", 0), bool) for a in node.args):
                return True
    return False


@lru_cache(maxsize=4096)
def sets_up(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.Try):
        return all(map(sets_up, statement.body))
    if isinstance(statement, ast.Expr | ast.Assign):
        acts = statement.targets[0] if isinstance(statement, ast.Assign) else statement.value
        words = _words(ast.Expr(getattr(acts, "func", acts)))
        return bool(words & _SET_UP) or {"sys", "path"} <= words
    return isinstance(statement, IMPORTS)


@lru_cache(maxsize=4096)
def is_guard(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.If) and "'__main__'" in ast.unparse(statement.test)


def reads_arguments(statement: ast.stmt) -> bool:
    return bool(_words(statement) & _ARGUMENTS)


def attributes_of(name: str, statements: list[ast.stmt]) -> tuple[set[str], bool]:
    """The attributes of a name that statements use, and whether they only ever read those."""
    nodes = [node for each in statements for node in ast.walk(each)]
    uses = [node for node in nodes if isinstance(node, ast.Name) and node.id == name]
    found = [node for node in nodes if isinstance(node, ast.Attribute) and node.value in uses]
    is_read = len(found) == len(uses) and all(isinstance(node.ctx, ast.Load) for node in found)
    return {node.attr for node in found}, is_read


def variables_set_by(statement: ast.stmt) -> set[Any]:
    """The environment variables that it assigns to."""
    stores = (x for x in ast.walk(statement) if isinstance(x, ast.Subscript))
    assigned = (
        x for x in stores if isinstance(x.ctx, ast.Store) and "environ" in ast.unparse(x.value)
    )
    return {x.slice.value for x in assigned if isinstance(x.slice, ast.Constant)}


def one_by_one(statement: ast.stmt) -> list[ast.stmt]:
    """`a, b = x, y` as two assignments, where that means the same."""
    match statement:
        case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)) if len(targets) == len(values):
            is_starred = any(isinstance(each, ast.Starred) for each in (*targets, *values))
            if not (is_starred or changed_by(statement) & used_by(statement)):
                pairs = zip(targets, values, strict=True)
                return [ast.copy_location(ast.Assign([a], b), statement) for a, b in pairs]
    return [statement]
