"""The other runs that a run takes weights from: `init_from`, and a teacher."""

from __future__ import annotations

import warnings
from pathlib import Path
from typing import Any

from torchrl_ext.config import saved, yaml_text
from torchrl_ext.config.run import Config
from torchrl_ext.deployment.trained_run import TrainedRun
from torchrl_ext.envs.state import has_statistics
from torchrl_ext.errors import UsageError


def initial_weights(config: Config) -> tuple[dict[str, Any], dict[str, Any]]:
    """The algorithm's state in `init_from`, and the settings that go with it."""
    source = TrainedRun(Path(str(config.init_from)))
    theirs, ours = source.config, config
    names = [each.algo.name for each in (theirs, ours)]
    if len({"ppo" if name == "distill" else name.rpartition(":")[2] for name in names}) > 1:
        raise UsageError(
            f"init_from={config.init_from} holds weights of {names[0]}, which {names[1]} cannot "
            f"start from. Train {names[0]}, or leave init_from out."
        )
    if theirs.model.activation != ours.model.activation:
        raise UsageError(
            f"The weights of init_from={config.init_from} were trained with model.activation="
            f"{theirs.model.activation}, not {ours.model.activation}. Set that."
        )
    return source.state["algorithm"], saved.inherited(config, theirs)


def teacher(config: Config, resumed: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """Its "config" and "agent", and the settings that a new student takes from it.

    A student's checkpoints hold its teacher. But code that one names is never imported on their
    word, so a teacher with networks of the user's is read from its own run again.
    """
    if resumed is not None:
        kept = resumed["algorithm"]["teacher"]
        if saved.read_saved(kept["config"], "the teacher").model.factory is None:
            return kept, {}
    if config.algo.teacher is None:
        raise UsageError("distill needs a teacher. Add algo.teacher=RUN_OR_CHECKPOINT.")
    source = TrainedRun(Path(config.algo.teacher))
    source.refuse_code("model.")
    if resumed is not None:
        return {**kept, "config": yaml_text.dump(source.config)}, {}
    if settings := saved.env_of(source.config, config):
        source.refuse_code("env.")
    if has_statistics(source.state["ranks"][0]["env_state"]):
        warnings.warn(
            "torchrl_ext: the teacher's env scaled observations by running statistics of its own, "
            "which start again here. Train it with model.normalize_observations instead.",
            stacklevel=2,
        )
    weights = source.state["algorithm"]["agent"]
    return {"config": yaml_text.dump(source.config), "agent": weights}, settings
