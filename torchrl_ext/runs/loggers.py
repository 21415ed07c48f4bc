"""TensorBoard and Weights & Biases. One that fails is given up, and training goes on."""

from __future__ import annotations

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
from torchrl_ext.runs.tables import read_rows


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
    It cannot take a row back, so an iteration that is run again is not sent again, and an
    evaluation that a resumed run makes up for comes one step after its frames. A kill loses what
    was on its way, so a resumed run first sends the rows of its tables that W&B may lack.
    """

    def __init__(self, config: Config, run_dir: Path, frames: int) -> None:
        wandb, run_dir = import_module("wandb"), run_dir.resolve()
        self._record = run_dir / "wandb" / "run.json"
        saved = _read_record(self._record) if frames else None
        address = saved["address"] if saved else {"id": uuid.uuid4().hex[:12], **_names(run_dir)}
        if not saved and wandb.run is not None:
            address |= _project_of(wandb.run)
        self._run = run = wandb.init(
            **address,
            dir=run_dir,
            config=_nested(config),
            resume="allow",
            allow_val_change=True,
            reinit="default" if wandb.run is None else "create_new",  # That one is the user's.
        )
        self._identity = address | {"id": run.id, **_project_of(run)}
        # The last frames, and whether with their evaluation. Only online does W&B know them too.
        self._sent = max(saved["sent"] if saved else [0, True], [run.step - 1, True])
        self._first_step = self._sent[0] + 1
        self._write_record()
        rows = [*read_rows(run_dir / "metrics.csv"), *read_rows(run_dir / "evaluations.csv")]
        for row in sorted(rows, key=lambda row: int(row["frames"])):
            at = int(row.pop("frames"))
            self.log(at, {name: float(cell) for name, cell in row.items() if cell})

    def log(self, frames: int, values: dict[str, Any]) -> None:
        place = [frames, "eval_episodes" in values]
        if place > self._sent:
            step = max(frames, self._first_step)
            self._run.log({"frames": frames, **values}, step=step, commit=False)
            self._sent = place

    def flush(self) -> None:
        """The tables have what it needs after a kill."""

    def close(self) -> None:
        self._run.finish()
        self._write_record()

    def _write_record(self) -> None:
        if self._run.disabled:  # It has sent nothing, and its project is a placeholder.
            return
        record = {"address": self._identity, "sent": self._sent, "file": str(self._record)}
        self._record.parent.mkdir(exist_ok=True)
        write_atomically(self._record, json.dumps(record).encode())


def _read_record(path: Path) -> dict[str, Any] | None:
    """Which W&B run a directory has. One that was moved keeps it, and a copy has none."""
    with suppress(OSError, ValueError):
        saved = json.loads(path.read_text())
        original = Path(saved["file"])
        if original == path or not original.exists():
            return saved
        if json.loads(original.read_text())["address"] != saved["address"]:
            return saved
    return None


def _project_of(run: Any) -> dict[str, str | None]:
    return {"entity": run.entity or None, "project": run.project or None}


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
