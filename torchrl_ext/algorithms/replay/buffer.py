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
from torchrl_ext.algorithms.replay.demonstrations import episodes
from torchrl_ext.algorithms.replay.frames import frames_of, refuse_huge_values, zero_frame
from torchrl_ext.algorithms.replay.goal_rewards import GoalRewards
from torchrl_ext.algorithms.replay.hindsight import waiting_steps
from torchrl_ext.algorithms.replay.intake import Intake
from torchrl_ext.algorithms.replay.n_step import STEPS
from torchrl_ext.algorithms.replay.priorities import PrioritizedReplay
from torchrl_ext.algorithms.replay.storage import Replay
from torchrl_ext.config.replay import ReplayConfig
from torchrl_ext.devices import CPU
from torchrl_ext.distributed.collectives import first_problem
from torchrl_ext.distributed.ranks import Ranks
from torchrl_ext.envs.goals import ACHIEVED, DESIRED
from torchrl_ext.errors import RefusedBatch, UsageError
from torchrl_ext.modules.agent import Agent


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
        self._agent, self._env, self._config, self._ranks = agent, env, config, ranks
        frame = zero_frame(agent)
        self._rewards = GoalRewards(agent, env) if config.hindsight else None
        self._intake = Intake(frame, env.batch_size[0], config, ranks.device.torch, self._rewards)
        if config.n_step > 1:
            frame[STEPS] = torch.zeros(1)
        kind = PrioritizedReplay if config.prioritized else Replay
        self.storage = kind(frame, config, ranks, group)
        self.reader = self.storage.reader

    @staticmethod
    def memory_needs(agent: Agent, config: ReplayConfig, num_envs: int) -> Iterator[Need]:
        frame, on_host = sum(x.nbytes for x in zero_frame(agent).values()), config.buffer_on_host
        remedy = "lower algo.buffer_frames"
        if not on_host:
            remedy += ", or on an accelerator set algo.buffer_on_host=true"
        what = f"{config.buffer_frames:,} frames of replay buffer take"
        yield Need(what, config.buffer_frames * frame, remedy, on_host)
        if config.prioritized:
            yield Need("The frames' priorities take", 8 * config.buffer_frames, remedy, on_host)
        if config.hindsight:
            # They are kept, joined with a batch, and copied when their episodes end.
            size = num_envs * waiting_steps(config) * (2 + config.hindsight_goals) * frame
            remedy = "lower algo.hindsight_steps to the length of an episode, or env.num_envs"
            yield Need("The steps that wait for their goals take", size, remedy, on_host=True)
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
        """It is called once, as a run begins, and not when that is resumed.

        Every rank calls it. The observations' statistics take in what it adds.
        """
        config, ranks = self._config, self._ranks
        if config.demonstrations is None:
            return
        intake = Intake(zero_frame(self._agent), 1, config, CPU.torch, self._rewards)
        count = 0
        for steps in episodes(config.demonstrations, self._agent, self._env, ranks):
            count += len(steps["done"])
            try:
                parts = intake(steps)
            except UsageError as error:
                raise UsageError(
                    f"{config.demonstrations} does not suit algo.hindsight. It needs the rewards "
                    "that the env's compute_reward gives, and if success ends episodes, "
                    f"next_observations. Its steps were checked as the env's are: {error}"
                ) from error
            for part in parts:
                self.storage.add(part)
        for part in intake.finish():
            self.storage.add(part)
        copies = config.hindsight_goals if config.hindsight else 0
        counts = ranks.sum(count * (torch.arange(ranks.world_size) == ranks.rank))
        if (needed := int(counts.max()) * (1 + copies)) > config.buffer_frames:
            with_copies = " with their hindsight copies" if copies else ""
            raise UsageError(
                f"algo.buffer_frames={config.buffer_frames} cannot hold the demonstrations, of "
                f"which one rank has {needed:,} frames{with_copies}. Raise it beyond that."
            )
        for name, normalizer in self._agent.observations.normalizers.items():
            values = self.frames()[f"now.{name}"]
            moments = normalizer.measure(values).nan_to_num()  # A rank may have no episode.
            normalizer.absorb(moments, values.numel() // max(1, normalizer.mean.numel()), ranks)

    def add(self, batch: TensorDictBase) -> None:
        frames = frames_of(batch, self._agent, self.storage.minibatches.data)
        refuse_huge_values(frames, self._agent)
        problem = ""
        try:
            for part in self._intake(frames):
                self.storage.add(part)
        except UsageError as error:
            problem = str(error)
        if self._config.hindsight and (problem := first_problem(self._ranks, problem)):
            raise RefusedBatch(problem)
        normalizer = self._agent.observations.normalizers.get(DESIRED)
        if self._config.hindsight and normalizer is not None:
            # Or else it would clip the copies' goals, where the env's own vary little.
            normalizer.update(frames[f"next.{ACHIEVED}"], self._ranks)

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
        return self._intake.state_dict()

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
