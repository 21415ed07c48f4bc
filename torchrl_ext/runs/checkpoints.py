"""Checkpoint files.

Each is a `torch.save` of tensors, numbers, text, lists and dicts, which is a zip archive. Replay
buffers follow as further members of it, in small chunks, so that none is ever in memory twice.
"""

from __future__ import annotations

import io
import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch

from torchrl_ext.algorithms.off_policy.replay import CHUNK_BYTES
from torchrl_ext.errors import RunError, UsageError, is_out_of_memory
from torchrl_ext.runs.files import replacing, write_atomically

FORMAT = 2
BEST = "best.pt"
_KEYS = {"format", "config", "frames", "iteration", "batch_frames", "algorithm", "ranks"}
_CHUNKS = "archive/replay/"

# A fused env and its policy are saved by attribute path, and the collector's data by key. Where
# the code's name for one differs from that in format 1, the two are listed here.
STORED_NAMES = {
    "policy.epsilon": "policy.chance",
    "policy.hidden_states": "policy.memories",
    "critic_hidden_state": "critic_memory",
}


def to_stored_names(envs: dict[str, Any] | None) -> dict[str, Any] | None:
    """What `ResumableCollector.save` returns, under the names that checkpoints use."""
    return None if envs is None else _renamed(envs, STORED_NAMES)


def from_stored_names(envs: dict[str, Any]) -> dict[str, Any]:
    """The reverse of `to_stored_names`."""
    return _renamed(envs, {stored: name for name, stored in STORED_NAMES.items()})


def _renamed(envs: dict[str, Any], names: dict[str, str]) -> dict[str, Any]:
    prefix = re.compile(rf"^({'|'.join(map(re.escape, names))})\b")

    def rename(path: str) -> str:
        return prefix.sub(lambda match: names[match[1]], path)

    parts = {part: {rename(p): v for p, v in envs[part].items()} for part in ("tensors", "carrier")}
    return {**envs, **parts, "rebound": sorted(map(rename, envs["rebound"]))}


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
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._old_buffers: list[dict[str, Any]] = []
        try:
            with zipfile.ZipFile(path) as archive:
                if archive.testzip() is not None:
                    raise ValueError("wrong checksum")
                self._members = [name for name in archive.namelist() if name.startswith(_CHUNKS)]
            # Format 1 holds its buffers in the state, so they are read only as they are used.
            state = torch.load(path, "cpu", weights_only=True, mmap=not self._members)
            if (version := state["format"]) <= FORMAT and not state.keys() >= _KEYS:
                raise ValueError("parts are missing")
        except Exception as error:
            if is_out_of_memory(error):
                raise RunError(f"There is too little memory to read {path}.") from None
            if isinstance(error, PermissionError | FileNotFoundError):
                raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
            raise Damaged(
                f"{path} is damaged, or no checkpoint ({type(error).__name__})."
            ) from None
        if version > FORMAT:
            raise UsageError(f"{path} has format {version}, from a newer torchrl_ext. Upgrade.")
        self.state: dict[str, Any] = self._from_format_1(state) if version == 1 else state

    def chunks(self) -> Iterator[bytes]:
        """Each encodes some "frames" of a buffer and the "rank" that held them, oldest first."""
        if self._members:
            with zipfile.ZipFile(self.path) as archive:
                yield from map(archive.read, self._members)
        buffers = [(rank, old) for rank, old in enumerate(self._old_buffers) if old["frames"]]
        if not buffers:
            return
        rows = max(1, CHUNK_BYTES // sum(v[0].nbytes for v in buffers[0][1]["frames"].values()))
        for start in range(0, max(old["count"] for _, old in buffers), rows):
            for rank, old in buffers:
                if start < (count := old["count"]):
                    places = (torch.arange(start, min(count, start + rows)) + old["cursor"]) % count
                    frames = {name: value[places] for name, value in old["frames"].items()}
                    yield encode({"rank": rank, "frames": frames})

    def _from_format_1(self, state: dict[str, Any]) -> dict[str, Any]:
        for own in state["ranks"]:
            if old := own["experience"]:
                count = len(old["frames"].get("reward", ()))
                self._old_buffers.append({**old, "count": count})
                own["experience"] = {"count": count, "cursor": old["cursor"]}
            own |= {"env_state": {"transforms": []}, "env_settings": {}, "callbacks": []}
        return {**state, "interface": None, "eval_return": None}


class Checkpoints:
    """The `checkpoints` folder of a run."""

    def __init__(self, run_dir: Path) -> None:
        self.folder = run_dir / "checkpoints"
        self._damaged: set[Path] = set()

    def paths(self) -> list[Path]:
        """Newest first."""
        found = (path for path in self.folder.glob("*.pt") if path.stem.isdecimal())
        return sorted(found, key=lambda path: -int(path.stem))

    @contextmanager
    def saving(self, state: dict[str, Any], keep: int) -> Iterator[Any]:
        """Gives a function that adds a chunk. The file appears only if the block ends well."""
        with ExitStack() as stack:
            file = stack.enter_context(replacing(self.folder / f"{state['frames']:012d}.pt"))
            file.write(encode({"format": FORMAT, **state}))
            archive = stack.enter_context(zipfile.ZipFile(file, "a"))
            yield lambda chunk: archive.writestr(f"{_CHUNKS}{len(archive.filelist):07d}", chunk)
            while self._damaged:  # Out of the rotation, where they would push good ones out.
                if (path := self._damaged.pop()).exists():
                    path.replace(path.with_suffix(".damaged"))
        for path in self.paths()[keep:]:
            path.unlink(missing_ok=True)

    def save_best(self, state: dict[str, Any]) -> None:
        write_atomically(self.folder / BEST, encode({"format": FORMAT, **state}))

    def best_return(self) -> float | None:
        try:
            exists = (self.folder / BEST).exists()
            return Checkpoint(self.folder / BEST).state["eval_return"] if exists else None
        except Damaged as error:
            warnings.warn(f"torchrl_ext: {error} The next evaluation replaces it.", stacklevel=2)
            return None

    def newest(self) -> Checkpoint | None:
        """The newest checkpoint that is whole, or None if there is none at all."""
        for path in (paths := self.paths()):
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
