"""A script's values as Python that makes them again."""

from __future__ import annotations

import ast
import base64
import io
import pickle
from argparse import Namespace
from collections.abc import Iterable
from types import FunctionType
from typing import Any

MAX_BYTES = 16_000  # Of one value. A larger one is computed again.


def as_python(value: Any) -> str | None:
    """A literal if there is one, or else a pickle. None if it is too large or cannot be pickled."""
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


PRELUDE = {"Namespace": Namespace, "unpickle": unpickle}  # What such Python may use.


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
