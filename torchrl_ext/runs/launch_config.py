"""The config of a launch. If it is a run's own `config.yaml`, that run has to vouch for it."""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from torchrl_ext.config import places, yaml_text
from torchrl_ext.config.loading import flat, keys_of, load_config
from torchrl_ext.config.run import Config
from torchrl_ext.config.saved import read_saved, refuse_untrusted, untrusted_code
from torchrl_ext.errors import UsageError
from torchrl_ext.functions import refuse_training_on_import, with_constants


def load_launch(
    source: str | os.PathLike[str], overrides: Iterable[tuple[str, Any]], trust: bool
) -> Config:
    """`load_config`, for a run that is to start or to resume."""
    refuse_training_on_import()
    file, overrides = Path(os.path.expanduser(source)), list(overrides)
    is_in_run = file.name == "config.yaml" and any(file.parent.glob("checkpoints/*.pt"))
    state = _checkpoint_beside(file) if is_in_run and file.is_file() else None
    if state is None:
        config = load_config(source, overrides)
    else:
        config = _load_from_run(file, state, overrides, trust)
    names = (text for value in places.named_by(config).values() for text in places.texts_in(value))
    config.full_names = tuple(full for name in names if (full := with_constants(name)) != name)
    config.trust = trust
    return config


def _checkpoint_beside(file: Path) -> dict[str, Any] | None:
    """None for a project's own folder of checkpoints."""
    from torchrl_ext.runs.checkpoints import BEST, Checkpoint, Checkpoints  # They import torch.

    checkpoints = Checkpoints(file.parent)
    for path in (*checkpoints.paths(), checkpoints.folder / BEST):
        with suppress(UsageError):  # Resuming tells what is wrong with one.
            return Checkpoint(path).state
    return None


def _load_from_run(
    file: Path, state: dict[str, Any], overrides: list[tuple[str, Any]], trust: bool
) -> Config:
    from torchrl_ext.runs.origin import Origin

    origin, keys = Origin(state, file.parent, trust), keys_of(flat(overrides, "overrides"))
    known = places.code_in(read_saved(state["config"], str(file)))

    def is_trusted(key: str, value: str) -> bool:
        return trust or key in keys or (origin.is_trusted and known.get(key) == value)

    algorithm = str(flat(yaml_text.read_file(file).items(), str(file)).get("algo.name"))
    if places.is_code("algo.name", algorithm) and "algo.name" not in keys:  # Loading imports it.
        if not is_trusted("algo.name", algorithm):
            raise untrusted_code("algo.name", algorithm)
        overrides = [("algo.name", origin.rename(algorithm, is_code=True)), *overrides]
    config = load_config(file, overrides)
    named = places.code_in(config).items()
    config.untrusted = frozenset(k for k, value in named if not is_trusted(k, value))
    refuse_untrusted(config, "env.", "model.", "algo.symmetry.")
    config.chosen, config.untrusted = frozenset(keys), frozenset()
    origin.follow_files(config)
    if not keys & {"init_from", "algo.teacher"}:  # They win over the run's source, as at first.
        config.chosen |= origin.chosen
    return config
