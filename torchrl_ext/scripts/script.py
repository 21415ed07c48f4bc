"""Chooses the statements of a script that a definition needs."""

from __future__ import annotations

import ast
import enum
from collections.abc import Mapping
from pathlib import Path
from types import FunctionType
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
    one_by_one,
    reads_arguments,
    run_by,
    sets_up,
    used_by,
    variables_set_by,
)
from torchrl_ext.scripts.values import as_python, attributes_as_python, digest

GUARD = "if __name__ == '__main__':"


class Script:
    """The top-level statements of a Python file, for the sake of some `wanted` definitions."""

    def __init__(self, path: Path, wanted: set[str]) -> None:
        self._path, self._wanted = path, wanted
        written = ast.parse(path.read_bytes(), str(path)).body
        self._statements = [part for each in written for part in one_by_one(each)]
        nodes: list[Any] = [node for each in self._statements for node in run_by(each)]
        self._imported = {n for x in nodes if isinstance(x, IMPORTS) for n in changed_by(x)}
        self._defined = {node.name for node in nodes if isinstance(node, DEFINITIONS)}
        self._training = self._training_names()
        self._hoist()
        self._on_import = [each for each in self._statements if not is_guard(each)]

    def constants(self, values: Mapping[str, Any]) -> str | None:
        """What the wanted definitions read of the running script's `values`.

        Returns:
            None if a plain import of the file gives all that they need.
        """
        texts: dict[str, str] = {}
        tried = {name for name in values if name.startswith("__")} | self._imported
        while new := (self._needed(self._with(texts), ()) & values.keys()) - tried:
            # Definitions go first, then what they read: what computed that is then not needed.
            direct = self._needed(self._with(texts), new - self._defined) & new
            tried |= (direct & self._defined) or direct
            for name in tried & direct:
                texts |= self._texts(name, values[name], name)
        if not texts and self._is_importable() and not self._set_when_run({}):
            return None
        return "; ".join(f"{name} = {texts[name]}" for name in sorted(texts))

    def module(self, constants: str | None) -> tuple[ast.Module, bool]:
        """What to run for the wanted definitions, and whether that is the whole file.

        Args:
            constants: What `constants` gave, or None for a file that is not known as a script.
        """
        assignments: list[Any] = ast.parse(constants or "").body
        texts = {ast.unparse(x.targets[0]): ast.unparse(x.value) for x in assignments}
        if constants is not None and (unknown := self._set_when_run(texts)):
            raise self._cannot_take(*min(unknown.items()))
        trains = any(map(self._trains, self._on_import))
        is_whole = not trains if constants is None else self._is_importable()
        statements = self._with(texts) if is_whole else self._needed_statements(texts)
        return ast.Module(statements, []), is_whole

    def _hoist(self) -> None:
        """Imports and definitions under the guard count as if they came after it, if needed."""
        guards: list[Any] = list(filter(is_guard, self._statements))
        inner = [x for each in guards for x in each.body if isinstance(x, IMPORTS | DEFINITIONS)]
        needed = self._needed([*self._statements, *inner], ())
        if hoisted := [each for each in inner if changed_by(each) & needed]:
            place = self._statements.index(guards[-1]) + 1
            self._statements[place:place] = hoisted

    def _is_importable(self) -> bool:
        has_guard = len(self._on_import) < len(self._statements)
        return has_guard and not any(self._trains(x) or reads_arguments(x) for x in self._on_import)

    def _needed_statements(self, texts: dict[str, str]) -> list[ast.stmt]:
        """The imports, the wanted definitions, and the statements that those depend on."""
        statements = [each for each in self._with(texts) if not is_guard(each)]
        needed, wanted = self._needed(statements, ()), self._wanted
        kept: list[ast.stmt] = []
        has_trained, noted = False, _noted(texts)
        for each in statements:
            changed, trains = self._own_changes(each) & needed, self._trains(each)
            has_trained |= trains and any(changed_by(earlier) & wanted for earlier in kept)
            computed = changed - noted if each in self._statements else frozenset()
            is_redefined = has_trained and any(changed_by(earlier) & computed for earlier in kept)
            if is_redefined or (computed and (trains or reads_arguments(each))):
                raise self._cannot_take(min(computed), each.lineno)
            if not trains and (
                computed or sets_up(each) or (changed and self._serves(each, changed))
            ):
                kept.append(each)
        return kept

    def _serves(self, statement: ast.stmt, changed: frozenset[str]) -> bool:
        return statement not in self._statements or changes_only(statement, changed)

    def _with(self, texts: dict[str, str]) -> list[ast.stmt]:
        """The statements, with an assignment in place of all that computed each constant.

        A constant that holds later definitions is computed as before. All are assigned last.
        """
        assignments = {name: ast.parse(f"{name} = {text}").body[0] for name, text in texts.items()}
        statements: list[ast.stmt] = []
        undefined = set(self._defined)
        for each in self._statements:
            ready = {n for n, x in assignments.items() if not used_by(x) & (undefined | {n})}
            ready -= self._defined
            is_noted = isinstance(each, ast.Assign) and ast.unparse(each.targets[0]) in ready
            if not (changes_only(each, ready) or (is_noted and len(changed_by(each)) == 1)):
                statements.append(each)
            statements += [assignments[name] for name in changed_by(each) & ready]
            undefined -= changed_by(each)
        return [*statements, *assignments.values()]

    def _needed(self, statements: list[ast.stmt], fixed: Any) -> set[str]:
        """The names that the wanted ones depend on. What computes the `fixed` ones is left out."""
        usable = [each for each in statements if not (is_guard(each) or self._trains(each))]
        needed = self._wanted.union(*(used_by(each) for each in usable if sets_up(each)))
        while True:
            more = set(needed)
            for each in usable:
                changed = self._own_changes(each) & needed
                if changed.difference(fixed) or (changed and isinstance(each, DEFINITIONS)):
                    more |= used_by(each)
            if more == needed:
                return needed
            needed = more

    def _set_when_run(self, texts: dict[str, str]) -> dict[str, int]:
        """What is needed but only running the script would set, each with the line that does."""
        needed = self._needed(self._with(texts), ())
        computed = needed - _noted(texts) - self._imported - self._defined
        readers = [each for each in self._on_import if self._own_changes(each) & needed]
        words = {
            getattr(x, "value", None)
            for each in readers
            for x in ast.walk(each)
            if isinstance(x, ast.Constant)
        }
        found: dict[str, int] = {}
        for each in self._statements:
            if is_guard(each) or (isinstance(each, DEFINITIONS) and each.name not in needed):
                names = changed_by(each, by_calls=False) if is_guard(each) else frozenset()
                names |= {n for x in ast.walk(each) if isinstance(x, ast.Global) for n in x.names}
                found |= dict.fromkeys(
                    (names & computed) | (variables_set_by(each) & words), each.lineno
                )
        return found

    def _texts(self, target: str, value: Any, name: str) -> dict[str, str]:
        """How to make a global variable again, or the attributes of a class that it names."""
        if getattr(value, "__qualname__", None) == target:
            if not isinstance(value, type) or issubclass(value, enum.Enum):
                return {}
            texts: dict[str, str] = {}
            for attribute, member in vars(value).items():
                is_own = getattr(member, "__qualname__", "").startswith(f"{target}.")
                is_data = not hasattr(member, "__get__") or isinstance(
                    member, FunctionType | staticmethod
                )
                is_special = attribute.startswith(("__", "_abc_")) or hasattr(value, "_fields")
                if not is_special and (isinstance(member, type) or (is_data and not is_own)):
                    texts |= self._texts(f"{target}.{attribute}", member, name)
            return texts
        if callable(value) and name in self._defined and as_python(value) is None:
            return {}  # A decorator has made it.
        text = (self._attributes(name, value) if target == name else None) or as_python(value)
        return {target: text or f"unchanged({target}, {digest(value)!r}, {target!r})"}

    def _attributes(self, name: str, value: Any) -> str | None:
        """Of parsed arguments and the like, only the attributes that the definitions read."""
        needed = self._needed(self._statements, {name}) - {name}
        readers = [x for x in self._on_import if self._own_changes(x) & needed or sets_up(x)]
        attributes, is_only_read = attributes_of(name, readers)
        is_imported = self._is_importable() and any(name in changed_by(x) for x in self._on_import)
        is_narrow = attributes and is_only_read and not is_imported
        return attributes_as_python(value, attributes) if is_narrow else None

    def _own_changes(self, statement: ast.stmt) -> frozenset[str]:
        """Neither an import nor a call of a library's function, such as `os.remove`, counts."""
        assigned = frozenset() if sets_up(statement) else changed_by(statement, by_calls=False)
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


def _noted(texts: dict[str, str]) -> set[str]:
    """The constants whose values are known, and not only their digests."""
    return {name for name, text in texts.items() if not text.startswith("unchanged(")}
