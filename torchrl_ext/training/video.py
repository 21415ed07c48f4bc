"""Films an episode of a trained policy."""

from __future__ import annotations

from pathlib import Path

from torchrl_ext.devices import CPU
from torchrl_ext.envs.registry import split_name
from torchrl_ext.errors import UsageError, require
from torchrl_ext.training.envs import build_env
from torchrl_ext.training.evaluation import evaluate
from torchrl_ext.training.seeds import EVALUATION, derive_seed
from torchrl_ext.training.trained import TrainedRun


def record_video(run: TrainedRun, target: Path) -> None:
    """Save one episode of the deterministic policy, in the format that the suffix names."""
    if split_name(run.config.env.name)[0] != "gym":
        raise UsageError("Only gym: envs can be filmed.")
    require("imageio", "video", "--video")
    if target.suffix.lower() != ".gif":
        require("imageio_ffmpeg", "video", f"A {target.suffix or 'video'} file")
    if not target.parent.is_dir():
        raise UsageError(f"There is no folder {target.parent} for the video.")
    import gymnasium
    import imageio.v2 as imageio

    seed = derive_seed(run.config.seed, EVALUATION)
    env = build_env(run.config, 1, CPU, seed, render_mode="rgb_array")
    simulator = env.envs[0]
    fps = simulator.metadata.get("render_fps", 30)
    pace = {"duration": 1000 / fps} if target.suffix.lower() == ".gif" else {"fps": fps}
    try:
        with imageio.get_writer(target, **pace) as writer:
            evaluate(
                run.agent(env, CPU),
                env,
                run.config,
                CPU,
                seed,
                lambda: writer.append_data(simulator.render()),
            )
    except gymnasium.error.DependencyNotInstalled as error:
        raise UsageError(f"This env cannot be drawn: {error}") from None
