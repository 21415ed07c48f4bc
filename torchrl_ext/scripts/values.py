"""A script's values as Python that makes them again."""

from __future__ import annotations

import ast
import base64
import hashlib
import io
import os
import pickle
from argparse import Namespace
from collections import deque
from collections.abc import Iterable, Iterator
from types import FunctionType
from typing import Any

from torchrl_ext.errors import UsageError

MAX_BYTES = 16_000  # Of one value. A larger one is computed again.


def as_python(value: Any) -> str | None:
    """A literal if there is one, or else a pickle. None if it is too large or cannot be pickled."""
    if isinstance(value, io.IOBase) and not value.closed and value.writable():  # Such as a log.
        return f"open({os.devnull!r}, {'w' if isinstance(value, io.TextIOBase) else 'wb'!r})"
    if isinstance(value, staticmethod) and (inner := as_python(value.__func__)):
        return f"staticmethod({inner})"
    file = _SmallFile()
    pickler = _Pickler(file)
    try:
        pickler.dump(value)
    except Exception:
        return None
    if _is_literal(value):
        return repr(value)
    content = base64.b64encode(file.getvalue()).decode()
    return f"unpickle({', '.join([repr(content), *(f'{n}={n}' for n in sorted(pickler.names))])})"


def attributes_as_python(value: Any, names: Iterable[str]) -> str | None:
    """An object that has only these attributes of a value. None if any is more than data."""
    texts = {}
    for name in sorted(names):
        attribute = getattr(value, name, id)
        texts[name] = None if callable(attribute) else as_python(attribute)
    if None in texts.values():
        return None
    return f"Namespace({', '.join(f'{name}={text}' for name, text in texts.items())})"


def unpickle(content: str, /, **definitions: Any) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, name: str) -> Any:
            return definitions[name]

    return Unpickler(io.BytesIO(base64.b64decode(content))).load()


def digest(value: Any) -> str:
    """Of the data in a value that is too large to keep, or has no pickle."""
    result = hashlib.sha256()
    for part in _data_in(value, depth=6):
        result.update(part)
    return result.hexdigest()[:16]


def unchanged(value: Any, saved: str, name: str) -> Any:
    if digest(value) != saved:
        raise UsageError(
            f"{name} cannot be taken from its script without running that: it comes out otherwise "
            "than in training. Compute it in one statement, or pass it through env.kwargs. To use "
            "it as it is now, give the key that names this script anew."
        )
    return value


PRELUDE = {"Namespace": Namespace, "unpickle": unpickle, "unchanged": unchanged}  # For such Python.


def _data_in(value: Any, depth: int) -> Iterator[bytes]:
    """That of arrays, tables and containers. Of other objects nothing is known."""
    if hasattr(type(value), "detach"):
        value = value.detach().cpu().double().numpy() if hasattr(value, "double") else None
    elif hasattr(type(value), "to_numpy"):
        value = value.to_numpy()
    if value is None or isinstance(value, int | float | str | bytes):
        yield repr(value).encode()
    elif hasattr(type(value), "tobytes") and getattr(value, "dtype", "") != "O":
        yield value.tobytes()
    elif depth and isinstance(value, list | tuple | dict | deque):
        yield b"%d" % len(value)
        for item in value.values() if isinstance(value, dict) else value:
            yield from _data_in(item, depth - 1)


class _SmallFile(io.BytesIO):
    def write(self, content: Any) -> int:
        if self.tell() + memoryview(content).nbytes > MAX_BYTES:
            raise OverflowError
        return super().write(content)


class _Pickler(pickle.Pickler):
    """The script's own classes and functions go by name, as it will not be `__main__` again."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=5)
        self.names: set[str] = set()

    def persistent_id(self, value: Any) -> str | None:
        if not isinstance(value, type | FunctionType) or value.__module__ != "__main__":
            return None
        if not value.__qualname__.isidentifier():
            raise pickle.PicklingError
        self.names.add(value.__qualname__)
        return value.__qualname__


def _is_literal(value: Any) -> bool:
    """Of plain types throughout: NumPy's numbers and a named tuple would come back as others."""
    if type(value) in (list, tuple, dict):
        items = value.items() if isinstance(value, dict) else value
        return all(map(_is_literal, items))
    if type(value) is float:
        return isinstance(ast.parse(repr(abs(value)), mode="eval").body, ast.Constant)
    return value is None or type(value) in (bool, int, str)
