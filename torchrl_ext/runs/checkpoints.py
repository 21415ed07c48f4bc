"""Checkpoint files.

Each is a `torch.save` of tensors, numbers, text, lists and dicts, which is a zip archive. Replay
buffers follow as further members of it, in small chunks, so that none is ever in memory twice.
"""

from __future__ import annotations

import io
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch

from torchrl_ext.config.run import VERSION
from torchrl_ext.errors import RunError, UsageError, is_out_of_memory
from torchrl_ext.runs import migrations
from torchrl_ext.runs.files import replacing, write_atomically

BEST = "best.pt"
PARTS = {"config", "frames", "iteration", "policies", "env", "algorithm", "sources", "ranks"}
_CHUNKS = "archive/replay/"


def encode(state: dict[str, Any]) -> bytes:
    buffer = io.BytesIO()
    torch.save(state, buffer)
    return buffer.getvalue()


def decode(content: bytes) -> dict[str, Any]:
    """Tensors come back on the host. Nothing in the content is ever run."""
    return torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)


class Damaged(UsageError):
    """A file is no whole checkpoint."""


class Checkpoint:
    """A checkpoint whose checksums hold, in the current format whatever the file's is.

    Attributes:
        state: All but the frames of replay buffers.
        chunks: Some "frames" each, with the "rank" and "buffer" that held them; the oldest first.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with zipfile.ZipFile(path) as archive:
                if archive.testzip() is not None:
                    raise ValueError("wrong checksum")
                members = [name for name in archive.namelist() if name.startswith(_CHUNKS)]
            # Mapped, large tensors are read only as they are used. Chunks would be mapped in vain.
            state = torch.load(path, "cpu", weights_only=True, mmap=not members)
            self.state, self.chunks = migrations.upgrade(state, _read_chunks(path, members))
            is_newer = self.state["format"] > VERSION
            if not (is_newer or self.state.keys() >= PARTS):
                raise ValueError("parts are missing")
        except Exception as error:
            if is_out_of_memory(error):
                raise RunError(f"There is too little memory to read {path}.") from None
            if isinstance(error, PermissionError | FileNotFoundError):
                raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
            cause = type(error).__name__
            raise Damaged(f"{path} is damaged, or no checkpoint ({cause}).") from None
        if is_newer:
            number = self.state["format"]
            raise UsageError(f"{path} has format {number}, from a newer torchrl_ext. Upgrade.")


def _read_chunks(path: Path, members: list[str]) -> Iterator[dict[str, Any]]:
    if members:
        with zipfile.ZipFile(path) as archive:
            yield from map(decode, map(archive.read, members))


class Checkpoints:
    """The `checkpoints` folder of a run."""

    def __init__(self, run_dir: Path) -> None:
        self.folder = run_dir / "checkpoints"
        self._damaged: set[Path] = set()
        self._spare: Path | None = None

    def paths(self) -> list[Path]:
        """Newest first."""
        found = (path for path in self.folder.glob("*.pt") if path.stem.isdecimal())
        return sorted(found, key=lambda path: -int(path.stem))

    @contextmanager
    def saving(self, state: dict[str, Any], keep: int | None) -> Iterator[Any]:
        """Gives a function that adds a chunk. The file appears only if the block ends well.

        Without `keep` it is a spare one: it pushes out no other, and the next takes its place.
        """
        target = self.folder / f"{state['frames']:012d}.pt"
        with ExitStack() as stack:
            file = stack.enter_context(replacing(target))
            file.write(encode({"format": VERSION, **state}))
            archive = stack.enter_context(zipfile.ZipFile(file, "a"))
            yield lambda chunk: archive.writestr(f"{_CHUNKS}{len(archive.filelist):07d}", chunk)
            while self._damaged:  # Out of the rotation, where they would push good ones out.
                path = self._damaged.pop()
                if path.exists():
                    path.replace(path.with_suffix(".damaged"))
        if self._spare is not None and self._spare != target:
            self._spare.unlink(missing_ok=True)
        self._spare = target if keep is None else None
        if keep is not None:
            for path in self.paths()[keep:]:
                path.unlink(missing_ok=True)

    def save_best(self, state: dict[str, Any]) -> None:
        write_atomically(self.folder / BEST, encode({"format": VERSION, **state}))

    def best(self) -> dict[str, Any] | None:
        try:
            exists = (self.folder / BEST).exists()
            return Checkpoint(self.folder / BEST).state if exists else None
        except Damaged as error:
            warnings.warn(f"torchrl_ext: {error} The next evaluation replaces it.", stacklevel=2)
            return None

    def newest(self) -> Checkpoint | None:
        """The newest checkpoint that is whole, or None if there is none at all."""
        paths = self.paths()
        for path in paths:
            try:
                return Checkpoint(path)
            except Damaged as error:
                self._damaged.add(path)
                warnings.warn(f"torchrl_ext: {error} It is skipped.", stacklevel=2)
        if paths:
            raise UsageError(
                f"Every checkpoint in {self.folder} is damaged. "
                "Restore one, or choose another run_dir."
            )
        return None
