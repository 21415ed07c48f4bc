"""Run the newest checkpoint's deterministic policy, and print its return."""

from __future__ import annotations

import argparse
from pathlib import Path

from torchrl_ext.training.sources import parse_override


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run_dir", type=Path)
    parser.add_argument(
        "overrides", nargs="*", metavar="key=value", help="such as eval.episodes=100"
    )
    parser.add_argument(
        "--video", type=Path, metavar="FILE", help="save an episode as .gif or .mp4"
    )


def run(options: argparse.Namespace) -> None:
    from torchrl_ext.training.recording import describe
    from torchrl_ext.training.trained import TrainedRun

    # The run may have been trained on a device that this machine lacks.
    overrides = {"device": "auto", **dict(map(parse_override, options.overrides))}
    trained = TrainedRun(options.run_dir, overrides.items())
    if options.video is not None:
        trained.film(options.video)
        print(f"Wrote {options.video}")
    print(describe(trained.evaluate()))
