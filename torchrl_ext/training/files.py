"""Writing so that a crash, a full disk or a second run leaves every file whole."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path

import filelock

from torchrl_ext.errors import RunError, UsageError


def lock_folder(path: Path) -> filelock.BaseFileLock:
    """Make the folder, and hold it until the lock is released or this process ends."""
    try:
        path.mkdir(parents=True, exist_ok=True)
        (lock := filelock.FileLock(path / ".lock", blocking=False)).acquire()
    except filelock.Timeout:
        raise UsageError(
            f"Another run is writing to {path}. Stop it, or choose another run_dir."
        ) from None
    except OSError as error:
        raise UsageError(f"run_dir {path} cannot be used: {error.strerror}.") from None
    return lock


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
