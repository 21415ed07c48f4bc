"""Weak scaling: two ranks on two cores against one rank on one core, with the same work each.

Two runs that exchange nothing show what the machine allows: its cores may slow each other.
With --traffic, under torchrun, it counts the collectives and bytes of one iteration instead.
"""

import os
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import launching
import tasks

WORK = {
    "HalfCheetah": ("ppo/halfcheetah", {}, 30 * 2048),
    "pendulum, 1024 envs": ("ppo", launching.task_settings(tasks.PENDULUM, 1024), 40 * 32768),
}


def rate(preset, settings, frames, ranks, first_core=0):
    cores = sorted(os.sched_getaffinity(0))[first_core : first_core + ranks]
    return launching.train(
        preset,
        {**settings, "total_frames": frames * ranks, "device": "cpu", "fuse": True},
        ranks,
        env={**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"},
        preexec_fn=partial(os.sched_setaffinity, 0, cores),
    )["frames_per_second"]


def traffic():
    from torchrl_ext.distributed import join_ranks
    from torchrl_ext.training.learner import Learner
    from torchrl_ext.training.signals import StopRequest
    from torchrl_ext.training.sources import load_config

    with join_ranks("cpu") as ranks:
        for title, (preset, settings, _) in WORK.items():
            learner = Learner(load_config(preset, settings.items()), ranks, None)
            learner.iterate(StopRequest())
            with mock.patch.object(ranks, "_all_reduce", wraps=ranks._all_reduce) as spy:
                learner.iterate(StopRequest())
            if ranks.rank == 0:
                print(
                    title, "{bytes: count}:", Counter(c.args[0].nbytes for c in spy.call_args_list)
                )


if __name__ == "__main__" and "--traffic" in sys.argv:
    traffic()
elif __name__ == "__main__":
    for title, work in WORK.items():
        one, two = rate(*work, 1), rate(*work, 2)
        with ThreadPoolExecutor(2) as pool:
            apart = sum(pool.map(partial(rate, *work, 1), (0, 1)))
        print(
            f"{title}: {one:,.0f} frames/s alone, {two / one:.2f}x on two ranks, "
            f"{apart / one:.2f}x in two separate runs",
            flush=True,
        )
