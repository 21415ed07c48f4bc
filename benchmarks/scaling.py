"""Weak scaling: two ranks on two cores against one rank on one core, with the same work each."""

import os
from functools import partial

import launching
import tasks

WORK = {
    "HalfCheetah": ("ppo/halfcheetah", {}, 30 * 2048),
    "pendulum, 1024 envs": ("ppo", launching.task_settings(tasks.PENDULUM, 1024), 40 * 32768),
}


def rate(preset, settings, frames, ranks):
    cores = sorted(os.sched_getaffinity(0))[:ranks]
    return launching.train(
        preset,
        {**settings, "total_frames": frames * ranks, "device": "cpu", "fuse": True},
        ranks,
        env={**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"},
        preexec_fn=partial(os.sched_setaffinity, 0, cores),
    )["frames_per_second"]


if __name__ == "__main__":
    for title, work in WORK.items():
        one, two = rate(*work, 1), rate(*work, 2)
        print(
            f"{title}: {one:,.0f} frames/s alone, {two:,.0f} on two ranks, {two / one:.2f}x",
            flush=True,
        )
