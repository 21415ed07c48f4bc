"""A sweep's folder: a run directory for each trial, what became of each, and the ranking."""

from __future__ import annotations

import copy
import csv
import io
import json
import re
import time
from pathlib import Path
from typing import Any

from torchrl_ext.algorithms import algorithm_class
from torchrl_ext.config import saved, yaml_text
from torchrl_ext.config.migrations import IMPLIED_BY_FORMAT_1, is_former_draw
from torchrl_ext.config.schema import assign
from torchrl_ext.config.sweep import Sweep, Trial, value_at
from torchrl_ext.console import print_table
from torchrl_ext.errors import UsageError, expand
from torchrl_ext.runs import config_file
from torchrl_ext.runs.files import lock_folder, unused_path, write_atomically
from torchrl_ext.runs.plots import plot
from torchrl_ext.runs.tables import read_rows

STATUSES = ("finished", "stopped", "unfinished", "failed")  # In the order of the ranking.
SHOWN = 20


class SweepDir:
    """Holds the folder for one sweep until `close`, and gives each trial its `run_dir`."""

    def __init__(self, sweep: Sweep) -> None:
        chosen = sweep.options.run_dir or unused_path(
            Path("sweeps", time.strftime("%Y%m%d-%H%M%S"))
        )
        self.path, self._trials = expand(chosen), sweep.trials
        self._lock = lock_folder(self.path)
        try:
            self._check_same_sweep()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._lock.release()

    def mark(self, trial: Trial, status: str, error: str | None = None) -> None:
        """Note that a trial was stopped or has failed. Its run directory tells all else."""
        (folder := self.path / trial.name).mkdir(exist_ok=True)
        content = json.dumps({"status": status, "error": error})
        write_atomically(folder / "trial.json", content.encode())

    def rows(self, trial: Trial) -> list[dict[str, str]]:
        return read_rows(self.path / trial.name / "metrics.csv")

    def outcome(self, trial: Trial) -> dict[str, Any]:
        folder, rows = self.path / trial.name, self.rows(trial)
        summary, mark = (_read_json(folder / name) for name in ("summary.json", "trial.json"))
        early = bool(summary) and trial.config.eval.stop_return is not None
        finished = early or summary.get("frames", 0) >= trial.config.total_frames
        reports = Reports(trial.config.total_frames).add_all(rows)
        return {
            "trial": trial.name,
            "status": "finished" if finished else mark.get("status", "unfinished"),
            "eval_return": summary["eval_return"] if finished else None,
            "episode_return": reports[-1]["episode_return"] if reports else None,
            "frames": int(rows[-1]["frames"]) if rows else 0,
            "error": None if finished else mark.get("error"),
            "run_dir": str(folder),
            "settings": trial.settings,
        }

    def conclude(self) -> list[dict[str, Any]]:
        """Rank the trials, and write and print the result."""
        ranked = sorted(map(self.outcome, self._trials), key=_merit)
        columns = ["trial", "status", "eval_return", "episode_return", "frames"]
        table = [[*columns, *ranked[0]["settings"], "error"]]
        table += [[*(o[c] for c in columns), *o["settings"].values(), o["error"]] for o in ranked]
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerows([map(_inert, row) for row in table])
        write_atomically(self.path / "results.csv", text.getvalue().encode(errors="replace"))
        print_table(table[: SHOWN + 1])
        by_name = {trial.name: trial for trial in self._trials}
        self._draw([by_name[outcome["trial"]] for outcome in ranked])
        if ranked[0]["status"] == "finished":
            best = config_file.read(self.path / ranked[0]["trial"])
            best.run_dir = None
            if best.ray.learners == 1 and not best.ray.helpers:
                best.ray = type(best.ray)()
            write_atomically(self.path / "best.yaml", yaml_text.dump(best).encode())
            print(f"Results are in {self.path}, and best.yaml there is ready for train.")
        return ranked

    def _check_same_sweep(self) -> None:
        for trial in self._trials:
            folder = self.path / trial.name
            trial.config.run_dir = str(folder.absolute())
            if (folder / "config.yaml").exists():
                before = config_file.read(folder)
                for key, drawn in trial.settings.items():
                    if is_former_draw(key, value_at(before, key), drawn):
                        trial.settings[key] = value_at(before, key)
                        assign(trial.config, key, trial.settings[key])
                # Its trials have to stay alike, so one does not simply go on with what it saved.
                config = trial.config
                saved.inherit(config, before, IMPLIED_BY_FORMAT_1)
                if config.init_from or algorithm_class(config.algo).source_keys:
                    config = copy.deepcopy(config)  # It has taken keys from that other run.
                    saved.inherit(config, before, saved.keys_of_weights(config, before))
                    saved.take_env(config, before)
                saved.refuse_differences(config, before, folder)

    def _draw(self, ranked: list[Trial]) -> None:
        with plot(self.path / "sweep.png", 1, 1, (9, 5)) as (axes,):
            for place, trial in enumerate(ranked):
                reports = Reports(trial.config.total_frames).add_all(self.rows(trial))
                style = {"label": trial.name, "zorder": 3} if place < 5 else {"color": "0.8"}
                axes.plot(
                    *([r[name] for r in reports] for name in ("frames", "episode_return")), **style
                )
            axes.set(xlabel="frames", ylabel="episode return")
            axes.legend(title="best")


class Reports:
    """Sums a trial's metrics up, once for each twentieth of its frames."""

    STEP = 5

    def __init__(self, total_frames: int) -> None:
        self._total, self._percent, self._sum, self._episodes = total_frames, 0, 0.0, 0

    def add(self, row: dict[str, Any]) -> dict[str, Any] | None:
        frames, count = int(row["frames"]), int(row["episodes"])
        self._sum += count * float(row["episode_return"] or 0)
        self._episodes += count
        percent = min(100, 100 * frames // self._total // self.STEP * self.STEP)
        if percent <= self._percent or not self._episodes:
            return None
        report = {
            "percent": percent,
            "frames": frames,
            "episode_return": self._sum / self._episodes,
        }
        self._percent, self._sum, self._episodes = percent, 0.0, 0
        return report

    def add_all(self, rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return list(filter(None, map(self.add, rows)))


def _merit(outcome: dict[str, Any]) -> tuple[int, float, float]:
    returns = (outcome[name] for name in ("eval_return", "episode_return"))
    first, second = (float("inf") if value is None else -value for value in returns)
    return STATUSES.index(outcome["status"]), first, second


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_text()) if path.exists() else {}
    except ValueError:
        raise UsageError(f"{path} is damaged. Delete it, and that trial is resumed.") from None


def _inert(value: Any) -> Any:
    """Text that a spreadsheet would take for a formula gets a quote before it."""
    return (
        f"'{value}" if isinstance(value, str) and re.match(r"\s*[=+\-@]|[\t\r]", value) else value
    )
