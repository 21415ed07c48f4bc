"""Weak scaling: two ranks on two cores against one rank on one core, with the same work each.

    torchrun --standalone --nproc_per_node 2 benchmarks/rank_scaling.py

The settings run in interleaved rounds, so that a drift in the machine's speed meets all alike. Two
learners that exchange nothing show what the machine allows: its cores may slow each other.
"""

import argparse
import dataclasses
import os
import statistics
import time
from collections import Counter, defaultdict
from unittest import mock

import torch.distributed as dist
from measuring import train_loop
from workloads import training_tasks

from torchrl_ext.config.loading import load_config
from torchrl_ext.distributed import Ranks, join_ranks
from torchrl_ext.training.learner import Learner
from torchrl_ext.training.signals import StopRequest

ROUNDS = 40
ITERATIONS = 3  # Of each setting in a round.
WORK = {
    "HalfCheetah": ("ppo/halfcheetah", {}),
    "pendulum, 1024 envs": ("ppo", train_loop.task_settings(training_tasks.PENDULUM, 1024)),
}


def rate_of(learner):
    """Frames per second over some iterations. Without a learner, this rank sleeps meanwhile."""
    dist.barrier()
    frames, start = 0, time.perf_counter()
    if learner is not None:
        for _ in range(ITERATIONS):
            learner.iterate(StopRequest())
            frames += learner.batch_frames
    rate = frames / (time.perf_counter() - start)
    dist.barrier()
    return rate


def traffic(config, ranks):
    """How many all-reduces of each size one iteration makes, all through gloo and unfused."""
    plain = Ranks(ranks.device, ranks.rank, ranks.world_size)
    learner = Learner(dataclasses.replace(config, fuse=False), plain, None)
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as spy:
        learner.iterate(StopRequest())
    return dict(Counter(call.args[0].nbytes for call in spy.call_args_list))


def compare(title, config, ranks):
    single, joined = Learner(config, Ranks(ranks.device), None), Learner(config, ranks, None)
    for learner in (single, joined):
        rate_of(learner)
    rates = defaultdict(list)
    for index in range(ROUNDS):
        own = {
            "alone": rate_of(single if index % ranks.world_size == ranks.rank else None),
            "joined": rate_of(joined) / ranks.world_size,
            "apart": rate_of(single),
        }
        everyones = [None] * ranks.world_size
        dist.all_gather_object(everyones, own)
        for name in own:
            rates[name].append(sum(each[name] for each in everyones))

    def gain(name):
        ratios = (rate / alone for rate, alone in zip(rates[name], rates["alone"], strict=True))
        low, median, high = statistics.quantiles(ratios)
        return f"{median:.2f}x (quartiles {low:.2f}, {high:.2f})"

    alone, sizes = statistics.median(rates["alone"]), traffic(config, ranks)
    if ranks.rank == 0:
        print(f"{title}: an iteration alone takes {single.batch_frames / alone:.3f} s")
        print(f"  as ranks {gain('joined')}, apart {gain('apart')}")
        print(f"  all-reduces by their bytes: {sizes}", flush=True)


def main():
    layout = argparse.RawDescriptionHelpFormatter
    argparse.ArgumentParser(description=__doc__, formatter_class=layout).parse_args()
    with join_ranks("cpu") as ranks:
        if ranks.world_size == 1:
            raise SystemExit(__doc__)
        os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[ranks.rank]])
        for title, (preset, settings) in WORK.items():
            settings = {**settings, "fuse": True, "total_frames": 10**9}
            compare(title, load_config(preset, settings.items()), ranks)


if __name__ == "__main__":
    main()
