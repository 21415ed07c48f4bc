"""Write the newest checkpoint's policy as a file that runs without this package."""

from __future__ import annotations

import argparse
from pathlib import Path


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run_dir", type=Path)
    parser.add_argument("--onnx", action="store_true", help="write policy.onnx beside policy.pt2")


def run(options: argparse.Namespace) -> None:
    from torchrl_ext.training.export import export_policy
    from torchrl_ext.training.trained import TrainedRun

    for path in export_policy(TrainedRun(options.run_dir), options.onnx):
        print(f"Wrote {path}")
