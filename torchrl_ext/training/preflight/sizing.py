"""Tries rising numbers of envs, each in a fresh process, to find how many are worth having."""

from __future__ import annotations

import copy
import json
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle

from torchrl_ext.config.run import Config
from torchrl_ext.errors import RunError, TooLarge, UsageError

TOLERANCE = 0.05
PATIENCE = 3  # Counts in a row that gain less than the tolerance end the search.


class Trial(NamedTuple):
    """A measurement, or the reason why there is none."""

    num_envs: int
    frames_per_second: float = 0.0
    peak_bytes: int = 0
    failure: str | None = None


def search(
    config: Config, least: int, most: int, seconds: float, timeout: float
) -> Iterator[Trial]:
    """Double the count until it stops paying, fails, or passes `most`."""
    count, best, idle = least, 0.0, 0
    while count <= most and idle < PATIENCE:
        trial = _try(config, count, seconds, timeout)
        yield trial
        if trial.failure and best:
            return
        idle = 0 if trial.frames_per_second > best * (1 + TOLERANCE) else idle + 1
        count, best = 2 * count, max(best, trial.frames_per_second)


def recommend(trials: list[Trial]) -> Trial:
    """The smallest count within the tolerance of the best."""
    if not (best := max(trial.frames_per_second for trial in trials)):
        raise RunError(f"No count of envs ran. The first failed with: {trials[0].failure}")
    return next(t for t in trials if t.frames_per_second >= best * (1 - TOLERANCE))


def _try(base: Config, count: int, seconds: float, timeout: float) -> Trial:
    config = copy.deepcopy(base)
    config.env.num_envs, config.total_frames = count, 1 << 50
    config.env.num_workers = min(config.env.num_workers, count)
    try:
        config.algo.check(count, config.rollout_steps, config.model)
    except UsageError as error:
        return Trial(count, failure=str(error))
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "result.json")
        command = [sys.executable, "-m", __name__, str(result), str(seconds)]
        try:
            done = subprocess.run(
                command, input=cloudpickle.dumps(config), capture_output=True, timeout=timeout
            )
        except subprocess.TimeoutExpired:
            return Trial(count, failure=f"it took over {timeout:g} s")
        if result.exists():
            reply = json.loads(result.read_text())
            if mistake := reply.pop("mistake", None):
                raise UsageError(mistake)
            return Trial(count, **reply)
    if done.returncode == -signal.SIGKILL:
        return Trial(count, failure="killed, probably for lack of memory")
    lines = done.stderr.decode(errors="replace").strip().splitlines()
    return Trial(count, failure=lines[-1] if lines else f"exit status {done.returncode}")


def _measure(config: Config, seconds: float) -> dict[str, Any]:
    import torch

    from torchrl_ext.algorithms import algorithm_class
    from torchrl_ext.distributed import join_ranks
    from torchrl_ext.training.learner import Learner
    from torchrl_ext.training.signals import StopRequest

    if not algorithm_class(config.algo).collects:
        return {"mistake": f"{config.algo.name} steps no envs, so there is no count to find."}
    try:
        with join_ranks(config.device) as ranks, closing(Learner(config, ranks)) as learner:
            while not learner.iterate(StopRequest())[0]["updates"]:
                pass
            learner.iterate(StopRequest())  # Resets and rarer branches are traced early on.
            frames, start = learner.frames, time.perf_counter()
            while time.perf_counter() - start < seconds:
                learner.iterate(StopRequest())
            rate = (learner.frames - frames) / (time.perf_counter() - start)
            return {"frames_per_second": rate, "peak_bytes": ranks.device.peak_memory()}
    except (torch.OutOfMemoryError, MemoryError, TooLarge):
        return {"failure": "out of memory"}
    except UsageError as error:
        return {"mistake": str(error)}


if __name__ == "__main__":
    with suppress(OSError):  # If memory runs out, Linux is to end this process and no other.
        Path("/proc/self/oom_score_adj").write_text("1000")
    outcome = _measure(pickle.load(sys.stdin.buffer), float(sys.argv[2]))
    Path(sys.argv[1]).write_text(json.dumps(outcome))
