"""What tracing and compiling cost at the start, each case in a fresh process."""

import argparse
import tempfile
import time

from measuring.cores import confine
from measuring.processes import call_in_fresh_process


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
    """Seconds from the end of the imports to the end of PPO's first iteration."""
    from measuring import train_loop
    from workloads import training_tasks

    from torchrl_ext import resolve_device
    from torchrl_ext.config.loading import load_config
    from torchrl_ext.distributed import Ranks
    from torchrl_ext.training.learner import Learner
    from torchrl_ext.training.signals import StopRequest

    start = time.perf_counter()
    settings = {
        **train_loop.task_settings(training_tasks.PENDULUM, 64),
        "seed": seed,
        "algo.lr": 1e-4 * (1 + seed),
    }
    config = load_config("ppo", settings.items())
    Learner(config, Ranks(resolve_device("cpu")), None).iterate(StopRequest())
    return time.perf_counter() - start


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    confine(1)
    for title, function in {"First batch": collect, "First PPO iteration": learn}.items():
        with tempfile.TemporaryDirectory() as cache:
            cold = call_in_fresh_process(function, 0, cache=cache)
            warm = call_in_fresh_process(function, 1, cache=cache)
        print(
            f"{title}: {cold:.1f} s cold, {warm:.1f} s from the cache with another seed", flush=True
        )


if __name__ == "__main__":
    main()
