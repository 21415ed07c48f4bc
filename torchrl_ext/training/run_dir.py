"""The run directory. Only the process that has the `RunWriter` touches it."""

from __future__ import annotations

import json
import os
import re
import time
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any

import filelock

from torchrl_ext.algorithms import algorithm_class
from torchrl_ext.config import saved, yaml_text
from torchrl_ext.config.run import Config
from torchrl_ext.errors import UsageError, expand
from torchrl_ext.functions import split_constants
from torchrl_ext.runs import config_file
from torchrl_ext.runs.checkpoints import Checkpoint, Checkpoints, encode
from torchrl_ext.runs.files import (
    lock_folder,
    remove_partial_files,
    unused_path,
    write_atomically,
    writing,
)
from torchrl_ext.runs.origin import Origin, record_origin, signed
from torchrl_ext.runs.tables import Table
from torchrl_ext.training import sources


class RunDir:
    """Holds a run directory for one run, from `open` to `close`.

    Attributes:
        path: Absolute, because an env may change the working directory.
        shown: The path as the user gave it.
    """

    def __init__(self, config: Config) -> None:
        self._config = config
        self._lock: filelock.BaseFileLock | None = None
        self._resumed: Checkpoint | None = None
        self._saved_text: str | None = None

    def open(self) -> None:
        config = self._config
        if (moved := config_file.folder_of_source(config)) is not None:
            config.run_dir = str(moved)
        self.shown = expand(config.run_dir) if config.run_dir else fresh_path(config)
        self.path = self.shown.absolute()
        self.checkpoints = Checkpoints(self.path)
        self.metrics = Table(self.path / "metrics.csv")
        self.evaluations = Table(self.path / "evaluations.csv")
        self._lock = lock_folder(self.path)

    def start(self) -> bytes:
        """Check that the folder is this run's. Returns what the ranks start from, encoded.

        That is the "settings" to take over, the "best" policy so far, the "opponent" of
        evaluations, and the arguments of `Learner` that hold saved states.
        """
        config, keys = self._config, algorithm_class(self._config.algo).source_keys
        self._resumed = self.checkpoints.newest()
        state, initial = None if self._resumed is None else self._resumed.state, None
        if state is None:
            before = self._unsaved_run()
            if before is not None and not config_file.is_source(self.path, config):
                saved.resume(config, before, with_code=False)
            if config.init_from is not None:
                initial = sources.initial_weights(config)
            others = {key: sources.read_source(config, key) for key in keys}
            if before is not None:
                saved.refuse_differences(config, before, self.shown)
        else:
            origin = Origin(state, self.path, config.trust)
            self._go_on_from(state["config"], origin)
            others = {key: sources.kept_source(state["sources"][key], origin, key) for key in keys}
        config.check()
        configs = [saved.read_saved(each["config"], key) for key, each in others.items()]
        self._origin = record_origin([config, *configs], self.path)
        states = {"checkpoint": state, "initial": initial, "sources": others}
        states["opponent"] = sources.read_opponent(config)
        return encode({"settings": saved.settings_of(config), "best": self._best(), **states})

    def chunks(self) -> Iterator[bytes]:
        """The replay buffers of the checkpoint that `start` has found."""
        resumed, self._resumed = self._resumed, None
        return iter(()) if resumed is None else map(encode, resumed.chunks)

    def begin(self, frames: int) -> float:
        """Write the config, and drop the metrics of iterations that will be run again.

        Returns the seconds that the iterations before them took.
        """
        with writing(self.path):
            remove_partial_files(self.path)
            config_file.write(self.path, self._config, self._saved_text)
            (self.path / "summary.json").unlink(missing_ok=True)
        self.evaluations.rewind(frames)
        kept = self.metrics.rewind(frames)
        return float(kept[-1].get("seconds") or 0) if kept else 0.0

    def saving(self, state: dict[str, Any], spare: bool) -> AbstractContextManager[Any]:
        self.metrics.sync()
        self.evaluations.sync()
        keep = None if spare else self._config.checkpoint.keep
        return self.checkpoints.saving(self._with_config(state), keep)

    def save_best(self, state: dict[str, Any]) -> None:
        self.checkpoints.save_best(self._with_config(state))

    def finish(self, summary: dict[str, Any]) -> None:
        text = json.dumps(summary, indent=2) + "\n"
        write_atomically(self.path / "summary.json", text.encode())

    def close(self) -> None:
        if self._lock is not None and self._lock.is_locked:
            self._lock.release()
            with suppress(OSError):
                if {path.name for path in self.path.iterdir()} <= {".lock"}:
                    (self.path / ".lock").unlink(missing_ok=True)
                    self.path.rmdir()

    def _with_config(self, state: dict[str, Any]) -> dict[str, Any]:
        return signed({"config": yaml_text.dump(self._config), "origin": self._origin, **state})

    def _best(self) -> dict[str, Any] | None:
        best = self.checkpoints.best()
        return best and {part: value for part, value in best.items() if part != "algorithm"}

    def _unsaved_run(self) -> Config | None:
        """The config of a run that began here and never got to save. Only it may begin again."""
        rows, finished = self.metrics.rows(), (self.path / "summary.json").exists()
        if not (finished or (self.metrics.path.exists() and self.metrics.path.stat().st_size)):
            return None
        if not (self.path / config_file.NAME).exists():
            raise UsageError(
                f"{self.shown} holds results but no config.yaml. Choose another run_dir."
            )
        before = config_file.read(self.path)
        every = before.checkpoint.interval(int(rows[0]["frames"]) if rows else 0)
        if finished or (every and sum(int(row["frames"]) >= every for row in rows) > 1):
            raise UsageError(
                f"{self.shown} holds the results of a run whose checkpoints are gone, so it cannot "
                "be resumed. Restore them, or choose another run_dir."
            )
        return before

    def _go_on_from(self, saved_text: str, origin: Origin) -> None:
        """Keys that are not given come from config.yaml, and have to agree with the checkpoint."""
        config, file, self._saved_text = self._config, self.path / config_file.NAME, saved_text
        before = written = origin.read(saved_text, f"the newest checkpoint of {self.shown}")
        if file.exists():
            written = origin.read(yaml_text.read_bytes(file), str(file))
        saved.refuse_untrusted(before, *(before.untrusted - config.given - {"algo.name"}))
        saved.resume(config, before if config_file.is_source(self.path, config) else written, True)
        saved.refuse_differences(config, before, self.shown)
        origin.warn_of_other_constants(config)
        config.chosen = origin.chosen
        if file.exists() and not config_file.is_untouched(self.path, saved_text):
            config_file.refuse_ignored_edits(self.path, config, saved_text)


def fresh_path(config: Config) -> Path:
    """A folder in runs/ for this launch alone. Ranks that torchrun restarts find it again."""
    names = [split_constants(each.name)[0] for each in (config.algo, config.env)]
    takes_env = config.init_from or algorithm_class(config.algo).source_keys
    if takes_env and "env.name" not in config.given:
        del names[1]  # It is not known yet.
    parts = (name.rpartition(":")[2] for name in names)
    name = re.sub(r"[^\w-]+", "-", "-".join(parts))[:100]
    if os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") == "0":
        return unused_path(Path("runs", f"{name}-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"))
    launch = os.environ.get("TORCHELASTIC_RUN_ID", "none")
    if launch == "none" or os.environ.get("GROUP_WORLD_SIZE") == "1":  # Rank 0 keeps its launcher.
        logs = os.environ.get("TORCHELASTIC_ERROR_FILE", "").partition("attempt_")[0]
        launch += f"{os.getppid()}{logs}"
    return Path("runs", f"{name}-{zlib.crc32((launch + yaml_text.dump(config)).encode()):08x}")
