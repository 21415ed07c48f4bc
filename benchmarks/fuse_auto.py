"""Whole cold runs with fuse="auto", over the better of True and False. Each has a fresh process."""

import argparse
import contextlib
import io
import tempfile
import time

from measuring.cores import confine
from measuring.processes import call_in_fresh_process

# For each number of envs and of extra pairs of ops, the lengths of a run in steps of each env.
COLLECTIONS = {
    (16, 0): (128, 512, 2048, 8192),
    (16, 150): (128, 512, 2048),
    (4096, 0): (128, 512, 2048),
}
# For each preset, the lengths of a run in frames.
TRAININGS = {
    "ppo": (4096, 20_000, 100_000),
    "sac": (1500, 4000),
}


def collect(num_envs, extra_ops, steps, fuse):
    """Seconds from the end of the imports. Each step runs `extra_ops` more pairs of ops."""
    import workloads

    from torchrl_ext import SyncDataCollector

    class Busy(workloads.Pendulum):
        def _step(self, tensordict):
            for _ in range(extra_ops):
                self.state = (self.state * 0.999).sin()
            return super()._step(tensordict)

    start = time.perf_counter()
    env = workloads.with_episode_stats(Busy(num_envs, "cpu"), 200)
    options = {"frames_per_batch": 64 * num_envs, "total_frames": steps * num_envs, "fuse": fuse}
    for _ in SyncDataCollector(env, workloads.continuous_policy(), **options):
        pass
    return time.perf_counter() - start


def train(preset, frames, fuse):
    import matplotlib.figure  # noqa: F401
    import torchrl.collectors  # noqa: F401

    from torchrl_ext.cli import main

    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        settings = ["env.name=torch:Pendulum", f"total_frames={frames}", f"fuse={fuse}".lower()]
        start = time.perf_counter()
        main(["train", preset, *settings, f"run_dir={folder}/run"])
        return time.perf_counter() - start


def cold_seconds(function, *arguments):
    with tempfile.TemporaryDirectory() as cache:
        return call_in_fresh_process(function, *arguments, cache=cache)


def compare(title, function, arguments, rounds):
    seconds = {"auto": [], True: [], False: []}
    for _ in range(rounds):
        for fuse in seconds:
            seconds[fuse].append(cold_seconds(function, *arguments, fuse))
    auto, true, false = map(min, seconds.values())
    print(
        f"{title}: auto {auto:.2f} s, True {true:.2f} s, False {false:.2f} s, "
        f"ratio {auto / min(true, false):.2f}",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--rounds", type=int, default=2, help="how often each run is timed; the fastest counts"
    )
    options = parser.parse_args()
    confine(1)
    for (num_envs, extra_ops), lengths in COLLECTIONS.items():
        for steps in lengths:
            title = f"collect from {num_envs} envs, {2 * extra_ops} more ops, {steps} steps"
            compare(title, collect, (num_envs, extra_ops, steps), options.rounds)
    for preset, lengths in TRAININGS.items():
        for frames in lengths:
            compare(f"train {preset}, {frames} frames", train, (preset, frames), options.rounds)


if __name__ == "__main__":
    main()
