"""The code and the files that a config names. They may have moved since it was written."""

from __future__ import annotations

import importlib.util
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from torchrl_ext.config import yaml_text
from torchrl_ext.config.run import Config
from torchrl_ext.config.schema import leaves
from torchrl_ext.functions import SOURCE, search_working_directory, split_constants

_FUNCTIONS = ("model.factory", "env.kwargs.wrappers", "algo.symmetry.mirror")
_PATHS = ("init_from", "algo.teacher", "algo.demonstrations", "eval.opponent")
_IMPORTING = re.compile(r"\s*(py|pettingzoo):|.*:.*:", re.IGNORECASE | re.DOTALL)
PETTINGZOO_FAMILIES = ("atari", "butterfly", "classic", "sisl")
_PETTINGZOOS_OWN = re.compile(
    rf"pettingzoo:(mpe2|(pettingzoo\.)?({'|'.join(PETTINGZOO_FAMILIES)}))\.\w+_v\d+"
)
# Isaac Lab and Hydra turn such arguments into functions.
_CALLABLE = re.compile(r"lambda\b.*|[A-Za-z_][\w.]*:[A-Za-z_][\w.]*", re.DOTALL)


def code_in(config: Config) -> dict[str, str]:
    """The keys that name Python to import, and their values."""
    found = {key: value for key, value in named_by(config).items() if is_code(key, value)}
    return {k: v if isinstance(v, str) else yaml_text.flow(v) for k, v in found.items()}


def named_by(config: Config) -> dict[str, Any]:
    """The keys that can name code or a file, with each argument of the env by itself."""
    values = {name: value for name, value, _ in leaves(config)}
    found = {key: values.get(key) for key in ("env.name", "algo.name", *_FUNCTIONS, *_PATHS)}
    found |= {f"env.kwargs.{name}": value for name, value in config.env.kwargs.items()}
    return {key: value for key, value in found.items() if any(texts_in(value))}


def is_code(key: str, value: Any) -> bool:
    if key in ("env.name", "algo.name"):
        return bool(_IMPORTING.match(value)) and not _PETTINGZOOS_OWN.fullmatch(value)
    is_argument = key.startswith("env.kwargs.")
    return key in _FUNCTIONS or (is_argument and any(map(_CALLABLE.fullmatch, texts_in(value))))


def texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from texts_in(item)


def map_texts(function: Callable[[str], str], value: Any) -> Any:
    if isinstance(value, dict):
        return {name: map_texts(function, item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_texts(function, item) for item in value]
    return function(value) if isinstance(value, str) else value


def file_of(source: str) -> Path | None:
    """The file that a name's MODULE_OR_FILE now stands for. None is imported."""
    if source.endswith(".py"):
        path = Path(os.path.expanduser(source))
        return path.resolve() if os.path.isfile(path) else None
    top, *inner = source.split(".")
    if not top.isidentifier():
        return None
    search_working_directory()
    found = getattr(sys.modules.get(source), "__file__", None)
    spec = sys.modules[top].__spec__ if top in sys.modules else importlib.util.find_spec(top)
    if found is None and spec is not None:
        stems = [os.path.join(each, *inner) for each in spec.submodule_search_locations or ()]
        files = [stem + end for stem in stems for end in ("/__init__.py", ".py")]
        found = next(filter(os.path.isfile, files), None if inner else spec.origin)
    return Path(found).resolve() if found and os.path.isfile(found) else None


def is_same(saved: Any, value: Any) -> bool:
    """Whether a saved value means what a given one does, however each names its files."""
    if isinstance(saved, dict) and isinstance(value, dict):
        return saved.keys() == value.keys() and all(is_same(saved[k], value[k]) for k in saved)
    if isinstance(saved, list | tuple) and isinstance(value, list | tuple):
        return len(saved) == len(value) and all(map(is_same, saved, value))
    if not (isinstance(saved, str) and isinstance(value, str)):
        return saved == value or yaml_text.flow(saved) == yaml_text.flow(value)
    old, new = (split_constants(text)[0] for text in (saved, value))
    if old == new or _is_same_path(old, new):
        return True
    sources = zip(SOURCE.finditer(old), SOURCE.finditer(new), strict=False)
    same_rest = SOURCE.sub(r"\g<lead>", old) == SOURCE.sub(r"\g<lead>", new)
    return same_rest and all(_is_same_source(a["source"], b["source"]) for a, b in sources)


def _is_same_source(saved: str, source: str) -> bool:
    if saved == source or _is_same_path(saved, source):
        return True
    return file_of(saved) == file_of(source) is not None


def _is_same_path(saved: str, path: str) -> bool:
    """One that is gone may have moved anywhere."""
    saved, path = os.path.expanduser(saved), os.path.expanduser(path)
    if os.path.isabs(saved) and not os.path.exists(saved):
        return Path(saved).name == Path(path).name
    with suppress(OSError, ValueError):
        return os.path.samefile(saved, path)
    return False
