"""Trains each preset on seeds that it was not tuned on, and tables and draws what it reaches.

Runs that are already finished in the folder are not run again.
"""

import argparse
import io
import json
import math
import re
import statistics
from contextlib import redirect_stdout
from pathlib import Path

import torch

from torchrl_ext import train
from torchrl_ext.cluster.sweep_dir import Reports
from torchrl_ext.runs.plots import plot
from torchrl_ext.runs.tables import read_rows

FIRST_SEED = 101  # Tuning has used seeds under 100.
SMALL = ("ppo/cartpole", "dqn/cartpole", "ppo/pendulum", "sac/pendulum", "td3/pendulum")
MUJOCO = {f"ppo/{name.lower()}": f"mujoco:{name}" for name in ("HalfCheetah", "Hopper", "Walker2d")}
SEEDS = {**dict.fromkeys(SMALL, 20), **dict.fromkeys(MUJOCO, 5), "ppo/ant": 3}


def result(preset, seed, folder):
    run_dir = folder / f"{preset.replace('/', '-')}-{seed}"
    if not (run_dir / "summary.json").exists():
        env = {"env.name": MUJOCO[preset]} if preset in MUJOCO else {}
        with redirect_stdout(io.StringIO()):
            train(preset, {**env, "seed": seed, "device": "cpu", "run_dir": run_dir})
    return json.loads((run_dir / "summary.json").read_text()), read_rows(run_dir / "metrics.csv")


def draw(axes, preset, runs):
    for summary, rows in runs:
        reports = Reports(summary["frames"]).add_all(rows)
        frames = [report["frames"] / 1000 for report in reports]
        returns = [report["episode_return"] for report in reports]
        axes.plot(frames, returns, color="C0", alpha=0.5, lw=1)
    axes.set(title=preset, xlabel="thousand frames")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the runs are kept")
    parser.add_argument(
        "--presets", default="", help="a pattern that the presets' names must contain"
    )
    parser.add_argument("--out", type=Path, default=Path("returns.png"), help="the chart")
    options = parser.parse_args()
    torch.set_num_threads(1)
    chosen = [preset for preset in SEEDS if re.search(options.presets, preset)]
    print("| Preset | Seeds | Median | Worst | Best |\n|---|---|---|---|---|")
    with plot(options.out, math.ceil(len(chosen) / 3), 3, (11, 7.5)) as grid:
        for axes, preset in zip(grid, chosen, strict=False):
            seeds = range(FIRST_SEED, FIRST_SEED + SEEDS[preset])
            runs = [result(preset, seed, options.folder) for seed in seeds]
            returns = [summary["eval_return"] for summary, _ in runs]
            spread = " | ".join(f"{f(returns):,.0f}" for f in (statistics.median, min, max))
            print(f"| `{preset}` | {len(runs)} | {spread} |")
            draw(axes, preset, runs)


if __name__ == "__main__":
    main()
