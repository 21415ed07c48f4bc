"""Run a checkpoint's deterministic policy, and print its return."""

from __future__ import annotations

import argparse
from pathlib import Path

from torchrl_ext.cli.train import add_trust
from torchrl_ext.config.loading import parse_override


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "run_dir", type=Path, help="a run, for its newest checkpoint, or one of those"
    )
    parser.add_argument(
        "overrides", nargs="*", metavar="key=value", help="such as eval.episodes=100"
    )
    parser.add_argument(
        "--video", type=Path, metavar="FILE", help="save an episode as .gif or .mp4"
    )
    parser.add_argument(
        "--record", metavar="LOG", help="save the episodes as a new FILE.npz or minari:DATASET_ID"
    )
    add_trust(parser)


def run(options: argparse.Namespace) -> None:
    from torchrl_ext.deployment.trained_run import TrainedRun
    from torchrl_ext.training.evaluation.saved_runs import evaluate_run, record_video
    from torchrl_ext.training.writer import describe

    # The run may have been trained on a device that this machine lacks.
    overrides = {"device": "auto", **dict(map(parse_override, options.overrides))}
    trained = TrainedRun(options.run_dir, overrides.items(), options.trust)
    if options.video is not None:
        record_video(trained, options.video)
        print(f"Wrote {options.video}")
    result = evaluate_run(trained, options.record)
    if options.record is not None:
        episodes, steps = result["recorded_episodes"], result["recorded_steps"]
        print(f"Wrote {options.record}: {episodes:,} episodes, {steps:,} steps")
    print(describe(result))
