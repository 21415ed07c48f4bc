"""Weak scaling: two ranks on two cores against one rank on one core, with the same work each.

    torchrun --standalone --nproc_per_node 2 benchmarks/scaling.py

The settings take turns, so that a drift in the machine's speed meets all alike. Two learners that
exchange nothing show what the machine allows: its cores may slow each other.
"""

import dataclasses
import os
import statistics
import time
from collections import Counter, defaultdict
from unittest import mock

import launching
import tasks
import torch.distributed as dist

from torchrl_ext.config.loading import load_config
from torchrl_ext.distributed import Ranks, join_ranks
from torchrl_ext.training.learner import Learner
from torchrl_ext.training.signals import StopRequest

ROUNDS, ITERATIONS = 40, 3
WORK = {
    "HalfCheetah": ("ppo/halfcheetah", {}),
    "pendulum, 1024 envs": ("ppo", launching.task_settings(tasks.PENDULUM, 1024)),
}


def turn(learner):
    """Frames per second over some iterations. Without a learner, this rank sleeps meanwhile."""
    dist.barrier()
    frames, start = 0, time.perf_counter()
    for _ in range(ITERATIONS if learner else 0):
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
        turn(learner)
    rates = defaultdict(list)
    for index in range(ROUNDS):
        own = {
            "alone": turn(single if index % ranks.world_size == ranks.rank else None),
            "joined": turn(joined) / ranks.world_size,
            "apart": turn(single),
        }
        dist.all_gather_object(everyones := [None] * ranks.world_size, own)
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


if __name__ == "__main__":
    with join_ranks("cpu") as ranks:
        if ranks.world_size == 1:
            raise SystemExit(__doc__)
        os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[ranks.rank]])
        for title, (preset, settings) in WORK.items():
            settings = {**settings, "fuse": True, "total_frames": 10**9}
            compare(title, load_config(preset, settings.items()), ranks)
