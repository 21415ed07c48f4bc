"""Films an episode of the deterministic policy."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from torch import Tensor
from torchrl.envs import EnvBase

from torchrl_ext.envs.adapter import Adapter
from torchrl_ext.envs.unwrapping import innermost
from torchrl_ext.errors import UsageError, require
from torchrl_ext.training.evaluation.evaluator import Evaluator

SUFFIXES = (".gif", ".mp4", ".mkv", ".mov", ".avi", ".mpg", ".mpeg", ".wmv", ".webm")


def check_format(suffix: str) -> None:
    require("imageio", "video", "A video")
    if suffix.lower() not in SUFFIXES:
        raise UsageError(f"A video's name ends in .gif, .mp4 or the like, not in {suffix!r}.")
    if suffix.lower() != ".gif":
        require("imageio_ffmpeg", "video", f"A {suffix} file")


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


def film(
    player: Evaluator, env: EnvBase, suffix: str, after_step: Callable[[], None] = lambda: None
) -> bytes:
    """The content of a video file. It closes the evaluator, which takes one step at a time."""
    import imageio.v2 as imageio

    base = innermost(env)
    metadata = (
        base.render_metadata() if isinstance(base, Adapter) else getattr(base, "metadata", {})
    )
    fps = metadata.get("render_fps") or 30
    pace: dict[str, Any] = {"duration": 1000 / fps} if suffix.lower() == ".gif" else {"fps": fps}
    with closing(player), tempfile.TemporaryDirectory() as folder:
        first = picture(env)  # Before there is a file to leave half written.
        path = Path(folder, f"video{suffix}")
        with imageio.get_writer(path, **pace) as writer:

            def add_picture() -> None:
                after_step()
                writer.append_data(picture(env))

            length = player.play(0, 1, add_picture)[1]
            if length == 1:
                writer.append_data(first)
        return path.read_bytes()
