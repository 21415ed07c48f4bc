"""The returns and lengths of whole episodes, which may span batches."""

from __future__ import annotations

import torch
from tensordict import TensorDictBase
from torch import Tensor

from torchrl_ext.algorithms.returns import running_sums


class Episodes:
    """Attributes: `carried`, the return and length so far of each env's episode."""

    def __init__(self, num_envs: int, device: torch.device) -> None:
        self.carried = torch.zeros(2, num_envs, device=device)

    def advance(self, batch: TensorDictBase) -> tuple[Tensor, Tensor]:
        """The return and length so far as [2, envs, steps], and where episodes end."""
        reward, done = (
            batch.get(("next", name)).reshape(batch.shape) for name in ("reward", "done")
        )
        values = torch.stack([reward, torch.ones_like(reward)]).float()
        return running_sums(values, done, self.carried), done

    def totals(self, batch: TensorDictBase) -> Tensor:
        """The summed returns, the summed lengths and the count of the episodes that end here."""
        sums, done = self.advance(batch)
        return torch.cat([(sums * done).sum((1, 2)), done.sum()[None]])
