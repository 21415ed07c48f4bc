"""Writing a file so that a crash or a full disk leaves either the old one or the new."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path

from torchrl_ext.errors import RunError


def write_atomically(path: Path, content: bytes) -> None:
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        with suppress(OSError):
            partial.unlink()
        raise cannot_write(path, error) from None


def cannot_write(path: Path, error: OSError) -> RunError:
    return RunError(
        f"Cannot write {path}: {error.strerror}. Earlier checkpoints are intact; mend that and "
        "run the same command again to resume."
    )
