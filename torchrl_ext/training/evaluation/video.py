"""Films an episode of the deterministic policy."""

from __future__ import annotations

import tempfile
from contextlib import closing
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from torch import Tensor
from torchrl.envs import EnvBase

from torchrl_ext.config.run import Config
from torchrl_ext.deployment.trained_run import TrainedRun
from torchrl_ext.devices import CPU, Device
from torchrl_ext.envs.from_config import fewest_envs
from torchrl_ext.envs.unwrapping import innermost
from torchrl_ext.errors import UsageError, require
from torchrl_ext.modules.agent import Agent
from torchrl_ext.runs.files import write_atomically
from torchrl_ext.seeds import EVALUATION, derive_seed
from torchrl_ext.training.evaluation.evaluator import Evaluator

SUFFIXES = (".gif", ".mp4", ".mkv", ".mov", ".avi", ".mpg", ".mpeg", ".wmv", ".webm")
ASKED_TO_RENDER = ("gym", "envpool", "isaaclab", "mjlab")


def record_video(run: TrainedRun, target: Path) -> None:
    """Save one episode, in the format that the suffix names."""
    check_format(target.suffix)
    if not target.parent.is_dir():
        raise UsageError(f"There is no folder {target.parent} for the video.")
    run.refuse_code()
    count, options = camera_settings(run.config)
    with closing(run.env(count, CPU, derive_seed(run.config.seed, EVALUATION), **options)) as env:
        write_atomically(target, film(run.agent(env, CPU), env, run.config, CPU, target.suffix))


def check_format(suffix: str) -> None:
    require("imageio", "video", "A video")
    if suffix.lower() not in SUFFIXES:
        raise UsageError(f"A video's name ends in .gif, .mp4 or the like, not in {suffix!r}.")
    if suffix.lower() != ".gif":
        require("imageio_ffmpeg", "video", f"A {suffix} file")


def camera_settings(config: Config) -> tuple[int, dict[str, Any]]:
    """How many envs to build for a film, and the arguments that make them render."""
    return fewest_envs(config.env), {"rendering": True}


def picture(env: EnvBase) -> np.ndarray:
    """Of the first env, as bytes of shape [height, width, ...]."""
    try:
        drawn = getattr(innermost(env), "render", lambda: None)()
    except gymnasium.error.DependencyNotInstalled as error:
        raise UsageError(f"This env cannot be drawn: {error}") from None
    except NotImplementedError:
        drawn = None
    pixels = np.asarray(drawn.detach().cpu() if isinstance(drawn, Tensor) else drawn)
    if pixels.ndim not in (2, 3, 4):
        raise UsageError(
            "This env draws no picture. For a video, its render() has to return an array of "
            "[height, width, 3], if need be when it is given render_mode='rgb_array'."
        )
    pixels = pixels[0] if pixels.ndim == 4 else pixels
    scale = 255 if pixels.dtype.kind == "f" and pixels.max() <= 1 else 1
    return (pixels * scale).astype(np.uint8)


def film(agent: Agent, env: EnvBase, config: Config, device: Device, suffix: str) -> bytes:
    """The content of a video file."""
    import imageio.v2 as imageio

    base = innermost(env)
    source = next(iter(getattr(base, "simulators", list)()), base)
    fps = getattr(source, "metadata", {}).get("render_fps") or 30
    pace: dict[str, Any] = {"duration": 1000 / fps} if suffix.lower() == ".gif" else {"fps": fps}
    with (
        closing(Evaluator(agent, env, config, device, steps=1)) as evaluator,
        tempfile.TemporaryDirectory() as folder,
    ):
        first = picture(env)  # Before there is a file to leave half written.
        with imageio.get_writer(path := Path(folder, f"video{suffix}"), **pace) as writer:
            (_,), (length,) = evaluator.play(0, 1, lambda: writer.append_data(picture(env)))
            if length == 1:
                writer.append_data(first)
        return path.read_bytes()
