"""One rank's logged frames in memory, and the minibatches that cloning draws from them."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from torchrl_ext.algorithms.memory import Need
from torchrl_ext.algorithms.minibatches import Data, Minibatches
from torchrl_ext.algorithms.replay.demonstrations import Demonstrations
from torchrl_ext.algorithms.replay.frames import zero_frame
from torchrl_ext.config.cloning import CloningConfig
from torchrl_ext.devices import CPU, memory
from torchrl_ext.distributed.ranks import Ranks
from torchrl_ext.errors import TooLarge
from torchrl_ext.modules.agent import Agent

ON_HOST = "on an accelerator set algo.buffer_on_host=true"


class Examples:
    """Frames are drawn uniformly, but a recurrent policy reads them in order.

    Its minibatch is [steps * streams]. The streams begin evenly spread over the frames, and each
    goes on where it was in the last minibatch.

    Attributes:
        frames: The observations that it takes to act, the "sample", and where an episode "starts".
        total: The frames of all ranks.
        minibatches: All that a fused update may touch.
    """

    def __init__(
        self, logged: Demonstrations, agent: Agent, config: CloningConfig, ranks: Ranks
    ) -> None:
        self._config, self._count = config, logged.count
        self._is_recurrent = bool(agent.actor.hidden_state_size)
        self.total = int(ranks.sum(torch.tensor(logged.count)))
        like, home = _zero_example(agent), CPU if config.buffer_on_host else ranks.device
        have = memory.memory_of_a_rank()[0] if home == CPU else home.total_memory()
        size = self.total / ranks.world_size * sum(x.nbytes for x in like.values())
        if size > have:
            raise TooLarge(
                f"{config.demonstrations} takes {size / 2**30:,.2f} GiB on each rank, and {home} "
                f"has {have / 2**30:,.2f} GiB. Log fewer episodes, use more nodes, or {ON_HOST}."
            )
        self.frames = {
            name: torch.zeros(logged.count, *x.shape, dtype=x.dtype, device=home.torch)
            for name, x in like.items()
        }
        self._fill(logged)
        order = torch.arange(config.iteration_frames).view(-1, config.batch_size)
        self._order, self.minibatches = order.to(ranks.device.torch), Minibatches()
        self._is_staged = home != ranks.device
        if self._is_staged:
            rows = {name: x.expand(order.numel(), *x.shape) for name, x in like.items()}
            self.minibatches.allocate(rows, self._order, ranks.device.torch)
        else:
            self.minibatches.adopt(self.frames, self._order)

    @staticmethod
    def memory_needs(agent: Agent, config: CloningConfig) -> Iterator[Need]:
        frame = sum(x.nbytes for x in _zero_example(agent).values()) if config.buffer_on_host else 0
        remedy = "lower algo.updates_per_iteration or algo.batch_size"
        yield Need("An iteration's minibatches take", (8 + frame) * config.iteration_frames, remedy)

    def draw(self, updates_before: int) -> None:
        """Ready the minibatches of one iteration."""
        config, count = self._config, self._count
        if self._is_recurrent:
            streams = config.batch_size // config.sequence_steps
            steps = torch.arange(config.updates_per_iteration * config.sequence_steps)
            first = torch.arange(streams) * count // streams
            rows = (first + steps[:, None] + updates_before * config.sequence_steps) % count
        else:
            rows = torch.randint(count, (config.iteration_frames,))
        if self._is_staged:
            for name, values in self.frames.items():
                self.minibatches.data[name].copy_(values.index_select(0, rows.flatten()))
        else:
            self._order.copy_(rows.view_as(self._order))

    def _fill(self, logged: Demonstrations) -> None:
        filled, has_ended = 0, torch.ones(1, 1, dtype=torch.bool)
        for piece in logged:
            done = piece["done"]
            piece["starts"], has_ended = torch.cat([has_ended, done[:-1]]), done[-1:]
            for name, values in self.frames.items():
                values[filled : filled + len(done)] = piece[name]
            filled += len(done)


def _zero_example(agent: Agent) -> Data:
    frame = zero_frame(agent)
    names = [*(f"now.{name}" for name in agent.acting_names), "sample"]
    return {name: frame[name] for name in names} | {"starts": frame["done"]}
