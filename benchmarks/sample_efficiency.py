"""Compares CrossQ with SAC after the same number of frames: their returns, and their CPU time.

Runs that are already finished in the folder are not run again. An unfinished one starts over.
"""

import argparse
import io
import json
import shutil
import statistics
import time
from contextlib import redirect_stdout
from pathlib import Path

import torch

from torchrl_ext import train

FRAMES = 100_000
SEEDS = (101, 102, 103)  # Tuning has used seeds under 100.
PRESETS = {
    "HalfCheetah": ("sac", "sac/halfcheetah", "crossq"),
    "Hopper": ("sac", "crossq"),
}


def result(preset, task, seed, folder):
    run_dir = folder / f"{preset.replace('/', '-')}-{task}-{seed}"
    path = folder / f"{run_dir.name}.json"
    if not path.exists():
        shutil.rmtree(run_dir, ignore_errors=True)
        settings = {"env.name": f"mujoco:{task}", "seed": seed, "total_frames": FRAMES}
        start = time.process_time()
        with redirect_stdout(io.StringIO()):
            summary = train(preset, {**settings, "device": "cpu", "run_dir": run_dir})
        path.write_text(json.dumps([summary["eval_return"], time.process_time() - start]))
    return json.loads(path.read_text())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the runs are kept")
    parser.add_argument("--presets", nargs="+", help="only these")
    options = parser.parse_args()
    torch.set_num_threads(1)
    cases = [(preset, task) for task, presets in PRESETS.items() for preset in presets]
    if options.presets:
        cases = [(preset, task) for preset, task in cases if preset in options.presets]
    results = {case: [] for case in cases}
    for seed in SEEDS:
        for case, runs in results.items():
            runs.append(result(*case, seed, options.folder))
    print("| Task | Preset | Median | Each seed | CPU seconds |\n|---|---|---|---|---|")
    for (preset, task), runs in results.items():
        returns, seconds = zip(*runs, strict=True)
        each = "; ".join(f"{value:,.0f}" for value in returns)
        print(
            f"| {task} | `{preset}` | {statistics.median(returns):,.0f} | {each} "
            f"| {statistics.median(seconds):,.0f} |"
        )


if __name__ == "__main__":
    main()
