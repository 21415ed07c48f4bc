"""Writes the episodes of an evaluation as a log, in the env's own spaces and units."""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.envs import EnvBase

from torchrl_ext.datasets import format_of
from torchrl_ext.datasets.columns import Column, action_columns, observation_columns
from torchrl_ext.datasets.log import (
    ACTIONS,
    MASKS,
    NEXT,
    OBSERVATIONS,
    REWARDS,
    TERMINALS,
    TIMEOUTS,
    Arrays,
)
from torchrl_ext.envs.extras import OWN_REWARD
from torchrl_ext.envs.spaces import as_key, leaves_of
from torchrl_ext.envs.state import restored, save_state
from torchrl_ext.envs.unwrapping import innermost
from torchrl_ext.errors import RunError, UsageError
from torchrl_ext.modules.agent import Agent
from torchrl_ext.modules.inputs import is_bookkeeping, observed_by


class Recorder:
    """It holds one round of episodes in memory. The env's collector has to be made first.

    Args:
        target: FILE.npz or minari:DATASET_ID.
        agent: The one that acts.
        env: Its statistics have to be frozen.
        description: Says where the episodes come from.
    """

    def __init__(self, target: str, agent: Agent, env: EnvBase, description: str) -> None:
        scaling = restored(save_state(env)["scaling"])
        if scaling["obstacle"]:
            raise UsageError(
                f"The env's own observations cannot be recorded, as {scaling['obstacle']}."
            )
        self._scales, columns = scaling["entries"], observation_columns(env)
        acted = {agent.observations.keys[name] for name in agent.acting_names}
        self._observed = {
            each.key: columns[name]
            for name, each in observed_by(env).items()
            if each.entry is not None or each.key in acted or not is_bookkeeping(name)
        }
        self._actions = action_columns(env)
        own = vars(innermost(env)).get("spaces", (None, None))
        seen = [column for column in self._observed.values() if column.names != (MASKS,)]
        both = _space(OBSERVATIONS, seen, own[0]), _space(ACTIONS, self._actions.values(), own[1])
        self._writer = format_of(target).writer(target, both, description)
        self._running: dict[int, list[Arrays]] = defaultdict(list)
        self._episodes = self._steps = self._left_out = 0

    def take(self, batch: TensorDictBase, envs: list[int]) -> None:
        """The steps of these envs."""
        after = batch.get("next")
        arrays = {x.names[0]: x.written(batch.get(key).cpu()) for key, x in self._actions.items()}
        for key, column in self._observed.items():
            for prefix, data in (("", batch), (NEXT, after)):
                values = self._unscaled(key, data.get(key).cpu())
                arrays[prefix + column.names[0]] = column.written(values)
        done = after.get("done")
        terminated = after.get("terminated", done)
        reward = after.get(OWN_REWARD, after.get("reward")).float()
        outcomes = {REWARDS: reward, TERMINALS: terminated, TIMEOUTS: done & ~terminated}
        arrays |= {name: x.reshape(batch.shape).cpu().numpy() for name, x in outcomes.items()}
        for i in envs:
            self._running[i].append({name: values[i].copy() for name, values in arrays.items()})

    def end_round(self, lengths: Tensor, is_cut: Tensor, has_diverged: Tensor) -> None:
        """Write each env's first episode, if it is whole. Each life of a game counts as one."""
        for i, length in enumerate(lengths.long().tolist()):
            parts = self._running.pop(i)
            if is_cut[i] or has_diverged[i]:
                self._left_out += 1
                continue
            game = {name: np.concatenate([x[name] for x in parts])[:length] for name in parts[0]}
            game[TIMEOUTS][-1] = not game[TERMINALS][-1]
            ends = (np.flatnonzero(game[TERMINALS] | game[TIMEOUTS]) + 1).tolist()
            for start, end in zip([0, *ends], ends, strict=False):
                self._write({name: values[start:end] for name, values in game.items()})

    def finish(self) -> dict[str, int]:
        target, why = self._writer.target, "eval.max_steps cut them short, or the physics diverged"
        if not self._episodes:
            raise UsageError(
                f"{target} is not written, as no episodes were whole: {why}. Raise eval.max_steps, "
                "or give the env a time limit."
            )
        with self._writing():
            self._writer.finish()
        if self._left_out:
            message = f"{target} lacks {self._left_out} of the episodes: {why}."
            warnings.warn(f"torchrl_ext: {message}", stacklevel=2)
        return {"recorded_episodes": self._episodes, "recorded_steps": self._steps}

    def close(self) -> None:
        self._writer.close()

    def _write(self, episode: Arrays) -> None:
        """An env that has no final observation gives NaN, which no log may hold."""
        lacking = [n for n in episode if n.startswith(NEXT) and np.isnan(episode[n][-1]).all()]
        if lacking and episode[TIMEOUTS][-1]:  # Values are bootstrapped from it, so end earlier.
            episode = {name: values[:-1] for name, values in episode.items()}
            episode[TIMEOUTS][-1:] = True
        else:
            for name in lacking:
                episode[name][-1] = episode[name.removeprefix(NEXT)][-1]
        if steps := len(episode[REWARDS]):
            with self._writing():
                self._writer.add(episode)
            self._episodes, self._steps = self._episodes + 1, self._steps + steps

    def _unscaled(self, key: Any, values: Tensor) -> Tensor:
        """As it was before the env scaled it by its statistics."""
        if (scale := self._scales.get(as_key(key))) is None:
            return values
        if ((values <= scale["low"]) | (values >= scale["high"])).any():
            message = "the env clips some scaled observations, and they are recorded so."
            warnings.warn(f"torchrl_ext: {message}", stacklevel=1)
        return values * scale["std"] + scale["mean"]

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise RunError(f"Cannot write {self._writer.target}: {error}") from None


def _space(group: str, columns: Iterable[Column], own: spaces.Space | None) -> spaces.Space:
    """The env's own space, unless other entries are recorded than it has."""
    specs = {column.names[0]: column.spec for column in columns}
    if own is not None:
        shapes = {".".join(map(str, (group, *path))): x.shape for path, x in leaves_of(own, ())}
        if shapes == {name: tuple(spec.shape[1:]) for name, spec in specs.items()}:
            return own
    boxes = {name.removeprefix(f"{group}."): _box(spec) for name, spec in specs.items()}
    return boxes[group] if group in specs else spaces.Dict(boxes)


def _box(spec: Any) -> spaces.Space:
    shape = tuple(spec.shape[1:])
    if spec.dtype is torch.uint8:
        return spaces.Box(0, 255, shape, np.uint8)
    return spaces.Box(
        -np.inf, np.inf, shape, np.float32 if spec.dtype.is_floating_point else np.int64
    )
