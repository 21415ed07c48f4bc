"""Starts runs and sweeps, in this process or on Ray.

torch and Ray are imported only once the config has been checked, as both take seconds to load.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from torchrl_ext.config.loading import load_config
from torchrl_ext.config.run import Config
from torchrl_ext.config.sweep import load_sweep
from torchrl_ext.errors import UsageError


def train(
    source: str | os.PathLike[str] = "ppo", overrides: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Train, evaluate, and write the run directory. A `run_dir` that holds this run is resumed.

    Under torchrun every rank calls it. With "ray.learners", one process does.

    Args:
        source: A preset such as "ppo" or "ppo/cartpole", or the path of a YAML file.
        overrides: Config keys, dotted or nested. "model.factory" may be a function.

    Returns:
        What `summary.json` holds.

    Raises:
        UsageError: The config is wrong, or conflicts with the run already in `run_dir`.
        RunError: The run cannot go on.
    """
    return launch(load_config(source, (overrides or {}).items()))


def tune(sweep: str | os.PathLike[str] | Mapping[str, Any]) -> list[dict[str, Any]]:
    """Run a sweep on Ray Tune. A `run_dir` that holds this sweep is resumed.

    Args:
        sweep: The path of a sweep's YAML file, or the same keys as a mapping.

    Returns:
        The trials, best first. Each has "trial", "status", "eval_return", "episode_return",
        "frames", "error", "run_dir", and under "settings" its values from the space.

    Raises:
        UsageError: The sweep is wrong, or conflicts with the one already in `run_dir`.
        RunError: The cluster cannot hold a trial, or every trial failed.
    """
    plan = load_sweep(sweep)
    from torchrl_ext.cluster import tuning

    return tuning.run(plan)


def launch(config: Config) -> dict[str, Any]:
    """`train`, for a config that has been loaded already."""
    if not config.ray.learners:
        if config.ray.helpers:
            raise UsageError("ray.helpers needs ray.learners. Without Ray, set env.num_workers.")
        from torchrl_ext.training import loop

        return loop.run(config)
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise UsageError("ray.learners starts the ranks itself. Run it without torchrun.")
    from torchrl_ext.cluster import driver

    return driver.run(config)
