"""Who wrote a checkpoint, and where the files lay that its config names.

A checkpoint is signed with a key that never leaves its user's home. Only one that has this
signature may import code unasked, and only from the files that it was trained with.
"""

from __future__ import annotations

import hashlib
import hmac
import itertools
import json
import os
import re
import sys
import sysconfig
import tempfile
import warnings
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from torchrl_ext.config import places
from torchrl_ext.config.run import Config
from torchrl_ext.config.saved import adopt, read_saved
from torchrl_ext.functions import GIVEN, SOURCE, split_constants, with_constants


def record_origin(configs: list[Config], run_dir: Path) -> dict[str, Any]:
    """The "origin" of a run's checkpoints: for its own config, and those of its sources."""
    code, paths, full_names = dict[str, Any](), {}, list[str]()
    for config in configs:
        full_names += config.full_names
        for key, value in places.named_by(config).items():
            for text in places.texts_in(value):
                if places.is_code(key, value):
                    code |= {m["source"]: _identify(m["source"]) for m in SOURCE.finditer(text)}
                is_path = not key.startswith(("env.", "model.")) or re.search(r"/|\w\.\w", text)
                if is_path and os.path.exists(os.path.expanduser(text)):
                    paths[text] = os.path.realpath(os.path.expanduser(text))
    code = {source: found for source, found in code.items() if found}
    files = {"run_dir": str(run_dir.resolve()), "code": code, "paths": paths}
    return files | {"names": full_names, "chosen": sorted(configs[0].chosen)}


def signed(state: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint with its "signature", which is None if there is no home to keep a key in."""
    with suppress(OSError):
        _make_key()
    return state | {"signature": _signature(state)}


class Origin:
    """Reads the configs of a checkpoint for the place where it lies now.

    Args:
        state: The checkpoint.
        run_dir: The run directory that it lies in, or would lie in.
        trust: Whether the user vouches for its code.

    Attributes:
        chosen: The keys that the user gave when the run began.
    """

    def __init__(self, state: dict[str, Any], run_dir: Path, trust: bool) -> None:
        empty = {"run_dir": "", "code": {}, "paths": {}, "names": [], "chosen": []}
        self._record, self._run_dir = state.get("origin", empty), run_dir.resolve()
        self.chosen = frozenset(self._record["chosen"])
        self._code = {s: self._find_code(s, was) for s, was in self._record["code"].items()}
        signature = _signature(state) if "origin" in state else None
        is_signed = signature is not None and signature == state.get("signature")
        found = [(self._record["code"][s], file) for s, file in self._code.items() if file]
        self.is_trusted = trust or (is_signed and all(_is_known(*pair) for pair in found))

    def read(
        self, text: str | bytes, label: str, overrides: Iterable[tuple[str, Any]] = ()
    ) -> Config:
        """A config of the run, whose names lead to its files. The overrides stay as they are."""
        config = read_saved(text, label, overrides)
        self.follow_files(config)
        if not self.is_trusted:
            config.untrusted = frozenset(places.code_in(config)) - config.chosen
        return config

    def follow_files(self, config: Config) -> None:
        for key, value in places.named_by(config).items():
            new = places.map_texts(partial(self.rename, is_code=places.is_code(key, value)), value)
            if key in config.chosen or new == places.map_texts(str, value):
                continue
            if key.startswith("env.kwargs."):
                config.env.kwargs[key.removeprefix("env.kwargs.")] = new
            else:
                adopt(config, {key: new})

    def warn_of_other_constants(self, config: Config) -> None:
        """A script's global variables can make another env, which no config key would show."""
        for old, new in itertools.product(self._record["names"], config.full_names):
            (was, before), (name, now) = split_constants(old), split_constants(new)
            changed = set((now or "").split("; ")) - set((before or "").split("; "))
            if changed and places.is_same(self.rename(was, is_code=True), name):
                warnings.warn(
                    f"torchrl_ext: this run was saved with other values of what {name} reads. It "
                    f"goes on with {'; '.join(sorted(changed)):.200}. For a new run, choose "
                    "another run_dir.",
                    stacklevel=2,
                )

    def rename(self, text: str, is_code: bool) -> str:
        """The name or the path by which the same file is found from here."""
        if text in self._record["paths"]:
            path = self._first_found(self._record["paths"][text])
            is_as_named = path is None or path == Path(text).expanduser().resolve()
            return text if is_as_named else str(path)
        if not (is_code and self.is_trusted):
            return text
        full = next((n for n in self._record["names"] if split_constants(n)[0] == text), text)
        is_at_hand = text.removeprefix("py:") in GIVEN and full in (text, with_constants(text))
        name = text if is_at_hand else full
        bare = split_constants(name)[0]
        return SOURCE.sub(self._with_place, bare) + name.removeprefix(bare)

    def _with_place(self, match: re.Match[str]) -> str:
        source, file = match["source"], self._code.get(match["source"])
        if file is None or places.file_of(source) == file:
            return match[0]
        if match["lead"].lower() != "gym:":
            return f"{match['lead']}{file}:"
        sys.path.append(str(file.parents[source.count(".") + (file.name == "__init__.py")]))
        return match[0]

    def _find_code(self, source: str, was: dict[str, Any]) -> Path | None:
        return self._first_found(was["path"]) or places.file_of(source)

    def _first_found(self, path: str) -> Path | None:
        """Where a file lies if it has moved with the run, or else if it has stayed."""
        moved = self._run_dir / os.path.relpath(path, self._record["run_dir"])
        found = (Path(os.path.normpath(each)) for each in (moved, path))
        return next((each for each in found if os.path.exists(each)), None)


def _identify(source: str) -> dict[str, Any] | None:
    """A file of the user's. An installed package is found by its name alone."""
    file = places.file_of(source)
    if file is None:
        return None
    libraries = (Path(sysconfig.get_path(name)).resolve() for name in ("stdlib", "purelib"))
    if not source.endswith(".py") and any(map(file.is_relative_to, libraries)):
        return None
    return _marks(file)


def _marks(file: Path) -> dict[str, Any]:
    digest = hashlib.sha256(file.read_bytes()).hexdigest()
    return {"path": str(file), "folder": file.parent.stat().st_ino, "sha256": digest}


def _is_known(was: dict[str, Any], file: Path) -> bool:
    """It may have been edited, or copied, but not both: a stranger can send a run back so."""
    return bool(was.items() & _marks(file).items())


def _signature(state: dict[str, Any]) -> str | None:
    configs = [state["config"], *(each["config"] for each in state["sources"].values())]
    content = json.dumps([configs, state["origin"]], default=repr).encode()
    try:
        return hmac.new(_key_file().read_bytes(), content, "sha256").hexdigest()
    except OSError:
        return None


def _key_file() -> Path:
    home = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(home, "torchrl_ext", "key")


def _make_key() -> None:
    """It appears whole and only once, also if several runs begin together."""
    if not _key_file().exists():
        _key_file().parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=_key_file().parent, buffering=0) as file:
            file.write(os.urandom(32))
            os.link(file.name, _key_file())
