"""Steady-state frames per second, ours beside each peer's, measured in turn in one run."""

import argparse
import json
import logging
import os
import platform
import re
import statistics
import time
import warnings
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

ROUNDS, SECONDS = 15, 0.15
PACKAGES = ("torch", "torchrl", "gymnasium", "stable-baselines3", "rsl-rl-lib", "jax")


def confine(threads):
    """Hold this process and its children to some cores. JAX obeys nothing else."""
    os.environ["OMP_NUM_THREADS"] = str(threads)
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-threads:])


def measure(contenders, synchronize, rounds=ROUNDS, warm_ups=8):
    """The median over some rounds, in each of which every contender has a turn."""
    runs, rates = {}, {}
    for name, set_up in contenders.items():
        try:
            run = set_up()
            for _ in (
                range(warm_ups if name.startswith("ours") else warm_ups // 4)
                if callable(run)
                else ()
            ):
                run()
        except Exception as error:
            if name.startswith("ours"):
                raise
            print(f"  {name} is left out: {type(error).__name__}: {str(error).splitlines()[0]}")
            continue
        rates[name] = [] if callable(run) else [run]
        runs.update({name: run} if callable(run) else {})
    for _ in range(rounds):
        for name, run in runs.items():
            frames, start = 0, time.perf_counter()
            while time.perf_counter() - start < SECONDS:
                frames += run()
                synchronize()
            rates[name].append(frames / (time.perf_counter() - start))
    return {name: round(statistics.median(values)) for name, values in rates.items()}


def draw(results, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 1.45 * -(-len(results) // 2) + 0.5), layout="constrained")
    grid = figure.subplots(-(-len(results) // 2), 2, squeeze=False)
    for axes, (title, rates) in zip(grid.T.flat, results.items(), strict=False):
        colours = ["#d1495b" if name.startswith("ours") else "#8d99ae" for name in rates]
        bars = axes.barh(list(rates), list(rates.values()), color=colours)
        axes.bar_label(bars, [f"{rate:,}" for rate in rates.values()], padding=3, fontsize=8)
        axes.set(xticks=[], xlim=(0, 1.2 * max(rates.values())))
        axes.set_title(title, fontsize=10, loc="left")
        axes.tick_params(labelsize=8, length=0)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
        axes.invert_yaxis()
    figure.supxlabel("frames per second", fontsize=9)
    figure.savefig(path, dpi=100)


def installed(package):
    try:
        return version(package)
    except PackageNotFoundError:
        return None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rows", default="", help="a pattern that the rows' titles must contain")
    parser.add_argument("--peers", default="", help="a pattern that the peers' names must contain")
    parser.add_argument("--out", type=Path, help="write this .json, and a chart beside it")
    options = parser.parse_args()
    confine(options.threads)
    if options.device == "cpu":
        os.environ["JAX_PLATFORMS"] = "cpu"
    from rows import ROWS

    from torchrl_ext import resolve_device

    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    device, results = resolve_device(options.device), {}
    for title, row in ROWS.items():
        if re.search(options.rows, title):
            print(title, flush=True)
            chosen = {
                n: c for n, c in row(str(device)).items() if re.search(f"^ours|{options.peers}", n)
            }
            rates = results[title] = measure(chosen, device.synchronize)
            for name, rate in rates.items():
                print(f"  {name:<18}{rate:>12,}   ours is {rates['ours'] / rate:6.2f}x", flush=True)
    if options.out:
        setting = {"device": str(device), "threads": options.threads, "machine": platform.machine()}
        versions = {package: installed(package) for package in PACKAGES}
        report = {**setting, "versions": versions, "frames_per_second": results}
        options.out.write_text(json.dumps(report, indent=2) + "\n")
        draw(results, options.out.with_suffix(".png"))


if __name__ == "__main__":
    main()
