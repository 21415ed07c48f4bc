"""The user's own functions, named as MODULE_OR_FILE:FUNCTION.

The name of one from a training script can end in " with (CONSTANTS)": see `scripts`.
"""

from __future__ import annotations

import ast
import hashlib
import importlib
import importlib.util
import itertools
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from torchrl_ext.errors import UsageError, expand, nearest
from torchrl_ext.scripts import GUARD, PRELUDE, Script

GIVEN: dict[str, Callable[..., Any]] = {}
_FILES: set[str] = set()  # The modules that were loaded from a path.
_NAME = re.compile(r"(.+?):([\w.<>]+)(\(.*\))?", re.DOTALL)
_WITH = " with ("
# A module or a file in a name: at its start, or in an argument that is a function itself.
SOURCE = re.compile(
    r"""(?P<lead>^(?:py:|gym:)?|load\(['"])(?P<source>(?!py:|gym:).+?)"""
    r""":(?=(?P<name>[\w<>-]+)[\w.<>/-]*(?:$|\(|['"]\)| with \())""",
    re.IGNORECASE,
)
_importing: ContextVar[str | None] = ContextVar("importing", default=None)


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
    name, constants = split_constants(name)
    if not (match := _NAME.fullmatch(name)):
        raise UsageError(f"{name!r} should be MODULE_OR_FILE:FUNCTION, as in my_env.py:make.")
    source, attribute, arguments = match.groups()
    if "<" in attribute:
        raise _only_in_its_process(name)
    if source.endswith(".py"):
        with not_training(source):
            module = _load_file(expand(source), attribute.partition(".")[0], constants)
    else:
        module = _import(source)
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
        value = partial(_value, source=source, constants=constants)
        named = {each.arg: value(each.value) for each in call.keywords}
        return partial(function, *map(value, call.args), **named)
    except (SyntaxError, ValueError, AttributeError):
        raise _only_in_its_process(name) from None


def split_constants(name: str) -> tuple[str, str | None]:
    bare, found, constants = name.partition(_WITH)
    return bare, constants.removesuffix(")") if found else None


def with_constants(name: str) -> str:
    """The name of a function of the running script, with all that another process needs for it."""
    main = sys.modules["__main__"]
    file = getattr(main, "__file__", None)
    wanted = {each["name"] for each in SOURCE.finditer(name) if each["source"] == file}
    if _WITH in name or not wanted or not os.path.isfile(str(file)):
        return name
    try:
        constants = Script(Path(str(file)), wanted).constants(vars(main))
    except Exception as error:  # The script's objects may do anything. That costs no training.
        message = f"the global variables of {name} cannot be noted ({error!r}). Loading lacks them."
        warnings.warn(f"torchrl_ext: {message}", stacklevel=2)
        constants = ""
    return name if constants is None else f"{name}{_WITH}{constants})"


def refuse_training_on_import() -> None:
    """For what starts a run. A file that is read for one of its functions must not."""
    if (source := _importing.get()) is not None:
        raise UsageError(f"{source} starts training when it is imported. Put that under {GUARD}")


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


def _value(node: ast.expr, source: str, constants: str | None) -> Any:
    if isinstance(node, ast.Call) and ast.unparse(node.func) == "load" and len(node.args) == 1:
        name = ast.literal_eval(node.args[0])
        is_beside = constants is not None and name.startswith(f"{source}:")
        return load_function(f"{name}{_WITH}{constants})" if is_beside else name)
    return ast.literal_eval(node)


def _only_in_its_process(name: str) -> UsageError:
    return UsageError(
        f"{name} stands for an object that only the process that trained had. Define a function "
        "at the top of a file, and give its key anew, as in model.factory=FILE.py:FUNCTION."
    )


@contextmanager
def not_training(source: str) -> Iterator[None]:
    """While the user's code is imported."""
    token = _importing.set(source)
    try:
        yield
    finally:
        _importing.reset(token)


def _import(name: str) -> ModuleType:
    search_working_directory()
    try:
        with not_training(name):
            return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name is None or not f"{name}.".startswith(f"{error.name}."):
            raise
        raise UsageError(f"There is no module {name!r}. A file's name must end in .py.") from None


def _load_file(path: Path, wanted: str, constants: str | None) -> ModuleType:
    """The whole file, or of a script that would train, what the wanted definition needs."""
    if not path.is_file():
        raise UsageError(f"There is no file {str(path)!r}; paths start from {os.getcwd()}.")
    path = path.resolve()
    whole, part = (_module_name(path, constants, each) for each in (None, wanted))
    if loaded := sys.modules.get(whole) or sys.modules.get(part):
        return loaded
    tree, is_whole = Script(path, {wanted}).module(constants)
    name = whole if is_whole else part
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    _FILES.add(name)
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    vars(module).update(PRELUDE if constants else {})
    try:
        with _among_its_neighbours(module, path):
            exec(compile(tree, path, "exec", dont_inherit=True), vars(module))
    except BaseException:
        del sys.modules[name]
        raise
    return module


@contextmanager
def _among_its_neighbours(module: ModuleType, path: Path) -> Iterator[None]:
    """Let it import its neighbours, as under `python FILE` and under `python -m`.

    Those of another project come before the working directory's, which may have the same names.
    """
    packages = list(itertools.takewhile(lambda x: (x / "__init__.py").exists(), path.parents))
    if packages or re.search(rb"(?m)^\s*from \.", path.read_bytes()):
        packages = packages or [path.parent]
        module.__spec__ = None
        module.__package__ = ".".join(each.name for each in reversed(packages))
    folders = [*(each.parent for each in packages[-1:]), path.parent]
    sys.path += [str(folder) for folder in folders if str(folder) not in sys.path]
    if path.is_relative_to(Path.cwd().resolve()):
        yield
        return
    for name in {*re.findall(r"\w+", path.read_text("latin-1")), *(x.name for x in packages[-1:])}:
        _refuse_namesake(name, folders[0])
    sys.path.insert(0, str(folders[0]))
    try:
        yield
    finally:
        sys.path.remove(str(folders[0]))


def _refuse_namesake(name: str, folder: Path) -> None:
    other = Path(getattr(sys.modules.get(name), "__file__", None) or "")
    is_package = other.name == "__init__.py"
    own = folder / name / other.name if is_package else folder / f"{name}.py"
    is_other = own.is_file() and other.is_file() and not own.samefile(other)
    if is_other and (is_package or own.read_bytes() != other.read_bytes()):
        raise UsageError(
            f"This code needs {own}, but {name} is already imported from {other}. Use the runs of "
            "the two projects in separate processes."
        )


def _module_name(path: Path, *variant: str | None) -> str:
    digest = hashlib.sha256(bytes(path) + repr(variant).encode()).hexdigest()
    return f"{path.stem.replace('.', '_')}_{digest[:8]}"
