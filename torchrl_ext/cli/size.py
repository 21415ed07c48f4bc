"""Try rising numbers of envs, and recommend one."""

from __future__ import annotations

import argparse
from pathlib import Path

from torchrl_ext.cli import train
from torchrl_ext.errors import UsageError
from torchrl_ext.training.preflight import sizing


def configure(parser: argparse.ArgumentParser) -> None:
    train.add_words(parser)
    parser.add_argument("--min-envs", type=int, help="by default a quarter of env.num_envs")
    parser.add_argument("--max-envs", type=int, default=1 << 20, help="the most to try")
    parser.add_argument("--seconds", type=float, default=3, help="to measure each count for")
    parser.add_argument("--timeout", type=float, default=600, help="seconds for each count")
    parser.add_argument(
        "--plot", type=Path, default=Path("size.png"), metavar="FILE.png", help="the chart"
    )


def run(options: argparse.Namespace) -> None:
    config = train.read_words(options.words, options.trust)
    least = max(1, config.env.num_envs // 4) if options.min_envs is None else options.min_envs
    if not (1 <= least <= options.max_envs and 0 < options.seconds < options.timeout < 1e6):
        raise UsageError("It needs 1 <= --min-envs <= --max-envs and 0 < --seconds < --timeout.")
    if not options.plot.parent.is_dir():
        raise UsageError(f"There is no folder {options.plot.parent} for the plot.")
    print(f"{'envs':>8} {'frames/s':>12} {'peak MiB':>10}", flush=True)
    trials = []
    for trial in sizing.search(config, least, options.max_envs, options.seconds, options.timeout):
        trials.append(trial)
        figures = f"{trial.frames_per_second:>12,.0f} {trial.peak_bytes / 2**20:>10,.0f}"
        print(f"{trial.num_envs:>8} {trial.failure or figures}", flush=True)
    chosen = sizing.recommend(trials)
    _draw([trial for trial in trials if not trial.failure], chosen, options.plot)
    print(
        f"Use env.num_envs={chosen.num_envs}, the fewest within {sizing.TOLERANCE:.0%} of the "
        f"best rate. The plot is {options.plot}"
    )


def _draw(trials: list[sizing.Trial], chosen: sizing.Trial, path: Path) -> None:
    from torchrl_ext.runs.plots import plot

    with plot(path, 1, 2) as (speed, memory):
        counts = [trial.num_envs for trial in trials]
        for axes, title, values in (
            (speed, "frames per second", [trial.frames_per_second for trial in trials]),
            (memory, "peak memory, MiB", [trial.peak_bytes / 2**20 for trial in trials]),
        ):
            axes.plot(counts, values, marker="o")
            axes.axvline(chosen.num_envs, color="grey", linestyle="--")
            axes.set_xscale("log", base=2)
            axes.set(title=title, xlabel="envs", ylim=(0, 1.1 * max(values)))
