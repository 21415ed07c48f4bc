"""One rank's replay buffer, from a collector's batches to the minibatches of a fused update."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.envs import EnvBase

from torchrl_ext.algorithms.memory import Need
from torchrl_ext.algorithms.minibatches import Data
from torchrl_ext.algorithms.replay.frames import frames_of, refuse_huge_values, zero_frame
from torchrl_ext.algorithms.replay.n_step import STEPS, NStep
from torchrl_ext.algorithms.replay.storage import Replay
from torchrl_ext.config.replay import ReplayConfig
from torchrl_ext.distributed.ranks import Ranks
from torchrl_ext.modules.agent import Agent

WEIGHT = "priority_weight"  # TorchRL's losses weigh each frame by this entry.


class Buffer:
    """It holds raw observations and the policy's samples.

    Args:
        agent: Says what a frame holds.
        env: The one that the batches come from.
        config: The buffer's keys.
        ranks: This rank.
        group: The minibatches that one update reads.

    Attributes:
        storage: The frames.
        reader: All that a fused update may touch. Its `next()` gives a minibatch.
    """

    def __init__(
        self, agent: Agent, env: EnvBase, config: ReplayConfig, ranks: Ranks, group: int = 1
    ) -> None:
        self._agent = agent
        frame, self._n_step = zero_frame(agent), None
        if config.n_step > 1:
            self._n_step = NStep(frame, env.batch_size[0], config, ranks.device.torch)
            frame[STEPS] = torch.zeros(1)
        self.storage = Replay(frame, config, ranks, group)
        self.reader = Reader(self.storage)

    @staticmethod
    def memory_needs(agent: Agent, config: ReplayConfig, num_envs: int) -> Iterator[Need]:
        frame, on_host = sum(x.nbytes for x in zero_frame(agent).values()), config.buffer_on_host
        remedy = "lower algo.buffer_frames"
        if not on_host:
            remedy += ", or on an accelerator set algo.buffer_on_host=true"
        what = f"{config.buffer_frames:,} frames of replay buffer take"
        yield Need(what, config.buffer_frames * frame, remedy, on_host)
        windows = num_envs * (config.n_step - 1) * frame
        yield Need("The steps that wait for their returns take", windows, "lower algo.n_step")

    @property
    def count(self) -> int:
        """How many frames there are to draw from."""
        return self.storage.count

    @property
    def nbytes(self) -> int:
        """What its frames take in a checkpoint."""
        return sum(each.nbytes for each in self.storage.frames().values())

    def add_demonstrations(self) -> None:
        """It is called once, as a run begins, and not when that is resumed."""

    def add(self, batch: TensorDictBase) -> None:
        frames = frames_of(batch, self._agent, self.storage.minibatches.data)
        refuse_huge_values(frames, self._agent)
        self.storage.add(frames if self._n_step is None else self._n_step(frames))

    def frames(self) -> Data:
        """Views of all that it holds, in no order."""
        return self.storage.frames()

    def loads(self, updates: int) -> Iterator[int]:
        """Ready the reader again and again, each time for as many updates as it yields.

        The caller rewinds the reader and makes those updates before it asks for more.
        """
        return self.storage.loads(updates)

    def rank_state_dict(self) -> dict[str, Tensor]:
        """The tensors that belong to the running episodes. They are loaded in place."""
        return {} if self._n_step is None else self._n_step.state_dict()

    def state_dict(self) -> dict[str, Any]:
        return self.storage.state_dict()

    def chunks(self) -> Iterator[Data]:
        return self.storage.chunks()

    def begin_loading(self, states: list[dict[str, Any]]) -> None:
        self.storage.begin_loading(states)

    def load_chunk(self, source: int, frames: Data) -> None:
        self.storage.load_chunk(source, frames)

    def release(self) -> None:
        self.storage.release()


class Reader:
    """The buffer as a fused update sees it."""

    def __init__(self, storage: Replay) -> None:
        self._minibatches = storage.minibatches

    def rewind(self) -> None:
        self._minibatches.rewind()

    def next(self) -> Data:
        """A minibatch. With prioritized replay, it has the [frames] importance `WEIGHT`s too."""
        return self._minibatches.next()

    def report(self, errors: Tensor) -> None:
        """Take the absolute TD error of each frame of the last minibatch, as [frames]."""
