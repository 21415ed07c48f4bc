"""Run a sweep on Ray Tune, or resume one."""

from __future__ import annotations

import argparse
from pathlib import Path

from torchrl_ext.api import tune


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("sweep", type=Path, metavar="SWEEP.yaml", help="its base and its space")


def run(options: argparse.Namespace) -> None:
    tune(options.sweep)
