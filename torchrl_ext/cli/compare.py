"""Tabulate and plot runs, grouped by their settings, with the spread over seeds."""

from __future__ import annotations

import argparse
from pathlib import Path

from torchrl_ext.console import print_table
from torchrl_ext.errors import UsageError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="or a folder of runs")
    parser.add_argument(
        "--metric",
        action="append",
        help="a column of metrics.csv or evaluations.csv; episode_return by default; may repeat",
    )
    parser.add_argument(
        "--plot", type=Path, default=Path("compare.png"), metavar="FILE.png", help="the chart"
    )


def run(options: argparse.Namespace) -> None:
    from torchrl_ext.runs import comparison

    if not options.plot.parent.is_dir():
        raise UsageError(f"There is no folder {options.plot.parent} for the plot.")
    groups = comparison.group(comparison.read_runs(options.runs))
    metrics = options.metric or ["episode_return"]
    for table in [comparison.tabulate(groups, metric) for metric in metrics]:
        print_table(table)
    comparison.draw(groups, metrics, options.plot)
    print(f"The plot is {options.plot}")
