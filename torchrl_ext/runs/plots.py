"""Charts as PNG files, and a run's curves."""

from __future__ import annotations

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torchrl_ext.runs.files import write_atomically
from torchrl_ext.runs.tables import Row

# Drawn are the first six of these that a run has, and then its other metrics.
OF_ANY_RUN = ("episode_return", "episode_length", "frames_per_second")
OF_ALGORITHMS = ("kl", "value_loss", "entropy", "q_value", "policy_loss", "epsilon")
UNDRAWN = ("frames", "iteration", "episodes", "updates", "seconds")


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
    grid = list(figure.subplots(rows, columns, squeeze=False, gridspec_kw=margins).flat)
    yield grid
    for axes in grid:
        axes.grid(alpha=0.3)
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=90, pil_kwargs={"compress_level": 3})
    write_atomically(path, image.getvalue())


def draw_curves(rows: list[Row], evaluations: list[Row], path: Path) -> None:
    columns = list(rows[0]) if rows else []
    names = [name for name in (*OF_ANY_RUN, *OF_ALGORITHMS) if name in columns]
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
