"""Starts runs and sweeps, in this process or on Ray.

torch and Ray are imported only once the config has been checked, as both take seconds to load.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torchrl_ext.config.run import Config
from torchrl_ext.config.sweep import load_sweep
from torchrl_ext.console import forgiving_output
from torchrl_ext.errors import UsageError
from torchrl_ext.runs.launch_config import load_launch

if TYPE_CHECKING:
    import torch

    from torchrl_ext.deployment.trained_policy import TrainedPolicy
    from torchrl_ext.deployment.trained_team import TrainedTeam
    from torchrl_ext.devices import Device
    from torchrl_ext.training.callbacks import Iteration


def train(
    source: str | os.PathLike[str] = "ppo",
    overrides: Mapping[str, Any] | None = None,
    *,
    callbacks: Sequence[Callable[[Iteration], object]] = (),
    trust: bool = False,
) -> dict[str, Any]:
    """Train, evaluate, and write the run directory. A `run_dir` that holds this run is resumed.

    Under torchrun every rank calls it. With "ray.learners", one process does.

    Args:
        source: A preset such as "ppo" or "ppo/cartpole", or the path of a YAML file.
        overrides: Config keys, dotted or nested. "env.name", "algo.name", "model.factory" and the
            "wrappers" in "env.kwargs" may be classes and functions.
        callbacks: Each is called with an `Iteration` after each update, on every rank. Checkpoints
            hold the `state_dict()` of any that has one, for its `load_state_dict`. If one raises,
            the run saves and then raises that error.
        trust: Let a run from elsewhere, to resume or to start from, import the code that it names.

    Returns:
        What `summary.json` holds.

    Raises:
        UsageError: The config is wrong, or conflicts with the run already in `run_dir`.
        RunError: The run cannot go on.

    Examples:
        >>> from torchrl_ext import train
        >>> summary = train("ppo/cartpole", {"total_frames": 2048, "algo": {"lr": 3e-4}})
        >>> summary["frames"]
        2048
    """
    if not isinstance(callbacks, Sequence) or not all(map(callable, callbacks)):
        raise UsageError("callbacks is a list of functions, or of objects that can be called.")
    config = load_launch(source, (overrides or {}).items(), trust)
    config.callbacks = tuple(callbacks)
    return launch(config)


def load_policy(
    source: str | os.PathLike[str],
    device: str | torch.device | Device = "cpu",
    overrides: Mapping[str, Any] | None = None,
    *,
    trust: bool = False,
) -> TrainedPolicy | TrainedTeam:
    """A trained policy, to call with the env's raw observations. No simulator is built.

    Args:
        source: A run directory, for its newest checkpoint, or one checkpoint such as `best.pt`.
        device: Where the policy runs.
        overrides: Config keys, such as a "model.factory" that has moved.
        trust: Let a run from elsewhere import the code that it names.

    Raises:
        UsageError: There is no such run or checkpoint, it is damaged, or it needs `trust`.

    Examples:
        >>> from torchrl_ext import load_policy, train
        >>> summary = train("ppo/pendulum", {"total_frames": 2048, "eval.episodes": 1})
        >>> load_policy(summary["run_dir"])([1.0, 0.0, 0.0]).shape
        (1,)
    """
    from torchrl_ext.deployment.saved_team import is_team
    from torchrl_ext.deployment.trained_policy import TrainedPolicy
    from torchrl_ext.deployment.trained_run import TrainedRun
    from torchrl_ext.deployment.trained_team import TrainedTeam
    from torchrl_ext.devices import resolve_device
    from torchrl_ext.devices.cpu import cpu_by_default
    from torchrl_ext.seeds import keeping_generators

    with keeping_generators(), cpu_by_default():
        run = TrainedRun(Path(source), (overrides or {}).items(), trust)
        handle = resolve_device(device)
        if is_team(run.state):
            return TrainedTeam(run, handle)
        return TrainedPolicy(*run.deployed(handle), run.epsilon(), handle)


@forgiving_output()
def tune(
    sweep: str | os.PathLike[str] | Mapping[str, Any], *, trust: bool = False
) -> list[dict[str, Any]]:
    """Run a sweep on Ray Tune. A `run_dir` that holds this sweep is resumed.

    Args:
        sweep: The path of a sweep's YAML file, or the same keys as a mapping.
        trust: Let a run from elsewhere, which trials start from, import the code that it names.

    Returns:
        The trials, best first. Each has "trial", "status", "eval_return", "episode_return",
        "frames", "error", "run_dir", and under "settings" its values from the space.

    Raises:
        UsageError: The sweep is wrong, or conflicts with the one already in `run_dir`.
        RunError: The cluster cannot hold a trial, or every trial failed.

    Examples:
        >>> from torchrl_ext import tune
        >>> space = {"algo.lr": {"grid": [1e-4, 1e-3]}}
        >>> short = {"total_frames": 512}
        >>> trials = tune({"base": "ppo/cartpole", "overrides": short, "space": space})
        >>> sorted(trial["settings"]["algo.lr"] for trial in trials)
        [0.0001, 0.001]
    """
    plan = load_sweep(sweep, partial(load_launch, trust=trust))
    from torchrl_ext.cluster import tuning

    return tuning.run(plan)


@forgiving_output()
def launch(config: Config) -> dict[str, Any]:
    """`train`, for a config that has been loaded already."""
    if not config.ray.learners:
        if config.ray.helpers:
            raise UsageError("ray.helpers needs ray.learners. Without Ray, set env.num_workers.")
        from torchrl_ext.devices.cpu import cpu_by_default
        from torchrl_ext.training import loop

        with cpu_by_default():
            return loop.run(config)
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise UsageError("ray.learners starts the ranks itself. Run it without torchrun.")
    from torchrl_ext.cluster import driver

    return driver.run(config)
