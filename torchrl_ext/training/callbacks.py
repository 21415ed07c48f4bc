"""The user's code between iterations."""

from __future__ import annotations

import traceback
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from tensordict import TensorDictBase
from torchrl.envs import EnvBase

from torchrl_ext.algorithms.custom.metrics import as_metrics
from torchrl_ext.distributed.collectives import broadcast_bytes
from torchrl_ext.distributed.ranks import Ranks
from torchrl_ext.envs.state import load_own_state, own_state, plain, set_attribute
from torchrl_ext.errors import RunError, UsageError


class Iteration:
    """What a callback is given, on every rank, after each update. It may call `set_env` and `stop`.

    Attributes:
        frames: The frames of the run so far, over all ranks.
        metrics: The row for `metrics.csv`, over all ranks. What rank 0 adds to it is logged.
        batch: The [envs, steps] frames that this rank has just learnt from.
        env: This rank's batch of envs, as a TorchRL env.
        ranks: This process's place among the ranks.

    Examples:
        >>> from torchrl_ext import train
        >>> def harder(iteration):
        ...     iteration.set_env("force_mag", 5.0 if iteration.frames > 1000 else 10.0)
        ...     iteration.metrics["pushes_right"] = iteration.batch["action"].float().mean()
        >>> summary = train("ppo/cartpole", {"total_frames": 2000}, callbacks=[harder])
    """

    def __init__(self, owner: Callbacks, metrics: dict[str, Any], batch: TensorDictBase) -> None:
        self._owner, self.batch = owner, batch
        self.frames, self.metrics = metrics["frames"], metrics
        self.env, self.ranks = owner.env, owner.ranks

    def set_env(self, name: str, value: Any) -> None:
        """Set an attribute of each env of this rank, also in workers.

        Each gets a copy of its own. Checkpoints keep the value, and evaluation uses it too.
        """
        stored = plain(value, f"the setting {name!r}")
        set_attribute(self.env, name, value)
        self._owner.env_settings[name] = stored

    def stop(self) -> None:
        """End the run on all ranks after this iteration, with a checkpoint and an evaluation."""
        self._owner.stopped = True


class Callbacks:
    """The callbacks of one rank.

    Attributes:
        stopped: Whether one has asked, on any rank, to end the run.
        failure: The error of one that raised, on any rank.
        report: Its traceback.
        env_settings: All that they have set on the envs.
    """

    def __init__(self, functions: Sequence[Any], env: EnvBase, ranks: Ranks) -> None:
        self._functions, self.env, self.ranks = functions, env, ranks
        keepers = {id(each): each for function in functions for each in _keepers(function)}
        self._stateful = [(type(each).__name__, each) for each in keepers.values()]
        self.stopped, self.report = False, ""
        self.failure: BaseException | None = None
        self.env_settings: dict[str, Any] = {}

    def call(self, row: dict[str, Any], batch: TensorDictBase) -> None:
        """Adds their metrics to the row. They cannot change those that it has."""
        if not self._functions:
            return
        iteration, ranks = Iteration(self, dict(row), batch), self.ranks
        try:
            for function in self._functions:
                function(iteration)
            added = {name: value for name, value in iteration.metrics.items() if name not in row}
            for name, value in as_metrics(added, "a callback").items():
                row.setdefault(name, value)
        except (Exception, SystemExit) as error:
            self.failure, self.report = error, traceback.format_exc()
        flags = torch.zeros(1 + ranks.world_size)
        flags[0], flags[1 + ranks.rank] = self.stopped, self.failure is not None
        stops, *failed = ranks.sum(flags).tolist()
        self.stopped = bool(stops)
        if any(failed):
            report = broadcast_bytes(ranks, self.report.encode(errors="replace"), failed.index(1))
            self.report = f"A callback failed on rank {failed.index(1)}:\n{report.decode()}"
            if not isinstance(self.failure, Exception):
                self.failure = RunError(self.report)

    def state_dict(self) -> dict[str, Any]:
        """The name of each, and the class and the state of each object that keeps one."""
        states = [(name, own_state(each.state_dict, name)) for name, each in self._stateful]
        return {"names": list(map(_name_of, self._functions)), "states": states}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        left = list(saved["states"])
        for name, each in self._stateful:
            names = [saved_name for saved_name, _ in left]
            if name in names:
                load_own_state(each.load_state_dict, left.pop(names.index(name))[1])
        if left:
            raise UsageError(
                f"This run was saved with the state of a callback {left[0][0]}, which would be "
                "lost. Resume it with train(..., callbacks=[...]) as before."
            )
        absent = Counter(saved["names"]) - Counter(map(_name_of, self._functions))
        if len(saved["names"]) > len(self._functions) and self.ranks.rank == 0:
            warnings.warn(
                f"torchrl_ext: this run goes on without its callback {', '.join(absent)}. To keep "
                "that, resume it with train(..., callbacks=[...]).",
                stacklevel=2,
            )


def _keepers(function: Any) -> Iterator[Any]:
    """The objects behind a callback that have a state: itself, or what it is a method of."""
    if hasattr(function, "state_dict"):
        if not hasattr(function, "load_state_dict"):
            raise UsageError(f"{_name_of(function)} has a state_dict, but no load_state_dict.")
        yield function
    elif isinstance(function, partial):
        for part in (function.func, *function.args, *function.keywords.values()):
            yield from _keepers(part)
    elif (owner := getattr(function, "__self__", None)) is not None:
        yield from _keepers(owner)
    elif hasattr(function, "__wrapped__"):
        yield from _keepers(function.__wrapped__)


def _name_of(function: Any) -> str:
    function = function.func if isinstance(function, partial) else function
    return getattr(function, "__name__", type(function).__name__)
