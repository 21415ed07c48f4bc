"""Several runs side by side, grouped by the settings in which they differ."""

from __future__ import annotations

import json
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from torchrl_ext.config import yaml_text
from torchrl_ext.config.run import FREE_ON_RESUME
from torchrl_ext.config.saved import read_saved, values_of
from torchrl_ext.errors import UsageError, expand, nearest
from torchrl_ext.runs.plots import plot
from torchrl_ext.runs.tables import read_rows

POINTS = 50  # Of a curve. Each is the mean of the rows in its share of the frames.
FINAL_SHARE = 0.1  # A run's final value is the mean over this last part of its frames.
MOST_LEVELS = 3


class Run(NamedTuple):
    """Its settings, and for each metric the frames and the values as two rows."""

    path: Path
    settings: dict[str, Any]
    series: dict[str, np.ndarray]


def read_runs(paths: list[Path]) -> list[Run]:
    """Each path is a run, or a folder with runs in it, as of several seeds or of a sweep."""
    folders: dict[Path, None] = {}
    for path in map(expand, paths):
        files = (f for n in range(MOST_LEVELS) for f in sorted(path.glob("*/" * n + "metrics.csv")))
        found = [f.parent for f in files if f.with_name("config.yaml").is_file()]
        if not found:
            raise UsageError(f"{path} is no run directory with metrics, and holds none.")
        folders |= dict.fromkeys(folder.resolve() for folder in found)
    return list(map(_read, folders))


def _read(folder: Path) -> Run:
    file, points = folder / "config.yaml", defaultdict(list)
    settings = values_of(read_saved(yaml_text.read_bytes(file), str(file)))
    final = _final_evaluation(folder / "summary.json")
    rows = read_rows(folder / "metrics.csv", final.get("frames", 0))
    evaluations = read_rows(folder / "evaluations.csv", final.get("frames", 0))
    for row in (*rows, *(evaluations or [final])):
        for name, cell in row.items():
            if cell != "" and np.isfinite(float(cell)):
                points[name].append((int(row["frames"]), float(cell)))
    return Run(folder, settings, {name: np.array(each).T for name, each in points.items()})


def _final_evaluation(summary: Path) -> dict[str, Any]:
    try:
        last = json.loads(summary.read_bytes()) if summary.exists() else {}
        return {k: v for k, v in last.items() if k == "frames" or k.startswith("eval_")}
    except (ValueError, AttributeError):
        raise UsageError(f"{summary} is damaged. Delete it, or resume the run.") from None


def group(runs: list[Run]) -> dict[str, list[Run]]:
    """By the settings that differ, other than the seed and those that leave learning as it is."""
    names = dict.fromkeys(name for run in runs for name in run.settings)
    telling = [
        name
        for name in names
        if name != "seed"
        and (name in ("total_frames", "precision") or not name.startswith(FREE_ON_RESUME))
        and len({repr(run.settings[name]) for run in runs if name in run.settings}) > 1
    ]
    groups = defaultdict(list)
    for run in runs:
        shown = (f"{n}={yaml_text.flow(run.settings[n])}" for n in telling if n in run.settings)
        groups[" ".join(shown) or "all runs"].append(run)
    return groups


def tabulate(groups: dict[str, list[Run]], metric: str) -> list[list[Any]]:
    """A row for each group, with the spread of its runs' final values."""
    known = {name for runs in groups.values() for run in runs for name in run.series}
    if metric not in known:
        raise UsageError(
            f"No run has the metric {metric!r}.{nearest(metric, known)} "
            f"They have {', '.join(sorted(known))}."
        )
    table: list[Any] = [[f"final {metric}", "std", "min", "max", "runs", "best run", "settings"]]
    for label, runs in groups.items():
        finals = {run.path: _final(run.series[metric]) for run in runs if metric in run.series}
        values = np.array(list(finals.values()))
        spread = [float(f(values)) if finals else None for f in (np.mean, np.std, np.min, np.max)]
        best = max(finals, key=finals.__getitem__, default=None)
        table.append([*spread, len(finals), best and Path(*best.parts[-2:]), label])
    return table


def draw(groups: dict[str, list[Run]], metrics: list[str], path: Path) -> None:
    """Each group's mean, in a band from its lowest run to its highest."""
    with plot(path, len(metrics), 1, (9, 1 + 4 * len(metrics))) as grid:
        for axes, metric in zip(grid, metrics, strict=True):
            for label, runs in groups.items():
                if curves := [run.series[metric] for run in runs if metric in run.series]:
                    frames, values = _aligned(curves)
                    style = {"marker": "." if len(frames) < 20 else None, "label": label[:120]}
                    (line,) = axes.plot(frames, np.nanmean(values, 0), **style)
                    band = np.nanmin(values, 0), np.nanmax(values, 0)
                    axes.fill_between(frames, *band, color=line.get_color(), alpha=0.2, lw=0)
            axes.set_xlabel("frames")
            for text in (axes.set_ylabel(metric), *axes.legend().get_texts()):
                text.set_parse_math(False)


def _final(series: np.ndarray) -> float:
    frames, values = series
    return float(values[frames >= (1 - FINAL_SHARE) * frames[-1]].mean())


def _aligned(curves: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Common frames, and each curve's values there. Outside its own frames it has NaN."""
    width, smooth = max(frames[-1] for frames, _ in curves) / POINTS, []
    for frames, values in curves:
        _, bins = np.unique(np.ceil(frames / width), return_inverse=True)
        smooth.append([np.bincount(bins, x) / np.bincount(bins) for x in (frames, values)])
    common = np.unique(np.concatenate([frames for frames, _ in smooth]))
    return common, np.array([np.interp(common, x, y, np.nan, np.nan) for x, y in smooth])
