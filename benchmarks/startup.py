"""What tracing and compiling cost at the start, each case in a fresh process."""

import os
import subprocess
import sys
import tempfile
import time

from speed import confine


def collect(seed):
    """Seconds from the end of the imports to the first batch."""
    import torch
    import torchrl.collectors  # noqa: F401
    import workloads

    from torchrl_ext import SyncDataCollector

    start = time.perf_counter()
    torch.manual_seed(seed)
    env, policy = workloads.cartpole(16), workloads.discrete_policy()
    for _ in SyncDataCollector(env, policy, frames_per_batch=1024, total_frames=1024, fuse=True):
        pass
    return time.perf_counter() - start


def learn(seed):
    """The same for the first iteration of PPO."""
    import launching
    import tasks

    from torchrl_ext import resolve_device
    from torchrl_ext.config.loading import load_config
    from torchrl_ext.distributed import Ranks
    from torchrl_ext.training.learner import Learner
    from torchrl_ext.training.signals import StopRequest

    start = time.perf_counter()
    settings = {
        **launching.task_settings(tasks.PENDULUM, 64),
        "seed": seed,
        "algo.lr": 1e-4 * (1 + seed),
    }
    Learner(load_config("ppo", settings.items()), Ranks(resolve_device("cpu")), None).iterate(
        StopRequest()
    )
    return time.perf_counter() - start


def fresh(call, cache, module="startup"):
    command = [sys.executable, "-c", f"import {module}; print({module}.{call})"]
    environment = {**os.environ, "TORCHRL_EXT_CACHE": cache}
    options = {"cwd": os.path.dirname(__file__), "env": environment, "stderr": subprocess.DEVNULL}
    return float(subprocess.check_output(command, **options))


def main():
    confine(1)
    for title, call in (
        ("First batch", "collect({})"),
        ("First PPO iteration", "learn({})"),
    ):
        with tempfile.TemporaryDirectory() as cache:
            cold, warm = (fresh(call.format(seed), cache) for seed in (0, 1))
        print(
            f"{title}: {cold:.1f} s cold, {warm:.1f} s from the cache with another seed", flush=True
        )


if __name__ == "__main__":
    main()
