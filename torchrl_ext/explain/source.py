"""What a frame is, by its file and its source code."""

from __future__ import annotations

import ast
import functools
import os
import re
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

# Time in these and in the standard library counts towards the code that calls them.
LIBRARIES = {"numpy", "pyvers", "tensordict", "torch", "torchrl", "torchrl_ext"}
_INSTALLED = re.compile(r".*/(?:site|dist)-packages/(.*)")
_STANDARD = os.path.realpath(sysconfig.get_path("stdlib")) + os.sep
_LOOPS = (ast.For, ast.While, ast.ListComp, ast.GeneratorExp, ast.DictComp)


class Frame(NamedTuple):
    """A line of a function, which goes by its qualified name."""

    name: str
    file: str
    line: int

    @property
    def module(self) -> str:
        return _module_of(self.file)

    @property
    def method(self) -> str:
        """The last part of the name."""
        return self.name.rpartition(".")[2]

    @property
    def is_library(self) -> bool:
        return _is_library(self.file)

    @property
    def is_installed(self) -> bool:
        return _INSTALLED.match(self.file) is not None

    @property
    def site(self) -> str:
        return f"{self.file}:{self.line}"


Stack = tuple[Frame, ...]  # The outermost frame comes first.


def shorten(site: str) -> str:
    """A path or a "path:line", from the working directory or the package on where it lies there."""
    installed = _INSTALLED.match(site)
    return installed[1] if installed else site.removeprefix(os.getcwd() + os.sep)


@functools.cache
def definition_of(frame: Frame) -> Frame:
    """The function of a frame, at its first line. A lambda or a comprehension is part of one."""
    named = [n for n in _around(frame) if isinstance(n, ast.FunctionDef | ast.AsyncFunctionDef)]
    name = re.sub(r"(\.<locals>)?\.<\w+>$", "", frame.name).replace(".<locals>", "")
    for node in reversed(named):
        if node.name == name.rpartition(".")[2]:
            return Frame(name, frame.file, node.lineno)
    return Frame("<module>" if name.startswith("<") else name, frame.file, 1)


@functools.cache
def is_in_loop(frame: Frame) -> bool:
    return any(isinstance(node, _LOOPS) for node in _around(frame))


@functools.cache
def is_without_gradients(frame: Frame) -> bool:
    """Whether a `with` block or a decorator around the line switches them off."""
    switches: list[ast.expr] = []
    for node in _around(frame):
        if isinstance(node, ast.With):
            switches += [item.context_expr for item in node.items]
        elif isinstance(node, ast.FunctionDef):
            switches += node.decorator_list
    return any(re.search("no_grad|inference_mode", ast.unparse(each)) for each in switches)


def class_of(frame: Frame) -> ast.ClassDef | None:
    classes = [node for node in _around(frame) if isinstance(node, ast.ClassDef)]
    return classes[-1] if classes else None


@functools.cache
def line_of_import(file: str, module: str) -> int | None:
    """Where a file imports from a module."""
    for node in ast.walk(_parse(file)):
        if isinstance(node, ast.ImportFrom) and (node.module or "").startswith(module):
            return node.lineno
    return None


def _around(frame: Frame) -> Iterator[ast.AST]:
    """The statements and expressions that hold the frame's line, from the outside in."""
    pending: list[ast.AST] = [_parse(frame.file)]
    for node in pending:
        yield node
        for child in ast.iter_child_nodes(node):
            if getattr(child, "lineno", 0) <= frame.line <= getattr(child, "end_lineno", -1):
                pending.append(child)


@functools.cache
def _parse(file: str) -> ast.Module:
    try:
        return ast.parse(Path(file).read_bytes())
    except (OSError, SyntaxError, ValueError):
        return ast.Module([], [])


@functools.cache
def _module_of(file: str) -> str:
    if file.startswith("<"):
        return file.strip("<>").removeprefix("frozen ")
    if installed := _INSTALLED.match(file):
        parts = installed[1].removesuffix(".py").split("/")
    else:
        parts, folder = [Path(file).stem], Path(file).absolute().parent
        while folder.name and os.path.exists(folder / "__init__.py"):
            parts, folder = [folder.name, *parts], folder.parent
    return ".".join(parts).removesuffix(".__init__")


@functools.cache
def _is_library(file: str) -> bool:
    if file.startswith("<") or _module_of(file).partition(".")[0] in LIBRARIES:
        return True
    return not _INSTALLED.match(file) and os.path.realpath(file).startswith(_STANDARD)
