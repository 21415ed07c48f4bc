"""Whole cold runs with fuse="auto", over the better of True and False. Each has a fresh process."""

import argparse
import contextlib
import io
import tempfile
import time

from speed import confine
from startup import fresh

# For each kind of step, the lengths of a run: steps of each env, or frames for a trainer.
GRID = {
    "collect(16, 0": (128, 512, 2048, 8192),
    "collect(16, 150": (128, 512, 2048),
    "collect(4096, 0": (128, 512, 2048),
    "train('ppo'": (4096, 20_000, 100_000),
    "train('sac'": (1500, 4000),
}


def collect(num_envs, extra_ops, steps, fuse):
    """Seconds from the end of the imports. The env runs so many pairs of further ops."""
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


def cold(call):
    with tempfile.TemporaryDirectory() as cache:
        return fresh(call, cache, "auto")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2, help="the quickest of so many counts")
    options = parser.parse_args()
    confine(1)
    for kind, lengths in GRID.items():
        for length in lengths:
            calls = [f"{kind}, {length}, {fuse!r})" for fuse in ("auto", True, False)]
            rounds = [list(map(cold, calls)) for _ in range(options.rounds)]
            auto, true, false = map(min, zip(*rounds, strict=True))
            print(
                f"{kind}, {length}): auto {auto:.2f} s, True {true:.2f} s, False {false:.2f} s, "
                f"ratio {auto / min(true, false):.2f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
