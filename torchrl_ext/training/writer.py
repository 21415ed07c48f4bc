"""All that a run writes or prints. One process does so: rank 0, or the driver under Ray."""

from __future__ import annotations

import time
import warnings
from contextlib import ExitStack, suppress
from typing import Any

from torchrl_ext.config.run import Config
from torchrl_ext.errors import RunError, require
from torchrl_ext.functions import split_constants
from torchrl_ext.runs.files import argument, write_atomically
from torchrl_ext.runs.loggers import Logger
from torchrl_ext.runs.plots import draw_curves
from torchrl_ext.runs.tables import Row
from torchrl_ext.training import events
from torchrl_ext.training.progress import Progress
from torchrl_ext.training.run_dir import RunDir
from torchrl_ext.training.signals import Interrupted


class RunWriter:
    """Turns the events of a run into its directory, its progress display and its logger's data.

    Attributes:
        summary: What `summary.json` holds, once the run has ended.
    """

    _progress: Progress
    _logger: Logger

    def __init__(self, config: Config) -> None:
        self._config, self.dir = config, RunDir(config)
        self._displays, self._checkpoint = ExitStack(), ExitStack()
        self._started = 0.0
        self.summary: dict[str, Any] = {}

    def open(self) -> bytes:
        """Take the run directory. Returns what the ranks start from."""
        self.dir.open()
        start = self.restart()
        if (logger := self._config.logger) is not None:
            require(logger, logger, f"logger={logger}")
        return start

    def restart(self) -> bytes:
        """Like `open`, for new ranks in place of some that were lost."""
        self._abandon_checkpoint()
        return self.dir.start()

    def write(self, event: events.Event) -> None:
        """Save and show one event. `Stopped` raises `Interrupted`, and `Failed` its error."""
        match event:
            case events.Began():
                self._begin(event)
            case events.Iterated(row):
                row = {**row, "seconds": time.perf_counter() - self._started}
                self.dir.metrics.append(row)
                self._progress.show(row)
                self._logger.log(row)
            case events.Evaluated():
                self._note_evaluation(event)
            case events.Saving(state, spare):
                self._logger.flush()
                self._add_chunk = self._checkpoint.enter_context(self.dir.saving(state, spare))
            case events.Chunk(content):
                with self._checkpoint:  # It hears of any error, and otherwise stays open.
                    self._add_chunk(content)
                    still_open = self._checkpoint.pop_all()
                self._checkpoint = still_open
            case events.Saved():
                self._checkpoint.close()
            case events.Stopped(frames, signal):
                hint = argument("run_dir", self.dir.shown)
                raise Interrupted(signal, f"Saved at {frames:,} frames. To resume, add {hint}")
            case events.Failed(error):
                error.add_note(f"The run is saved in {self.dir.shown}.")
                raise error
            case events.Ended(summary):
                self._finish(summary)

    def close(self) -> None:
        self._abandon_checkpoint()
        self._displays.close()
        self.dir.close()

    def _abandon_checkpoint(self) -> None:
        with suppress(RunError), self._checkpoint:
            raise RunError("The checkpoint is not whole.")

    def _begin(self, event: events.Began) -> None:
        config = self._config
        self._displays.close()
        self._started = time.perf_counter() - self.dir.begin(event.frames)
        self._first_frame = event.frames
        start = f"Resuming at {event.frames:,} frames:" if event.frames else "Training"
        algorithm, env = (split_constants(each.name)[0] for each in (config.algo, config.env))
        title = f"{start} {algorithm} on {env}, {event.setting}"
        print(f"{title}, in {self.dir.shown}", *event.model, sep="\n  ", flush=True)
        self._progress = Progress(event.frames, event.last_frame)
        self._logger = Logger(config, self.dir.path, event.frames)
        self._displays.callback(self._progress.close)
        self._displays.callback(self._logger.close)

    def _note_evaluation(self, event: events.Evaluated) -> None:
        row, frames = event.row, event.row["frames"]
        line = f"{frames:,} frames: {describe(row)}"
        if event.state is not None:
            line += ", the best so far"
            try:
                self.dir.save_best(event.state)
            except RunError as error:
                warnings.warn(f"torchrl_ext: best.pt stays as it was. {error}", stacklevel=2)
        if frames == self._first_frame:  # A resumed run repeats the evaluation of its checkpoint.
            self.dir.evaluations.rewind(frames - 1)
        self.dir.evaluations.append(row)
        self._logger.log(row)
        self._progress.say(line)
        if event.video is not None:
            try:
                write_atomically(self.dir.path / "videos" / f"{frames:012d}.gif", event.video)
            except RunError as error:
                warnings.warn(f"torchrl_ext: a video is lost. {error}", stacklevel=2)

    def _finish(self, summary: dict[str, Any]) -> None:
        self._displays.close()
        rows, shown = self.dir.metrics.rows(), self.dir.shown
        self.summary = {**summary, "frames_per_second": _rate(rows), "run_dir": str(shown)}
        for name in self._config.env.info_keys:
            if (
                summary["collector_path"]
                and rows
                and not any(row.get(f"info/{name}") for row in rows)
            ):
                warnings.warn(f"torchrl_ext: the env never gave the info {name!r}.", stacklevel=2)
        try:
            draw_curves(rows, self.dir.evaluations.rows(), self.dir.path / "curves.png")
        except Exception as error:
            warnings.warn(f"torchrl_ext: curves.png could not be drawn: {error!r}", stacklevel=2)
        self.dir.finish(self.summary)
        print(f"{describe(summary)}. Results are in {shown}", flush=True)


def _rate(rows: list[Row]) -> float:
    """Frames per second from the end of the first iteration that learnt, which also compiled."""
    timed = [row for row in rows if row.get("seconds")]
    learning = [row for row in timed if row.get("updates") != "0"] or timed
    points = [(0, 0.0), *((int(row["frames"]), float(row["seconds"])) for row in learning)]
    first, start = points[1] if len(points) > 2 else points[0]
    last, end = points[-1]
    return (last - first) / (end - start) if end > start else 0.0


def describe(result: dict[str, Any]) -> str:
    if result["eval_return"] is None:
        return "Evaluation has no return, as the physics diverged in every episode"
    text = (
        f"Evaluation return {result['eval_return']:.1f} +/- {result['eval_return_std']:.1f} "
        f"({result['eval_return_min']:.1f} to {result['eval_return_max']:.1f}) over "
        f"{result['eval_episodes']} episodes"
    )
    for key, value in result.items():
        name, _, owner = key.partition("/")
        if owner and name == "eval_return":
            text += f"; {owner} {value:.1f}"
        elif owner and name == "eval_win_rate" and value is not None:
            drawn, lost = (result[f"eval_{end}_rate/{owner}"] for end in ("draw", "loss"))
            text += f"; as {owner} {value:.1%} won, {drawn:.1%} drawn, {lost:.1%} lost"
    return text
