"""The user's own functions, named as MODULE_OR_FILE:FUNCTION."""

from __future__ import annotations

import hashlib
import importlib
import importlib.util
import os
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from torchrl_ext.errors import UsageError, nearest

GIVEN: dict[str, Callable[..., Any]] = {}


def name_function(function: Callable[..., Any]) -> str:
    """A name that finds the function in this process and, if it can be imported, in others."""
    source = getattr(function, "__module__", None) or "__main__"
    if source == "__main__":
        source = getattr(sys.modules[source], "__file__", source)
    name = f"{source}:{getattr(function, '__qualname__', type(function).__name__)}"
    GIVEN[name] = function
    return name


def load_function(name: str) -> Callable[..., Any]:
    """The function that "MODULE_OR_FILE:NAME" stands for."""
    if name in GIVEN:
        return GIVEN[name]
    source, _, attribute = name.rpartition(":")
    if not source or not attribute:
        raise UsageError(f"{name!r} should be MODULE_OR_FILE:FUNCTION, as in my_env.py:make.")
    module = _load_file(Path(source).expanduser()) if source.endswith(".py") else _import(source)
    function = getattr(module, attribute, None)
    if not callable(function):
        raise UsageError(
            f"{source} has no function {attribute!r}.{nearest(attribute, vars(module))}"
        )
    return function


def _import(name: str) -> ModuleType:
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # As under `python -m`; an installed script leaves it out.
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
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
