"""Chooses the statements of a script that a definition needs."""

from __future__ import annotations

import ast
import enum
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torchrl_ext.errors import UsageError
from torchrl_ext.scripts.statements import (
    DEFINITIONS,
    IMPORTS,
    TRAINING,
    attributes_of,
    calls,
    changed_by,
    changes_only,
    is_guard,
    reads_arguments,
    run_by,
    sets_up,
    used_by,
)
from torchrl_ext.scripts.values import as_python, attributes_as_python

GUARD = "if __name__ == '__main__':"


class Script:
    """The top-level statements of a Python file."""

    def __init__(self, path: Path) -> None:
        self._path, self._statements = path, ast.parse(path.read_bytes(), str(path)).body
        nodes: list[Any] = [node for each in self._statements for node in run_by(each)]
        self._imported = {n for x in nodes if isinstance(x, IMPORTS) for n in changed_by(x)}
        self._defined = {node.name for node in nodes if isinstance(node, DEFINITIONS)}
        self._training = self._training_names()
        self._on_import = [each for each in self._statements if not is_guard(each)]

    def constants(self, wanted: set[str], values: Mapping[str, Any]) -> str | None:
        """What the wanted definitions read of the running script's `values`.

        Returns:
            None if a plain import of the file gives all that they need.
        """
        texts: dict[str, str] = {}
        tried = self._imported | self._defined | wanted
        for name in self._needed(wanted, self._statements, ()) & self._defined & values.keys():
            texts |= self._class_attributes(name, values[name])
        while new := (self._needed(wanted, self._with(texts), texts) & values.keys()) - tried:
            # Those that are read directly go first: what computed them is then not needed.
            direct = self._needed(wanted, self._with(texts), new | texts.keys()) & new
            tried |= direct
            found = {name: self._as_python(name, values[name], wanted) for name in direct}
            texts |= {n: text for n, text in found.items() if text and not n.startswith("__")}
        if not texts and self._is_importable() and not self._set_when_run(wanted, {}):
            return None
        return "; ".join(f"{name} = {texts[name]}" for name in sorted(texts))

    def module(self, wanted: str, constants: str | None) -> tuple[ast.Module, bool]:
        """What to run for a definition, and whether that is the whole file.

        Args:
            wanted: The definition's name.
            constants: What `constants` gave, or None for a file that is not known as a script.
        """
        assignments: list[Any] = ast.parse(constants or "").body
        texts = {ast.unparse(x.targets[0]): ast.unparse(x.value) for x in assignments}
        if constants is not None and (unknown := self._set_when_run({wanted}, texts)):
            raise self._cannot_take(*min(unknown.items()))
        trains = any(map(self._trains, self._on_import))
        is_whole = not trains if constants is None else self._is_importable()
        statements = self._with(texts) if is_whole else self._needed_statements({wanted}, texts)
        owners = set().union(*map(changed_by, statements))
        attributes = [name for name in texts if "." in name and name.partition(".")[0] in owners]
        statements += ast.parse("\n".join(f"{name} = {texts[name]}" for name in attributes)).body
        return ast.Module(statements, []), is_whole

    def _is_importable(self) -> bool:
        has_guard = len(self._on_import) < len(self._statements)
        return has_guard and not any(self._trains(x) or reads_arguments(x) for x in self._on_import)

    def _needed_statements(self, wanted: set[str], texts: dict[str, str]) -> list[ast.stmt]:
        """The imports, the wanted definitions, and the statements that those depend on."""
        statements = [each for each in self._with(texts) if not is_guard(each)]
        needed = self._needed(wanted, statements, texts)
        kept: list[ast.stmt] = []
        has_trained = False
        for each in statements:
            changed, trains = self._own_changes(each) & needed, self._trains(each)
            has_trained |= trains and any(changed_by(earlier) & wanted for earlier in kept)
            computed = changed - texts.keys()
            is_redefined = has_trained and any(changed_by(earlier) & computed for earlier in kept)
            if is_redefined or (computed and (trains or reads_arguments(each))):
                raise self._cannot_take(min(computed), each.lineno)
            if not trains and (computed or changes_only(each, changed) or sets_up(each)):
                kept.append(each)
        return kept

    def _with(self, texts: dict[str, str]) -> list[ast.stmt]:
        """The statements, with an assignment in place of all that computed each constant."""
        names = {name for name in texts if "." not in name}
        statements: list[ast.stmt] = []
        for each in self._statements:
            is_noted = isinstance(each, ast.Assign) and ast.unparse(each.targets[0]) in texts
            if not (changes_only(each, names) or (is_noted and len(changed_by(each)) == 1)):
                statements.append(each)
            for name in changed_by(each) & names:
                assignment = ast.parse(f"{name} = {texts[name]}")
                statements += ast.increment_lineno(assignment, each.lineno - 1).body
        for name in names.difference(*map(changed_by, self._statements)):  # Set in a function.
            statements += ast.parse(f"{name} = {texts[name]}").body
        return statements

    def _needed(self, wanted: set[str], statements: list[ast.stmt], fixed: Any) -> set[str]:
        """The names that the wanted ones depend on. The `fixed` ones depend only on their text."""
        usable = [each for each in statements if not (is_guard(each) or self._trains(each))]
        needed = wanted.union(*(used_by(each) for each in usable if sets_up(each)))
        while True:
            more = set(needed)
            for each in usable:
                changed = self._own_changes(each) & needed
                if changed.difference(fixed) or (changed and each not in self._statements):
                    more |= used_by(each)
            if more == needed:
                return needed
            needed = more

    def _set_when_run(self, wanted: set[str], texts: dict[str, str]) -> dict[str, int]:
        """The needed names that only running the script would set, each with the line that does."""
        needed = self._needed(wanted, self._with(texts), texts)
        computed = needed - texts.keys() - self._imported - self._defined
        found: dict[str, int] = {}
        for each in self._statements:
            names = changed_by(each, by_calls=False) if is_guard(each) else set()
            if isinstance(each, DEFINITIONS) and each.name not in needed:
                names = {n for x in ast.walk(each) if isinstance(x, ast.Global) for n in x.names}
            found |= dict.fromkeys(names & computed, each.lineno)
        return found

    def _as_python(self, name: str, value: Any, wanted: set[str]) -> str | None:
        """Of parsed arguments and the like, only those attributes that the definitions read."""
        needed = self._needed(wanted, self._statements, {name}) - {name}
        readers = [x for x in self._on_import if self._own_changes(x) & needed or sets_up(x)]
        attributes, is_only_read = attributes_of(name, readers)
        is_imported = self._is_importable() and any(name in changed_by(x) for x in self._on_import)
        narrow = attributes and is_only_read and not is_imported
        return (attributes_as_python(value, attributes) if narrow else None) or as_python(value)

    def _class_attributes(self, name: str, value: Any) -> dict[str, str]:
        """Those that the script names outside the class, where it may have set them."""
        if not isinstance(value, type) or issubclass(value, enum.Enum):
            return {}
        found = {}
        for attribute in attributes_of(name, self._statements)[0] & vars(value).keys():
            member = vars(value)[attribute]
            if not (callable(member) or hasattr(member, "__get__")) and (text := as_python(member)):
                found[f"{name}.{attribute}"] = text
        return found

    def _own_changes(self, statement: ast.stmt) -> set[str]:
        """Neither an import nor a call of a library's function, such as `os.remove`, counts."""
        assigned = set() if sets_up(statement) else changed_by(statement, by_calls=False)
        return assigned | (changed_by(statement) - self._imported)

    def _training_names(self) -> set[str]:
        """Our functions that train, as the script calls them, and its own that lead to them."""
        aliases = (n for s in self._statements for n in ast.walk(s) if isinstance(n, ast.alias))
        names = TRAINING | {each.asname or each.name for each in aliases if each.name in TRAINING}
        functions = [each for each in self._statements if isinstance(each, ast.FunctionDef)]
        while more := {f.name for f in functions if calls(ast.walk(f), names)} - names:
            names |= more
        return names

    def _trains(self, statement: ast.stmt) -> bool:
        return calls(run_by(statement), self._training)

    def _cannot_take(self, name: str, line: int) -> UsageError:
        return UsageError(
            f"{name} cannot be taken from {self._path} without running that script, as it depends "
            f"on line {line}. Define it once, above all training, and put the training under "
            f"{GUARD} Pass other values through env.kwargs."
        )
