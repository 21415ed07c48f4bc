"""The user's own functions, named as MODULE_OR_FILE:FUNCTION."""

from __future__ import annotations

import ast
import hashlib
import importlib
import importlib.util
import os
import re
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from torchrl_ext.errors import UsageError, expand, nearest

GIVEN: dict[str, Callable[..., Any]] = {}
_FILES: set[str] = set()  # The modules that were loaded from a path.
_NAME = re.compile(r"(.+?):([\w.<>]+)(\(.*\))?", re.DOTALL)


def name_function(function: Callable[..., Any], label: str = "") -> str:
    """A name that finds the function in this process and, if it can be imported, in others.

    A `functools.partial` is named with its arguments, as in "nets:build(width=32)".

    Args:
        function: Any callable.
        label: Tells it from others of a config that cannot be imported, such as lambdas.
    """
    if isinstance(function, partial):
        named = (f"{name}={_literal(value)}" for name, value in function.keywords.items())
        arguments = ", ".join([*map(_literal, function.args), *named])
        name = f"{name_function(function.func)}({arguments})"
    else:
        source = getattr(function, "__module__", None) or "__main__"
        module = sys.modules.get(source)
        if source == "__main__" or source in _FILES:
            source = getattr(module, "__file__", source)
        own = getattr(function, "__qualname__", f"<{type(function).__name__}>")
        name = f"{source}:{own}"
    name += f"<{label}>" if label and "<" in name else ""
    GIVEN[name] = function
    return name


def load_function(name: str) -> Callable[..., Any]:
    """The function that "MODULE_OR_FILE:NAME" stands for, with any arguments that follow it."""
    if name in GIVEN:
        return GIVEN[name]
    if not (match := _NAME.fullmatch(name)):
        raise UsageError(f"{name!r} should be MODULE_OR_FILE:FUNCTION, as in my_env.py:make.")
    source, attribute, arguments = match.groups()
    if "<" in attribute:
        raise _only_in_its_process(name)
    module = _load_file(expand(source)) if source.endswith(".py") else _import(source)
    function: Any = module
    for part in attribute.split("."):
        function = getattr(function, part, None)
    if not callable(function):
        raise UsageError(
            f"{source} has no function {attribute!r}.{nearest(attribute, vars(module))}"
        )
    if arguments is None:
        return function
    try:
        call: Any = ast.parse(f"_{arguments}", mode="eval").body
        named = {each.arg: _value(each.value) for each in call.keywords}
        return partial(function, *map(_value, call.args), **named)
    except (SyntaxError, ValueError, AttributeError):
        raise _only_in_its_process(name) from None


def search_working_directory() -> None:
    """Let imports find its modules, as under `python -m`. An installed script leaves it out."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())


def _literal(value: Any) -> str:
    """An argument as text that `_value` reads, or else as a mark of its type."""
    if isinstance(value, type | FunctionType):
        return f"load({name_function(value)!r})"
    try:
        ast.literal_eval(repr(value))
    except (SyntaxError, ValueError):
        return f"<{type(value).__name__}>"
    return repr(value)


def _value(node: ast.expr) -> Any:
    if isinstance(node, ast.Call) and ast.unparse(node.func) == "load" and len(node.args) == 1:
        return load_function(ast.literal_eval(node.args[0]))
    return ast.literal_eval(node)


def _only_in_its_process(name: str) -> UsageError:
    return UsageError(
        f"{name} stands for an object that only the process that trained had. Define a function "
        "at the top of a file, and name it in the run's config.yaml as FILE.py:FUNCTION."
    )


def _import(name: str) -> ModuleType:
    search_working_directory()
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name is None or not f"{name}.".startswith(f"{error.name}."):
            raise
        raise UsageError(f"There is no module {name!r}. A file's name must end in .py.") from None


def _load_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise UsageError(f"There is no file {str(path)!r}; paths start from {os.getcwd()}.")
    path = path.resolve()
    name = f"{path.stem.replace('.', '_')}_{hashlib.sha256(bytes(path)).hexdigest()[:8]}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None and spec.loader is not None
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))  # So that it can import its neighbours.
        _FILES.add(name)
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
