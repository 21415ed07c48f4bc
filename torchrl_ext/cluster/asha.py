"""Early stopping for a sweep: Tune's ASHA, fitted to trials that resume and save."""

from __future__ import annotations

from pathlib import Path
from types import SimpleNamespace
from typing import Any

from ray.tune.schedulers import ASHAScheduler

from torchrl_ext.cluster.sweep_dir import Reports, SweepDir
from torchrl_ext.config.sweep import Trial

FIRST_RUNG_PERCENT = 20


class Asha(ASHAScheduler):
    """Knows what each trial reported before the sweep was resumed.

    It stops a trial by making a file of that trial's name in `flags`. Told to stop it, Tune would
    call it over at once, while its learners, which run ahead of its reports, still train and save.
    """

    def __init__(self, trials: list[Trial], folder: SweepDir, flags: Path) -> None:
        super().__init__(
            "percent", "episode_return", "max", 100, FIRST_RUNG_PERCENT, reduction_factor=2
        )
        self._flags = flags
        self._earlier = {
            trial.name: Reports(trial.config.total_frames).add_all(folder.rows(trial))
            for trial in trials
        }
        for trial in trials:
            if folder.outcome(trial)["status"] in ("finished", "stopped"):  # Tune adds the others.
                over = SimpleNamespace(trial_id=trial.name, config={"trial": trial.name})
                self.on_trial_add(None, over)

    def on_trial_add(self, tune_controller: Any, trial: Any) -> None:
        super().on_trial_add(tune_controller, trial)
        for report in self._earlier[trial.config["trial"]]:
            super().on_trial_result(tune_controller, trial, report)

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        if super().on_trial_result(tune_controller, trial, result) == self.STOP:
            (self._flags / trial.config["trial"]).touch()
        return self.CONTINUE
