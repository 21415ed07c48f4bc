"""The replay buffer, as an algorithm of the user's sees it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from tensordict import TensorDictBase

from torchrl_ext.algorithms.custom.fitting import Fitter
from torchrl_ext.algorithms.custom.frames import as_frames, one_each
from torchrl_ext.algorithms.custom.functions import identity
from torchrl_ext.algorithms.custom.loops import Source
from torchrl_ext.algorithms.custom.metrics import Row
from torchrl_ext.algorithms.replay.buffer import Buffer
from torchrl_ext.algorithms.replay.n_step import STEPS
from torchrl_ext.algorithms.replay.storage import Reader
from torchrl_ext.config.replay import ReplayConfig
from torchrl_ext.errors import UsageError
from torchrl_ext.jit import Machinery, leave_to_python
from torchrl_ext.modules.agent import Agent


class ReplayBuffer(Machinery):
    """What `Algorithm.replay_buffer` returns. Fill it with `add`, and learn from it with `fit`.

    `len(buffer)` is the number of frames that it holds.

    Examples:
        >>> from torchrl_ext import Algorithm, train
        >>> class Watching(Algorithm):
        ...     def setup(self):
        ...         self.buffer = self.replay_buffer(buffer_frames=10_000, batch_size=64)
        ...     def update(self, batch):
        ...         self.buffer.add(batch)
        ...         return self.buffer.fit(self.learn, updates=8)
        ...     def learn(self, frames):
        ...         return {"reward": frames["next", "reward"].mean()}
        >>> summary = train("ppo", {"algo.name": Watching, "total_frames": 2048})
    """

    def __init__(
        self,
        buffer: Buffer,
        agent: Agent,
        config: ReplayConfig,
        fitter: Fitter,
        batch_shape: torch.Size,
    ) -> None:
        self._buffer, self._fitter, self._batch_shape = buffer, fitter, batch_shape
        self._source = _Drawn(buffer.reader, agent, config)
        self._needs_whole_batches = config.n_step > 1 or config.hindsight

    def __len__(self) -> int:
        leave_to_python("it reads the length of a replay buffer")
        return self._buffer.count

    def add(self, batch: TensorDictBase) -> None:
        """Take the observations, actions, rewards and ends of episodes of a batch."""
        leave_to_python("it adds to a replay buffer")
        if self._needs_whole_batches and batch.shape != self._batch_shape:
            raise UsageError(
                "With n_step or hindsight, a replay buffer follows each env's episodes, so add "
                f"takes each whole batch of {list(self._batch_shape)}, not "
                f"{list(batch.shape)}."
            )
        if batch.numel():
            with torch.no_grad():
                self._buffer.add(batch if batch.ndim == 2 else batch.reshape(1, -1))

    def fit(self, function: Callable[[TensorDictBase], Any], updates: int) -> dict[str, float]:
        """Call a function on so many minibatches, as one fused loop. Every rank has to alike.

        Beside a batch's entries, each has a "discount" for the value of its next states. With
        `prioritized` it has a "priority_weight" for the loss, and the function sets its "td_error".

        Returns:
            The mean of each metric that the function has returned, on all ranks. While the buffer
            of any rank is empty, there are no calls.
        """
        name, key = identity(function)
        self._fitter.begin(updates=updates, least=0)
        is_empty = self._fitter.on_any_rank(not self._buffer.count)
        if is_empty or not updates:
            return {}
        loop = self._fitter.loop((key, id(self)), name, self._source, updates)
        rows: list[Row] = []
        for count in self._buffer.loads(updates):
            self._buffer.reader.rewind()
            rows += loop.run(function, count)
        return self._fitter.means(rows, name)


class _Drawn(Source):
    def __init__(self, reader: Reader, agent: Agent, config: ReplayConfig) -> None:
        self._reader, self._agent = reader, agent
        self._gamma, self._is_prioritized = config.gamma, config.prioritized

    def next(self) -> TensorDictBase:
        data = self._reader.next()
        discount = self._gamma ** data[STEPS] if STEPS in data else self._gamma
        return as_frames(self._agent, data | {"discount": discount * ~data["terminated"]})

    def finish(self, frames: TensorDictBase) -> None:
        if not self._is_prioritized:
            return
        errors = frames.get("td_error", None)
        if errors is None:
            raise UsageError(
                "With prioritized=True, the function for fit has to set frames['td_error'] to "
                "each frame's error."
            )
        with torch.no_grad():
            self._reader.report(one_each(errors, frames, "td_error").abs().float())
