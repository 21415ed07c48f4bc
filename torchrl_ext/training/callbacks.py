"""The user's code between iterations."""

from __future__ import annotations

import traceback
from collections.abc import Sequence
from typing import Any

import torch
from tensordict import TensorDictBase
from torchrl.envs import EnvBase

from torchrl_ext.algorithms.custom import as_metrics
from torchrl_ext.distributed.collectives import broadcast_bytes
from torchrl_ext.distributed.ranks import Ranks
from torchrl_ext.envs.state import plain, restored, set_attribute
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

        Checkpoints keep the value, and evaluation uses it too.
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
            row |= as_metrics(added, "a callback")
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

    def state_dict(self) -> list[Any]:
        """The class and the state of each that keeps one."""
        return [(name, plain(each.state_dict(), name)) for name, each in self._stateful()]

    def load_state_dict(self, states: list[Any]) -> None:
        left = list(states)
        for name, each in self._stateful():
            names = [saved_name for saved_name, _ in left]
            if name in names:
                each.load_state_dict(restored(left.pop(names.index(name))[1]))
        if left:
            raise UsageError(
                f"This run was saved with the state of a callback {left[0][0]}, which would be "
                "lost. Resume it with train(..., callbacks=[...]) as before."
            )

    def _stateful(self) -> list[tuple[str, Any]]:
        return [(type(f).__name__, f) for f in self._functions if hasattr(f, "state_dict")]
