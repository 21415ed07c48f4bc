"""The returns and lengths of whole episodes, which may span batches."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from torchrl_ext.algorithms.batch_graph import BatchGraph
from torchrl_ext.algorithms.minibatches import Data
from torchrl_ext.algorithms.returns import running_sums
from torchrl_ext.devices import CPU
from torchrl_ext.distributed.ranks import Ranks
from torchrl_ext.envs.extras import OWN_DONE, OWN_REWARD

# The length so far of an episode that is not whole. No episode lasts until it is above 0.
NOT_WHOLE = -(2.0**60)


class Episodes:
    """Sums them up. `carried` has the return and the length so far of each env's episode."""

    def __init__(self, num_envs: int, device: torch.device) -> None:
        self.carried = torch.zeros(2, num_envs, device=device)
        self._sum_up: Callable[[Data], Tensor]
        self._sum_up = self._totals_in_numpy if device == CPU.torch else self._totals

    def use_graph(self, ranks: Ranks, fuse: bool | str, total_updates: int) -> None:
        """From now on, compute `totals` as a `BatchGraph`."""
        self._sum_up = BatchGraph(self._totals, {}, [self.carried], ranks, fuse, total_updates)

    def skip_running(self) -> None:
        """The episodes now running are not whole: leave them out of `totals`."""
        self.carried[1] = NOT_WHOLE

    def advance(self, batch: TensorDictBase) -> tuple[Tensor, Tensor]:
        """The return and length so far as [2, envs, steps], and where episodes end."""
        steps = _read(batch)
        return self._sums(steps), steps["done"]

    def totals(self, batch: TensorDictBase) -> Tensor:
        """The summed returns, the summed lengths and the count of the episodes that end here."""
        return self._sum_up(_read(batch))

    def _sums(self, steps: Data) -> Tensor:
        values = torch.stack([steps["reward"], torch.ones_like(steps["reward"])]).float()
        return running_sums(values, steps["done"], self.carried)

    def _totals(self, steps: Data) -> Tensor:
        sums = self._sums(steps)
        whole = steps["done"] & (sums[1] > 0)
        return torch.cat([(sums * whole).sum((1, 2)), whole.sum()[None].float()])

    def _totals_in_numpy(self, steps: Data) -> Tensor:
        """The same on the CPU. Each env's steps are split at its last end, which needs no scan."""
        reward, done = steps["reward"].float().numpy(), steps["done"].numpy()
        carried, count = self.carried.numpy(), done.shape[1]
        ended = done.any(1)
        closed = (count - done[:, ::-1].argmax(1)) * ended  # Steps of episodes that end here.
        is_closed = np.arange(count) < closed[:, None]
        skipped = ended & (carried[1] < 0)
        is_whole = is_closed & (np.arange(count) >= ((done.argmax(1) + 1) * skipped)[:, None])
        with np.errstate(all="ignore"):
            returns, lengths = carried[:, ended & ~skipped].sum(1)
            returns += reward[is_whole].sum()
            carried[:, ended] = 0
            carried[0] += np.where(is_closed, 0, reward).sum(1)
        carried[1] += count - closed
        totals = returns, lengths + np.count_nonzero(is_whole), np.count_nonzero(done & is_whole)
        return torch.from_numpy(np.array(totals, np.float32))


def _read(batch: TensorDictBase) -> Data:
    """The env's own rewards and ends, where a wrapper gives others to learn from."""
    after, own = batch.get("next"), {"reward": OWN_REWARD, "done": OWN_DONE}
    return {name: after.get(key, after.get(name)).reshape(batch.shape) for name, key in own.items()}
