"""Trains each preset on seeds that it was not tuned on, and tables and draws what it reaches.

Runs that are already finished in the folder are not run again.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
from pathlib import Path

from torchrl_ext.cluster.sweep_dir import Reports
from torchrl_ext.training.reporting import plot
from torchrl_ext.training.tables import read_rows

SEEDS = (21, 22, 23)
PRESETS = {
    **{f"ppo/{n}": SEEDS for n in ("cartpole", "pendulum", "halfcheetah", "hopper", "walker2d")},
    **dict.fromkeys(("dqn/cartpole", "sac/pendulum", "td3/pendulum"), SEEDS),
    "sac/halfcheetah": SEEDS[:1],
}


def result(preset, seed, folder):
    run_dir = folder / f"{preset.replace('/', '-')}-{seed}"
    if not (run_dir / "summary.json").exists():
        words = [preset, f"seed={seed}", "device=cpu", f"run_dir={run_dir}"]
        command = [sys.executable, "-m", "torchrl_ext", "train", *words]
        environment = {**os.environ, "OMP_NUM_THREADS": "1"}
        subprocess.run(command, env=environment, stdout=subprocess.DEVNULL, check=True)
    return json.loads((run_dir / "summary.json").read_text()), read_rows(run_dir / "metrics.csv")


def draw(axes, preset, runs):
    for summary, rows in runs:
        reports = Reports(summary["frames"]).add_all(rows)
        axes.plot([r["frames"] / 1000 for r in reports], [r["episode_return"] for r in reports])
    axes.set(title=preset, xlabel="thousand frames")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--presets", default="", help="a pattern that their names must contain")
    parser.add_argument("--out", type=Path, default=Path("returns.png"))
    options = parser.parse_args()
    chosen = [preset for preset in PRESETS if re.search(options.presets, preset)]
    with plot(options.out, -(-len(chosen) // 3), 3, (11, 7.5)) as grid:
        for axes, preset in zip(grid, chosen, strict=False):
            runs = [result(preset, seed, options.folder) for seed in PRESETS[preset]]
            returns = [summary["eval_return"] for summary, _ in runs]
            seconds = statistics.median(float(rows[-1]["seconds"]) for _, rows in runs)
            each = ", ".join(f"{value:,.0f}" for value in returns)
            print(f"| `{preset}` | {statistics.median(returns):,.0f} | {each} | {seconds:.0f} s |")
            draw(axes, preset, runs)


if __name__ == "__main__":
    main()
