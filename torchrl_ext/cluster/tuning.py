"""Runs a sweep. All that resuming needs lies in its folder, so Tune's own files are thrown away."""

from __future__ import annotations

import signal
from contextlib import closing
from typing import Any

from torchrl_ext.cluster.connection import connected
from torchrl_ext.cluster.sweep_dir import SweepDir
from torchrl_ext.config.sweep import Sweep
from torchrl_ext.envs.registry import check_workers
from torchrl_ext.errors import RunError
from torchrl_ext.training.signals import Interrupted


def run(sweep: Sweep) -> list[dict[str, Any]]:
    for _, _, config in sweep.trials:
        check_workers(config.env.name, config.env.kwargs, config.env.num_envs, config.ray.helpers)
    with closing(SweepDir(sweep)) as folder:
        due = [t for t in sweep.trials if folder.outcome(t)["status"] in ("unfinished", "failed")]
        print(f"Running {len(due)} of {len(sweep.trials)} trials, in {folder.path}", flush=True)
        stop = 0
        if due:
            with connected(due[0].config.ray.address) as embedded:
                from torchrl_ext.cluster import trials  # It imports Ray.

                stop = trials.run(sweep, due, folder, embedded)
        ranked = folder.conclude()
    if any(outcome["status"] == "unfinished" for outcome in ranked):
        message = f"The sweep is unfinished. To resume, run it with run_dir: {folder.path}"
        raise Interrupted(stop or signal.SIGINT, message)
    if ranked[0]["status"] == "failed":
        raise RunError(f"Every trial failed. The first: {ranked[0]['error']}")
    return ranked
