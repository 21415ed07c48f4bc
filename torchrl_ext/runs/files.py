"""Writing so that a crash, a full disk or a second run leaves every file whole."""

from __future__ import annotations

import itertools
import os
import shlex
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import filelock

from torchrl_ext.errors import RunError, UsageError


def lock_folder(path: Path) -> filelock.BaseFileLock:
    """Make the folder, and hold it until the lock is released or this process ends."""
    try:
        path.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(path / ".lock", blocking=False)
        lock.acquire()
    except filelock.Timeout:
        raise UsageError(
            f"Another run is writing to {path}. Stop it, or choose another run_dir."
        ) from None
    except OSError as error:
        raise UsageError(f"run_dir {path} cannot be used: {error.strerror}.") from None
    return lock


def unused_path(path: Path, separator: str = "-") -> Path:
    """The path, or if that exists, the first with a number after its stem that does not."""
    numbered = (path.with_stem(f"{path.stem}{separator}{n}") for n in itertools.count(1))
    return next(each for each in itertools.chain([path], numbered) if not each.exists())


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is whole and on the disk."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with writing(path):
            if path.parent.name in ("checkpoints", "videos"):
                path.parent.mkdir(exist_ok=True)
            with partial.open("w+b") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
    finally:
        with suppress(OSError):
            partial.unlink()


def write_atomically(path: Path, content: bytes) -> None:
    with replacing(path) as file:
        file.write(content)


def remove_partial_files(folder: Path) -> None:
    """A process that is killed while it writes leaves them."""
    for path in (*folder.glob(".*.partial"), *folder.glob("*/.*.partial")):
        if path.parent == folder or path.parent.name in ("checkpoints", "videos"):
            path.unlink(missing_ok=True)


def keep_aside(path: Path, reason: str) -> None:
    """Copy a file of the user's that is about to be rewritten, and say so."""
    kept = unused_path(path, ".kept")
    write_atomically(kept, path.read_bytes())
    warnings.warn(f"torchrl_ext: {path} {reason}, so it is kept as {kept.name}.", stacklevel=2)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns the system's errors into one that says what to do."""
    try:
        yield
    except FileNotFoundError:
        raise RunError(
            f"Cannot write {path}: its folder was moved or deleted. To resume, give its new place "
            "as run_dir."
        ) from None
    except OSError as error:
        raise RunError(
            f"Cannot write {path}: {error.strerror}. Earlier checkpoints are intact; mend that and "
            "run the same command again to resume."
        ) from None


def argument(key: str, value: object) -> str:
    """An override as a shell takes it."""
    return shlex.quote(f"{key}={value}")
