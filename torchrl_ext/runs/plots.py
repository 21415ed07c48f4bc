"""Shows a run's progress: on the terminal, and as curves."""

from __future__ import annotations

import io
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tqdm import tqdm

from torchrl_ext.runs.files import write_atomically
from torchrl_ext.runs.tables import Row

SECONDS_BETWEEN_LINES = 5.0
CURVES = (  # The first six of these that a run has, and then its other metrics.
    *("episode_return", "episode_length", "frames_per_second", "kl", "value_loss", "entropy"),
    *("q_value", "policy_loss", "epsilon"),
)
UNDRAWN = ("frames", "iteration", "episodes", "updates", "seconds")


class Progress:
    """A bar on a terminal, and a line every few seconds elsewhere."""

    def __init__(self, frames: int, total: int) -> None:
        self._total, self._return, self._printed = total, "-", float("-inf")
        self._bar = None
        if sys.stdout.isatty():
            layout = (
                "{percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt} [{elapsed}<{remaining}{postfix}]"
            )
            self._bar = tqdm(
                initial=frames, total=total, unit_scale=True, bar_format=layout, file=sys.stdout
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

    def say(self, line: str) -> None:
        tqdm.write(line, sys.stdout)
        sys.stdout.flush()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


@contextmanager
def plot(
    path: Path,
    rows: int,
    columns: int,
    size: tuple[int, int] = (10, 4),
    margins: dict[str, float] | None = None,
) -> Iterator[Any]:
    """A row-major list of axes to draw on. They are then saved as a PNG.

    Without `margins` they are fitted to their labels, which takes as long again as drawing.
    """
    from matplotlib.figure import Figure  # Not pyplot, which has global state.

    figure = Figure(figsize=size, layout=None if margins else "constrained")
    yield (grid := list(figure.subplots(rows, columns, squeeze=False, gridspec_kw=margins).flat))
    for axes in grid:
        axes.grid(alpha=0.3)
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=90, pil_kwargs={"compress_level": 3})
    write_atomically(path, image.getvalue())


def draw_curves(rows: list[Row], evaluations: list[Row], path: Path) -> None:
    columns = list(rows[0]) if rows else []
    names = [name for name in CURVES if name in columns]
    names += [name for name in columns if name not in (*names, *UNDRAWN)]

    def draw(axes: Any, table: list[Row], name: str, **style: Any) -> None:
        points = [(int(row["frames"]), float(row[name])) for row in table if row.get(name)]
        axes.plot(*zip(*points, strict=True), marker="." if len(points) < 30 else None, **style)

    margins = {"left": 0.06, "right": 0.98, "bottom": 0.08, "top": 0.94, "hspace": 0.42}
    with plot(path, 2, 3, (12, 6), margins) as grid:
        for axes, name in zip(grid, names, strict=False):
            draw(axes, rows, name, label="training")
            axes.set_title(name.replace("_", " "), parse_math=False, y=1)
            axes.set_xlabel("frames")
            axes.locator_params(nbins=4)
        if evaluations:
            draw(grid[0], evaluations, "eval_return", label="evaluation")
            grid[0].legend()
