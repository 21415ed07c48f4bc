"""Training from a preset or a config file."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from torchrl_ext.training.sources import load_config

__all__ = ["train"]


def train(
    source: str | os.PathLike[str] = "ppo", overrides: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Train, evaluate, and write the run directory. A `run_dir` that holds this run is resumed.

    Under torchrun every rank calls it.

    Args:
        source: A preset such as "ppo" or "ppo/cartpole", or the path of a YAML file.
        overrides: Config keys, dotted or nested. "model.factory" may be a function.

    Returns:
        What `summary.json` holds.

    Raises:
        ValueError: The config is wrong, or conflicts with the run already in `run_dir`.
    """
    config = load_config(source, (overrides or {}).items())
    from torchrl_ext.training.loop import run  # Only now, because torch is slow to import.

    return run(config)
