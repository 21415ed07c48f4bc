"""Checkpoint files. Each is a `torch.save` of tensors, numbers, text, lists and dicts."""

from __future__ import annotations

import io
import re
import warnings
import zipfile
from pathlib import Path
from typing import Any

import torch

from torchrl_ext.errors import UsageError
from torchrl_ext.training.files import write_atomically

FORMAT = 1
_KEYS = {"format", "config", "frames", "iteration", "batch_frames", "algorithm", "ranks"}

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


class Checkpoints:
    """The `checkpoints` folder of a run."""

    def __init__(self, run_dir: Path) -> None:
        self.folder = run_dir / "checkpoints"
        self._damaged: list[Path] = []

    def paths(self) -> list[Path]:
        """Newest first."""
        found = (path for path in self.folder.glob("*.pt") if path.stem.isdecimal())
        return sorted(found, key=lambda path: -int(path.stem))

    def save(self, state: dict[str, Any], keep: int) -> None:
        self.folder.mkdir(exist_ok=True)
        for path in self._damaged:  # Out of the rotation, where they would push good ones out.
            path.replace(path.with_suffix(".damaged"))
        self._damaged.clear()
        write_atomically(
            self.folder / f"{state['frames']:012d}.pt", encode({"format": FORMAT, **state})
        )
        for path in self.paths()[keep:]:
            path.unlink()

    def newest(self) -> bytes | None:
        """The content of the newest checkpoint that is whole, or None if there is none at all."""
        for path in (paths := self.paths()):
            try:
                content = path.read_bytes()
                if zipfile.ZipFile(io.BytesIO(content)).testzip() is not None:
                    raise ValueError("wrong checksum")
                state = decode(content)
                if (version := state["format"]) <= FORMAT and not state.keys() >= _KEYS:
                    raise ValueError("parts are missing")
            except Exception as error:
                self._damaged.append(path)
                message = f"torchrl_ext: {path} is damaged ({type(error).__name__}) and is skipped."
                warnings.warn(message, stacklevel=2)
                continue
            if version > FORMAT:
                raise UsageError(f"{path} has format {version}, from a newer torchrl_ext. Upgrade.")
            return content
        if paths:
            raise UsageError(
                f"Every checkpoint in {self.folder} is damaged. "
                "Restore one, or choose another run_dir."
            )
        return None
