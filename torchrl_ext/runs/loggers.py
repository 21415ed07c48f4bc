"""TensorBoard and Weights & Biases. One that fails is given up, and training goes on."""

from __future__ import annotations

import filecmp
import json
import os
import re
import uuid
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path
from typing import Any

from torchrl_ext.config.run import Config
from torchrl_ext.config.schema import leaves
from torchrl_ext.runs.files import write_atomically


class Logger:
    """Logs rows of metrics and of evaluations by their frames. With no name, it does nothing.

    Args:
        config: The run's, whose `logger` is used.
        run_dir: Where its files go.
        frames: Where the run begins. What was logged beyond that is run again.
    """

    def __init__(self, config: Config, run_dir: Path, frames: int) -> None:
        self._name = config.logger
        self._service: _TensorBoard | _Wandb | None = None
        with self._tolerating():
            if self._name == "tensorboard":
                self._service = _TensorBoard(run_dir, frames)
            elif self._name == "wandb":
                self._service = _Wandb(config, run_dir, frames)

    def log(self, row: dict[str, Any]) -> None:
        if self._service is not None:
            values = {name: value for name, value in row.items() if value is not None}
            with self._tolerating():
                self._service.log(values.pop("frames"), values)

    def flush(self) -> None:
        if self._service is not None:
            with self._tolerating():
                self._service.flush()

    def close(self) -> None:
        service, self._service = self._service, None
        if service is not None:
            with self._tolerating():
                service.close()

    @contextmanager
    def _tolerating(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            service, self._service = self._service, None
            if service is not None:
                with suppress(Exception):
                    service.close()
            message = f"{self._name} failed with {error!r}. The run goes on with metrics.csv alone."
            warnings.warn(f"torchrl_ext: {message}", stacklevel=3)


class _TensorBoard:
    def __init__(self, run_dir: Path, frames: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(str(run_dir / "tensorboard"), purge_step=frames + 1)

    def log(self, frames: int, values: dict[str, Any]) -> None:
        for name, value in values.items():
            self._writer.add_scalar(name, value, frames)

    def flush(self) -> None:
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()


class _Wandb:
    """One W&B run for a run directory, whose step is the frames.

    W&B joins all that is logged at one step into a row, and sends that when the next step begins.
    It cannot take a row back, so an iteration that is run again is not sent again.
    """

    def __init__(self, config: Config, run_dir: Path, frames: int) -> None:
        wandb, run_dir = import_module("wandb"), run_dir.resolve()
        record, self._sent_file = run_dir / "wandb" / "run.json", run_dir / "wandb" / "sent_frames"
        address = _address_in(record) if frames else None
        self._sent = self._latest = frames
        if address is None:
            address = {"id": uuid.uuid4().hex[:12], **_names(run_dir)}
            if wandb.run is not None:
                address |= {"entity": wandb.run.entity or None, "project": wandb.run.project}
        else:
            with suppress(OSError, ValueError):  # A kill may have left it empty.
                self._sent = self._latest = max(frames, int(self._sent_file.read_text()))
        self._run = run = wandb.init(
            **address,
            dir=run_dir,
            config=_nested(config),
            resume="allow",
            allow_val_change=True,
            reinit="default" if wandb.run is None else "create_new",  # That one is the user's.
        )
        address |= {"id": run.id, "entity": run.entity or None, "project": run.project or None}
        record.parent.mkdir(exist_ok=True)
        write_atomically(record, json.dumps({"address": address, "file": str(record)}).encode())
        self._note_sent()

    def log(self, frames: int, values: dict[str, Any]) -> None:
        if frames <= self._sent:
            return
        self._run.log({"frames": frames, **values}, step=frames, commit=False)
        if frames > self._latest:
            self._note_sent()
            self._latest = frames

    def flush(self) -> None:
        """A checkpoint follows, after which the latest row would never be logged again."""
        if self._latest > self._sent:
            self._run.log({}, step=self._latest, commit=True)
            self._note_sent()

    def close(self) -> None:
        self._run.finish()
        self._note_sent()

    def _note_sent(self) -> None:
        self._sent = self._latest
        self._sent_file.write_text(str(self._sent))


def _address_in(record: Path) -> dict[str, Any] | None:
    """Which W&B run a directory has. One that was moved keeps it, and a copy has none."""
    with suppress(OSError, ValueError):
        saved = json.loads(record.read_text())
        original = Path(saved["file"])
        is_copy = original != record and original.exists() and filecmp.cmp(original, record, False)
        return None if is_copy else saved["address"]
    return None


def _names(run_dir: Path) -> dict[str, str | None]:
    """The runs of `--seeds` form a group. W&B's own variables win."""
    group = run_dir.parent.name if re.fullmatch(r"seed_\d+", run_dir.name) else None
    name = f"{group}/{run_dir.name}" if group else run_dir.name
    return {"name": os.getenv("WANDB_NAME", name), "group": os.getenv("WANDB_RUN_GROUP", group)}


def _nested(config: Config) -> dict[str, Any]:
    """W&B takes no dots in a key."""
    nested: dict[str, Any] = {}
    for name, value, _ in leaves(config):
        *sections, key = name.split(".")
        inner = nested
        for section in sections:
            inner = inner.setdefault(section, {})
        inner[key] = value
    return nested
