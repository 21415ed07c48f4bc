"""Takes a definition out of a user's training script, without running the script again.

What the script computed for it, such as parsed arguments, was noted as *constants* when it ran:
the text of a call's keywords, as in "WIDTH=32, args=Namespace(wind=0.5)".
"""

from __future__ import annotations

import ast
import dataclasses
import math
import symtable
from argparse import Namespace
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from torchrl_ext.errors import UsageError

MAX_CONSTANT = 4000  # Characters. A larger value is computed again.
PRELUDE = {"Namespace": Namespace, "Path": Path}  # What the text of a constant may use.
GUARD = "if __name__ == '__main__':"

_TRAINING = {"train", "tune"}
_ARGUMENTS = {"argv", "parse_args", "parse_known_args", "cli"}
# Calls and assignments through which a script sets up a library for its own definitions.
_SET_UP = {"register", "register_envs", "environ", "set_default_dtype"}
_DEFINITIONS = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
_IMPORTS = ast.Import | ast.ImportFrom


class Script:
    """The top-level statements of a Python file."""

    def __init__(self, path: Path) -> None:
        self._path, self._statements = path, ast.parse(path.read_bytes(), str(path)).body
        self._imported = {name for each in self._nodes(_IMPORTS) for name in _changed(each)}
        self._training = self._training_names()

    @property
    def is_guarded(self) -> bool:
        return any(map(_is_guard, self._statements))

    @property
    def trains_on_import(self) -> bool:
        return any(self._trains(each) for each in self._statements if not _is_guard(each))

    def constants(self, wanted: set[str], values: Mapping[str, Any]) -> str:
        """Those that the wanted definitions read, of the `values` that the running script has."""
        texts = {name: _text(values[name]) for name in values.keys() - self._imported - wanted}
        known = {n: text for n, text in texts.items() if text and len(text) <= MAX_CONSTANT}
        needed = self._needed(wanted, [s for s in self._statements if not _only(s, set(known))])
        names = sorted(name for name in needed & known.keys() if not name.startswith("__"))
        return ", ".join(f"{name}={known[name]}" for name in names)

    def whole(self, constants: str) -> ast.Module:
        return ast.Module(self._with(constants), [])

    def definitions(self, wanted: set[str], constants: str) -> ast.Module:
        """The imports, the wanted definitions, and the statements that those depend on."""
        fixed = _parse_constants(constants).keys()
        statements = [each for each in self._with(constants) if not _is_guard(each)]
        needed = self._needed(wanted, statements)
        kept: list[ast.stmt] = []
        has_trained = False
        for each in statements:
            changed, trains = self._own_changes(each) & needed, self._trains(each)
            has_trained |= trains and any(_changed(earlier) & wanted for earlier in kept)
            open_names = changed - fixed
            is_redefined = has_trained and any(_changed(earlier) & open_names for earlier in kept)
            if is_redefined or (open_names and (trains or _words(each) & _ARGUMENTS)):
                raise UsageError(
                    f"{min(open_names)} cannot be taken from {self._path} without running that "
                    f"script, as it depends on line {each.lineno}. Define it once, above all "
                    f"training, and put the training under {GUARD}"
                )
            if not trains and (open_names or _only(each, changed) or _sets_up(each)):
                kept.append(each)
        return ast.Module(kept, [])

    def _with(self, constants: str) -> list[ast.stmt]:
        """The statements, with an assignment in place of all that computed each constant."""
        texts = _parse_constants(constants)
        names, statements = set(texts), list[ast.stmt]()
        for name in names.difference(*map(_changed, self._statements)):  # Set in a function.
            statements += ast.parse(f"{name} = {texts[name]}").body
        for each in self._statements:
            changed = _changed(each) & names
            if not _only(each, names):
                statements.append(each)
            for name in changed:
                assignment = ast.parse(f"{name} = {texts[name]}")
                statements += ast.increment_lineno(assignment, each.lineno - 1).body
        return statements

    def _needed(self, wanted: set[str], statements: list[ast.stmt]) -> set[str]:
        usable = [each for each in statements if not (_is_guard(each) or self._trains(each))]
        needed = wanted.union(*(_names(each) for each in usable if _sets_up(each)))
        while True:
            more = needed.union(*(_names(s) for s in usable if self._own_changes(s) & needed))
            if more == needed:
                return needed
            needed = more

    def _own_changes(self, statement: ast.stmt) -> set[str]:
        """Neither an import nor a call of a library's function, such as `os.remove`, counts."""
        assigned = set() if _sets_up(statement) else _changed(statement, by_calls=False)
        return assigned | (_changed(statement) - self._imported)

    def _training_names(self) -> set[str]:
        """Our functions that train, as the script calls them, and its own that lead to them."""
        aliases = (n for s in self._statements for n in ast.walk(s) if isinstance(n, ast.alias))
        names = _TRAINING | {each.asname or each.name for each in aliases if each.name in _TRAINING}
        functions = [each for each in self._statements if isinstance(each, ast.FunctionDef)]
        while more := {f.name for f in functions if _calls(ast.walk(f), names)} - names:
            names |= more
        return names

    def _trains(self, statement: ast.stmt) -> bool:
        return _calls(_run_by(statement), self._training)

    def _nodes(self, kind: Any) -> Iterator[Any]:
        return (n for each in self._statements for n in _run_by(each) if isinstance(n, kind))


def _parse_constants(constants: str) -> dict[str, str]:
    call: Any = ast.parse(f"_({constants})", mode="eval").body
    return {each.arg: ast.unparse(each.value) for each in call.keywords}


def _run_by(node: ast.AST) -> Iterator[ast.AST]:
    """The nodes of a statement, without those in scopes of their own."""
    yield node
    if not isinstance(node, _DEFINITIONS | ast.Lambda):
        for name, field in ast.iter_fields(node):
            if not (name == "target" and isinstance(node, ast.comprehension)):
                for child in field if isinstance(field, list) else [field]:
                    if isinstance(child, ast.AST):
                        yield from _run_by(child)


def _changed(statement: ast.stmt, by_calls: bool = True) -> set[str]:
    """The names that a statement binds, or whose objects it changes."""
    targets: list[Any] = []
    for node in _run_by(statement):
        if isinstance(node, _DEFINITIONS):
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
    return set(filter(None, targets))


def _root(node: ast.AST) -> str | None:
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return node.id if isinstance(node, ast.Name) else None


def _only(statement: ast.stmt, names: set[str]) -> bool:
    """Whether it changes these names alone, so that their values stand for all that it did."""
    changed = _changed(statement)
    return bool(changed) and changed <= names


def _names(statement: ast.stmt) -> set[str]:
    """The global names that a statement and the functions in it use."""
    found, tables = set(), [symtable.symtable(ast.unparse(statement), "", "exec")]
    for table in tables:  # It grows.
        tables += table.get_children()
        used = (each for each in table.get_symbols() if each.is_referenced())
        found |= {each.get_name() for each in used if each.is_global() or table is tables[0]}
    return found


def _words(statement: ast.stmt) -> set[str]:
    nodes = _run_by(statement)
    return {getattr(node, "attr", None) or getattr(node, "id", "") for node in nodes}


def _calls(nodes: Iterator[ast.AST], names: set[str]) -> bool:
    """A method such as `module.train()` takes no preset, and is not ours."""
    for node in nodes:
        if isinstance(node, ast.Call):
            function = node.func
            if isinstance(function, ast.Name) and function.id in names:
                return True
            is_method = isinstance(function, ast.Attribute) and function.attr in _TRAINING
            if is_method and any(not isinstance(getattr(a, "value", 0), bool) for a in node.args):
                return True
    return False


def _sets_up(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.Try):
        return all(map(_sets_up, statement.body))
    if isinstance(statement, ast.Expr | ast.Assign):
        acts = statement.targets[0] if isinstance(statement, ast.Assign) else statement.value
        words = _words(ast.Expr(getattr(acts, "func", acts)))
        return bool(words & _SET_UP) or {"sys", "path"} <= words
    return isinstance(statement, _IMPORTS)


def _is_guard(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.If) and "'__main__'" in ast.unparse(statement.test)


def _text(value: Any, depth: int = 0) -> str | None:
    """Python that makes an equal value, if it is plain data."""
    kind = type(value)
    if value is None or kind in (bool, int, str):
        return repr(value)
    if kind is float:
        return repr(value) if math.isfinite(value) else f"float('{value}')"
    if isinstance(value, Path):
        return f"Path({str(value)!r})"
    is_record = dataclasses.is_dataclass(kind) and kind.__module__ == "__main__"
    if kind in (Namespace, SimpleNamespace) or (is_record and _takes_its_attributes(value)):
        content = _text(vars(value), depth + 1)
        return content and f"{kind.__name__ if is_record else 'Namespace'}(**{content})"
    if kind not in (list, tuple, dict) or depth > 8 or len(value) > MAX_CONSTANT:
        return None
    items = [_text(item, depth + 1) for item in (value.items() if kind is dict else value)]
    if None in items:
        return None
    listed = " ".join(f"{item}," for item in items)
    if kind is tuple:
        return f"({listed})"
    return f"[{listed}]" if kind is list else f"dict([{listed}])"


def _takes_its_attributes(record: Any) -> bool:
    arguments = {field.name for field in dataclasses.fields(record) if field.init}
    attributes = getattr(record, "__dict__", {}).keys()
    return attributes == arguments and not hasattr(record, "__post_init__")
