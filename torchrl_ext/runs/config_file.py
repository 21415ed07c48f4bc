"""The `config.yaml` of a run directory, which users also edit, move and write themselves."""

from __future__ import annotations

import warnings
import zlib
from pathlib import Path

from torchrl_ext.config import yaml_text
from torchrl_ext.config.run import Config
from torchrl_ext.config.saved import read_saved, values_of
from torchrl_ext.errors import UsageError
from torchrl_ext.runs.checkpoints import Checkpoints
from torchrl_ext.runs.files import argument, keep_aside, write_atomically

NAME = "config.yaml"


def read(folder: Path) -> Config:
    return read_saved(yaml_text.read_bytes(folder / NAME), str(folder / NAME))


def write(folder: Path, config: Config, saved_text: str | None) -> None:
    """Any file that the user has written or edited is kept beside it."""
    if (folder / NAME).exists() and not is_untouched(folder, saved_text):
        keep_aside(folder / NAME, "was written or edited by hand")
    write_atomically(folder / NAME, _signed(yaml_text.dump(config).encode()))


def is_untouched(folder: Path, saved_text: str | None) -> bool:
    """Whether it is as a run wrote it: its checksum holds, or it equals the checkpoint's copy."""
    content = yaml_text.read_bytes(folder / NAME)
    body = content[: content.rfind(b"# Checksum")]
    return content in (_signed(body), (saved_text or "").encode())


def is_source(folder: Path, config: Config) -> bool:
    return config.source is not None and config.source.resolve() == (folder / NAME).resolve()


def refuse_ignored_edits(folder: Path, config: Config, saved_text: str) -> None:
    """An edit counts if the run is started from that file, or with the same values."""
    if is_source(folder, config):
        return
    before, now = values_of(read_saved(saved_text, NAME)), values_of(config)
    for name, value in values_of(read(folder)).items():
        if name != "run_dir" and value not in (before.get(name), now.get(name)):
            raise UsageError(
                f"{folder / NAME} was edited to {name}={value}, and this command has "
                f"{now.get(name)}. Train from that file, or undo the edit."
            )


def folder_of_source(config: Config) -> Path | None:
    """If the config is that of a run which has been moved or copied: where that now lies."""
    source = config.source
    if source is None or source.name != NAME or "run_dir" in config.overridden:
        return None
    folder = source.parent
    checkpoints = Checkpoints(folder)
    if not checkpoints.paths():
        return None
    if config.run_dir is None:
        hint = argument("run_dir", folder)
        warnings.warn(f"torchrl_ext: this starts a new run. To resume, add {hint}", stacklevel=2)
        return None
    if Path(config.run_dir).resolve() == folder.resolve() or read(folder).run_dir != config.run_dir:
        return None
    if not is_untouched(folder, None):  # Its run_dir may be what was edited.
        newest = checkpoints.newest()
        if newest is None or read_saved(newest.state["config"], NAME).run_dir != config.run_dir:
            return None
    return folder


def _signed(body: bytes) -> bytes:
    return body + b"# Checksum of the lines above, to notice edits: %08x\n" % zlib.crc32(body)
