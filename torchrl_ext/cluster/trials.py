"""A sweep's trials on Ray Tune. Each is a driver, with its learners in its placement group."""

from __future__ import annotations

import logging
import os
import signal
import tempfile
from contextlib import ExitStack, closing, redirect_stdout, suppress
from pathlib import Path
from typing import Any

import ray
from ray import tune

from torchrl_ext.cluster import driver, placement
from torchrl_ext.cluster.actors import Origin
from torchrl_ext.cluster.asha import Asha
from torchrl_ext.cluster.connection import variables
from torchrl_ext.cluster.sweep_dir import Reports, SweepDir
from torchrl_ext.config.sweep import Sweep, Trial
from torchrl_ext.training.events import Iterated
from torchrl_ext.training.signals import Interrupted, StopRequest
from torchrl_ext.training.writer import RunWriter

HALT = "halt"  # The flag that stops every trial. Each also has one of its own name.
_SETTINGS = {
    "RAY_AIR_NEW_OUTPUT": "0",  # The new output names the temporary folder at any verbosity.
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",  # The last step brings no report.
    "TUNE_WARN_THRESHOLD_S": "1000",
}


class Run(tune.Trainable):
    """A step lasts until the run's next report. A trial that is stopped saves first."""

    def setup(self, config: dict[str, Any]) -> None:
        self._settings, bundle, origin = ray.get(config["plans"])[config["trial"]]
        origin.adopt()
        self._stack, self._request = ExitStack(), StopRequest()
        self._stack.enter_context(redirect_stdout(self._stack.enter_context(open(os.devnull, "w"))))  # noqa: SIM115
        writer = self._stack.enter_context(closing(RunWriter(self._settings)))
        where = placement.Placement(ray.util.get_current_placement_group(), 1, bundle)
        self._events = driver.supervise(
            self._settings, writer, writer.open(), where, origin, self._request
        )
        self._reports = Reports(self._settings.total_frames)
        self._reports.add_all(writer.dir.metrics.rows())
        self._halt, self._stop = (Path(config["flags"], name) for name in (HALT, config["trial"]))

    def step(self) -> dict[str, Any]:
        try:
            for event in self._events:
                if self._halt.exists() or self._stop.exists():
                    self._request.number = signal.SIGTERM
                report = self._reports.add(event.row) if isinstance(event, Iterated) else None
                if report and report["percent"] < 100:
                    return report
        except Interrupted:
            return {"done": True, "stopped": self._stop.exists()}
        return {"done": True}

    def cleanup(self) -> None:
        self._request.number = signal.SIGTERM
        with self._stack, suppress(Interrupted):
            if self.iteration:
                for _ in self._events:
                    pass
        # All is saved. Ray sends SIGTERM while this process exits, and its own handler would raise
        # inside whichever finalizer is running, which prints a traceback.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


class Watcher(tune.Callback):
    """Tune pickles its callbacks. Ours hold locks, and nothing that it has to keep."""

    def __getstate__(self) -> dict[str, Any]:
        return {}


class Notes(Watcher):
    """Writes down and prints what becomes of each trial."""

    def __init__(self, folder: SweepDir, due: list[Trial]) -> None:
        self._folder, self._due = folder, {trial.name: trial for trial in due}

    def on_trial_complete(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        ours = self._due[trial.config["trial"]]
        if trial.last_result.get("stopped"):
            self._folder.mark(ours, "stopped")
        self._tell(ours)

    def on_trial_error(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        ours, file = self._due[trial.config["trial"]], trial.error_file
        lines = Path(file).read_text(errors="replace").strip() if file else ""
        self._folder.mark(ours, "failed", lines.splitlines()[-1] if lines else "It died.")
        self._tell(ours)

    def _tell(self, trial: Trial) -> None:
        outcome = self._folder.outcome(trial)
        value = outcome["eval_return" if outcome["status"] == "finished" else "episode_return"]
        detail = outcome["error"] or ("no episode" if value is None else f"return {value:.1f}")
        print(
            f"{trial.name} {outcome['status']} at {outcome['frames']:,} frames: {detail}",
            flush=True,
        )


class Halted(Exception):
    """Ends Tune's loop."""


class Halting(Watcher):
    """After a signal, waits for the running trials to save. Tune would allow them ten seconds."""

    def __init__(self, request: StopRequest, flag: Path) -> None:
        self._request, self._flag = request, flag
        self._awaited: list[Any] = []

    def on_step_begin(self, iteration: int, trials: Any, **info: Any) -> None:
        if not self._request.number:
            return
        if not self._flag.exists():
            self._flag.touch()
            self._awaited = [trial for trial in trials if trial.status == trial.RUNNING]
        if all(trial.is_finished() for trial in self._awaited):
            raise Halted


def run(sweep: Sweep, due: list[Trial], folder: SweepDir, embedded: bool) -> int:
    """Returns the signal that ended the sweep early, or 0."""
    origin = Origin.here(embedded, [trial.config for trial in due])
    plans = {
        name: (config, placement.learner_bundle(config.ray, config.device), origin)
        for name, _, config in due
    }
    needs = {name: [bundle] * config.ray.learners for name, (config, bundle, _) in plans.items()}
    for bundles in {repr(bundles): bundles for bundles in needs.values()}.values():
        with placement.reserved(bundles, due[0].config.ray.timeout, embedded):
            pass  # Tune itself would wait for ever for a trial that cannot fit.
    for trial in due:
        folder.mark(trial, "unfinished")
    # A trial's driver runs on this node, which has the folder.
    here = {f"node:{ray.util.get_node_ip_address()}": 0.001}
    trainable = tune.with_resources(
        Run, lambda config: tune.PlacementGroupFactory([here, *needs[config["trial"]]])
    )
    logger = logging.getLogger("ray.tune")
    with tempfile.TemporaryDirectory() as storage, variables(_SETTINGS), ExitStack() as stack:
        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.CRITICAL)
        request, flags = stack.enter_context(StopRequest()), Path(storage)
        stack.enter_context(suppress(Halted))
        shared = {"plans": ray.put(plans), "flags": storage}
        scheduler = Asha(sweep.trials, folder, flags) if sweep.options.scheduler else None
        tune.Tuner(
            trainable,
            param_space={"trial": tune.grid_search(list(plans)), **shared},
            tune_config=tune.TuneConfig(scheduler=scheduler),
            run_config=tune.RunConfig(
                storage_path=storage,
                verbose=0,
                callbacks=[Notes(folder, due), Halting(request, flags / HALT)],
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
            ),
        ).fit()
    return request.number
