"""TensorBoard and Weights & Biases. One that fails is given up, and training goes on."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torchrl_ext.config.run import Config


class Logger:
    """Logs rows by their frames. With no name, it does nothing.

    Args:
        config: The run's, whose `logger` is used.
        run_dir: Where its files go.
        frames: Where the run begins. What was logged beyond that is run again.
    """

    def __init__(self, config: Config, run_dir: Path, frames: int) -> None:
        self._name = name = config.logger
        self._board: Any = None
        self._wandb: Any = None
        with self._tolerating():
            if name == "tensorboard":
                from torch.utils.tensorboard import SummaryWriter

                self._board = SummaryWriter(str(run_dir / name), purge_step=frames + 1)
            elif name is not None:
                from torchrl.record.loggers import get_logger

                self._wandb = get_logger(name, str(run_dir), run_dir.name)

    def log(self, row: dict[str, Any]) -> None:
        if self._board is None and self._wandb is None:
            return
        with self._tolerating():
            write = self._wandb.log_scalar if self._board is None else self._board.add_scalar
            for name, value in row.items():
                if value is not None and name != "frames":
                    write(name, value, row["frames"])

    def flush(self) -> None:
        if self._board is not None:
            with self._tolerating():
                self._board.flush()

    def close(self) -> None:
        with self._tolerating():
            if self._board is not None:
                self._board.close()
            if self._wandb is not None:
                self._wandb.experiment.finish()
        self._board = self._wandb = None

    @contextmanager
    def _tolerating(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._board = self._wandb = None
            message = f"{self._name} failed with {error!r}. The run goes on with metrics.csv alone."
            warnings.warn(f"torchrl_ext: {message}", stacklevel=3)
