"""Shows a run's progress: on the terminal, in a logger, and as curves."""

from __future__ import annotations

import io
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tqdm import tqdm

from torchrl_ext.training.files import write_atomically

SECONDS_BETWEEN_LINES = 5.0
CURVES = (  # The first six of these that the algorithm has.
    *("episode_return", "episode_length", "frames_per_second", "kl", "value_loss", "entropy"),
    *("q_value", "policy_loss", "epsilon"),
)


class Progress:
    """A bar on a terminal, and a line every few seconds elsewhere."""

    def __init__(self, frames: int, total: int, logger: str | None, run_dir: Path) -> None:
        self._total, self._return, self._printed = total, "-", float("-inf")
        self._bar = None
        if sys.stdout.isatty():
            layout = (
                "{percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt} [{elapsed}<{remaining}{postfix}]"
            )
            self._bar = tqdm(
                initial=frames, total=total, unit_scale=True, bar_format=layout, file=sys.stdout
            )
        self._logger: Any = None
        if logger is not None:
            from torchrl.record.loggers import get_logger

            self._logger = get_logger(
                logger, str(run_dir), logger if logger != "wandb" else run_dir.name
            )

    def show(self, row: dict[str, Any]) -> None:
        frames = row["frames"]
        if row["episode_return"] is not None:
            self._return = f"{row['episode_return']:.1f}"
        text = f"return {self._return}, {row['frames_per_second']:,.0f} frames/s"
        if self._bar is not None:
            self._bar.set_postfix_str(text, refresh=False)
            self._bar.update(frames - self._bar.n)
        elif frames >= self._total or time.monotonic() - self._printed >= SECONDS_BETWEEN_LINES:
            self._printed = time.monotonic()
            print(f"{frames:,}/{self._total:,} frames, {text}", flush=True)
        for name, value in row.items() if self._logger is not None else ():
            if value is not None and name != "frames":
                self._logger.log_scalar(name, value, step=frames)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        if self._logger is not None:
            experiment = self._logger.experiment
            (experiment.finish if hasattr(experiment, "finish") else experiment.close)()


@contextmanager
def plot(path: Path, rows: int, columns: int, size: tuple[int, int] = (10, 4)) -> Iterator[Any]:
    """A row-major list of axes to draw on. They are then saved as a PNG."""
    from matplotlib.figure import Figure  # Not pyplot, which has global state.

    figure = Figure(figsize=size, layout="constrained")
    yield (grid := list(figure.subplots(rows, columns, squeeze=False).flat))
    for axes in grid:
        axes.grid(alpha=0.3)
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=90)
    write_atomically(path, image.getvalue())


def draw_curves(rows: list[dict[str, str]], path: Path) -> None:
    names = (name for name in CURVES if rows and name in rows[0])
    with plot(path, 2, 3, (12, 6)) as grid:
        for axes, name in zip(grid, names, strict=False):
            points = [(int(row["frames"]), float(row[name])) for row in rows if row[name]]
            axes.plot(*zip(*points, strict=True), marker="." if len(points) < 30 else None)
            axes.set(title=name.replace("_", " "), xlabel="frames")
