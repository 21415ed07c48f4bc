"""The run directory. Only the process that has the `RunWriter` touches it."""

from __future__ import annotations

import csv
import io
import json
import os
import re
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import filelock

from torchrl_ext.config import yaml_text
from torchrl_ext.config.loading import load_config
from torchrl_ext.config.run import FREE_ON_RESUME, Config
from torchrl_ext.config.schema import leaves
from torchrl_ext.errors import UsageError
from torchrl_ext.training.checkpoints import Checkpoints
from torchrl_ext.training.files import cannot_write, lock_folder, write_atomically


class RunDir:
    """Holds a run directory for one run, from `open` to `close`."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self.path = Path(config.run_dir).expanduser() if config.run_dir else _fresh_path(config)
        self.checkpoints = Checkpoints(self.path)
        self._metrics = self.path / "metrics.csv"
        self._columns: list[str] = []
        self._lock: filelock.BaseFileLock | None = None

    def open(self) -> bytes:
        """Lock the folder, check that it is this run's, and return any newest checkpoint."""
        self._lock = lock_folder(self.path)
        if (self.path / "config.yaml").exists():
            check_same_run(self.path, self._config)
        elif self._metrics.exists() or self.checkpoints.paths():
            raise UsageError(
                f"{self.path} holds results but no config.yaml. Choose another run_dir."
            )
        return self.checkpoints.newest() or b""

    def begin(self, frames: int) -> float:
        """Write the config, and drop the metrics of iterations that will be run again.

        Returns the seconds that the iterations before them took.
        """
        write_atomically(self.path / "config.yaml", yaml_text.dump(self._config).encode())
        (self.path / "summary.json").unlink(missing_ok=True)
        kept = [row for row in self.rows() if int(row["frames"]) <= frames]
        self._columns = list(kept[0]) if kept else []
        write_atomically(self._metrics, _as_csv(kept, self._columns, header=True))
        return float(kept[-1]["seconds"]) if kept else 0.0

    def append(self, row: dict[str, Any]) -> None:
        """Add a row. A metric that is new gets a column, which is empty in the earlier rows."""
        if new := [name for name in row if name not in self._columns]:
            self._columns += new
            rows = [*self.rows(), row]
            write_atomically(self._metrics, _as_csv(rows, self._columns, header=True))
            return
        try:
            with self._metrics.open("ab") as file:
                file.write(_as_csv([row], self._columns, header=not file.tell()))
        except OSError as error:
            raise cannot_write(self._metrics, error) from None

    def rows(self) -> list[dict[str, str]]:
        return read_rows(self._metrics)

    def save_checkpoint(self, state: dict[str, Any]) -> None:
        with self._metrics.open("ab") as file:
            os.fsync(file.fileno())
        config = yaml_text.dump(self._config)
        self.checkpoints.save({"config": config, **state}, self._config.checkpoint.keep)

    def finish(self, summary: dict[str, Any]) -> None:
        write_atomically(
            self.path / "summary.json", (json.dumps(summary, indent=2) + "\n").encode()
        )

    def close(self) -> None:
        if self._lock is not None and self._lock.is_locked:
            unused = [path.name for path in self.path.iterdir()] == [".lock"]
            self._lock.release()
            if unused:
                with suppress(OSError):
                    (self.path / ".lock").unlink(missing_ok=True)
                    self.path.rmdir()


def check_same_run(path: Path, config: Config) -> None:
    before = {name: value for name, value, _ in leaves(load_config(path / "config.yaml"))}
    for name, value, _ in leaves(config):
        if not name.startswith(FREE_ON_RESUME) and value != before.get(name):
            raise UsageError(
                f"{path} holds a run with {name}={before.get(name)}, not {value}. "
                "Resume it with the same settings, or choose another run_dir."
            )


def read_rows(metrics: Path) -> list[dict[str, str]]:
    """The whole rows of a file of metrics. A last line that was cut short is left out."""
    text = metrics.read_text("utf-8", "replace") if metrics.exists() else ""
    rows = csv.DictReader(io.StringIO(text[: text.rfind("\n") + 1]))
    return [r for r in rows if None not in (*r, *r.values()) and r.get("frames", "").isdecimal()]


def _fresh_path(config: Config) -> Path:
    name = re.sub(r"[^\w-]+", "-", f"{config.algo.name}-{config.env.name.rpartition(':')[2]}")
    launch = os.environ.get("TORCHELASTIC_RUN_ID", "none")
    if os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0":  # A restart has to find it again.
        return Path("runs", name + "-" + re.sub(r"[^\w-]+", "-", launch))
    return Path("runs", f"{name}-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}")


def _as_csv(rows: list[dict[str, Any]], columns: list[str], header: bool) -> bytes:
    if not rows:
        return b""
    text = io.StringIO()
    writer = csv.DictWriter(text, columns, lineterminator="\n")
    if header:
        writer.writeheader()
    writer.writerows(rows)
    return text.getvalue().encode()
