"""Write a checkpoint's policy as a file that runs without this package."""

from __future__ import annotations

import argparse
from pathlib import Path

from torchrl_ext.cli.train import add_trust
from torchrl_ext.config.loading import parse_override


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "run_dir", type=Path, help="a run, for its newest checkpoint, or one of those"
    )
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="such as model.factory")
    parser.add_argument("--onnx", action="store_true", help="write policy.onnx beside policy.pt2")
    add_trust(parser)


def run(options: argparse.Namespace) -> None:
    from torchrl_ext.deployment.export import export_policy
    from torchrl_ext.deployment.trained_run import TrainedRun

    trained = TrainedRun(options.run_dir, map(parse_override, options.overrides), options.trust)
    for path in export_policy(trained, options.onnx):
        print(f"Wrote {path}")
