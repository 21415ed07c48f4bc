"""All that a run writes or prints. One process does so: rank 0, or the driver under Ray."""

from __future__ import annotations

import time
import warnings
from typing import Any

from torchrl_ext.config.run import Config
from torchrl_ext.errors import require
from torchrl_ext.training import events
from torchrl_ext.training.reporting import Progress, draw_curves
from torchrl_ext.training.run_dir import RunDir
from torchrl_ext.training.signals import Interrupted


class RunWriter:
    """Turns the events of a run into its directory, its progress display and its logger's data.

    Attributes:
        summary: What `summary.json` holds, once the run has ended.
    """

    def __init__(self, config: Config) -> None:
        self._config, self.dir = config, RunDir(config)
        self._progress: Progress | None = None
        self._started = 0.0
        self.summary: dict[str, Any] = {}

    def open(self) -> bytes:
        """Take the run directory. Returns the checkpoint to resume from, if any."""
        if (logger := self._config.logger) is not None:
            require(logger, logger, f"logger={logger}")
        return self.dir.open()

    def write(self, event: events.Event) -> None:
        """Save and show one event. A `Stopped` event raises `Interrupted`."""
        match event:
            case events.Began():
                self._begin(event)
            case events.Iterated(row):
                assert self._progress is not None
                row = {**row, "seconds": time.perf_counter() - self._started}
                self.dir.append(row)
                self._progress.show(row)
            case events.Saved(state):
                self.dir.save_checkpoint(state)
            case events.Stopped(frames, signal):
                message = f"Saved at {frames:,} frames. To resume, add run_dir={self.dir.path}"
                raise Interrupted(signal, message)
            case events.Ended(summary):
                self._finish(summary)

    def close(self) -> None:
        self._stop_progress()
        self.dir.close()

    def _begin(self, event: events.Began) -> None:
        config, path = self._config, self.dir.path
        self._stop_progress()
        self._started = time.perf_counter() - self.dir.begin(event.frames)
        start = f"Resuming at {event.frames:,} frames:" if event.frames else "Training"
        print(
            f"{start} {config.algo.name} on {config.env.name}, {event.setting}, in {path}",
            flush=True,
        )
        self._progress = Progress(event.frames, event.last_frame, config.logger, path)

    def _finish(self, summary: dict[str, Any]) -> None:
        self._stop_progress()
        rows, path = self.dir.rows(), self.dir.path
        self.summary = {**summary, "frames_per_second": _rate(rows), "run_dir": str(path)}
        for name in self._config.env.info_keys:
            if rows and not any(row.get(f"info/{name}") for row in rows):
                warnings.warn(f"torchrl_ext: the env never gave the info {name!r}.", stacklevel=2)
        draw_curves(rows, path / "curves.png")
        self.dir.finish(self.summary)
        print(f"{describe(summary)}. Results are in {path}", flush=True)

    def _stop_progress(self) -> None:
        if self._progress is not None:
            self._progress.close()
            self._progress = None


def _rate(rows: list[dict[str, str]]) -> float:
    """Frames per second from the end of the first iteration that learnt, which also compiled."""
    learning = [row for row in rows if row["updates"] != "0"] or rows
    points = [(0, 0.0), *((int(row["frames"]), float(row["seconds"])) for row in learning)]
    (first, start), (last, end) = points[len(points) > 2], points[-1]
    return (last - first) / (end - start) if end > start else 0.0


def describe(result: dict[str, Any]) -> str:
    return (
        f"Evaluation return {result['eval_return']:.1f} +/- {result['eval_return_std']:.1f} "
        f"({result['eval_return_min']:.1f} to {result['eval_return_max']:.1f}) over "
        f"{result['eval_episodes']} episodes"
    )
