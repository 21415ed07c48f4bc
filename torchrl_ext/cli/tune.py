"""Run a sweep on Ray Tune, or resume one."""

from __future__ import annotations

import argparse
from pathlib import Path

from torchrl_ext.api import tune
from torchrl_ext.cli.train import add_trust


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("sweep", type=Path, metavar="SWEEP.yaml", help="its base and its space")
    add_trust(parser)


def run(options: argparse.Namespace) -> None:
    tune(options.sweep, trust=options.trust)
