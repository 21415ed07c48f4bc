"""Frames whose reward sums several steps, and whose next state lies after all of them."""

from __future__ import annotations

import torch
from torch import Tensor

from torchrl_ext.algorithms.minibatches import Data
from torchrl_ext.config.replay import ReplayConfig

STEPS = "steps_to_next_obs"  # TorchRL's losses raise the discount to this power.


class NStep:
    """A sum stops at the end of its episode, and takes that step's next state and flags.

    So it bootstraps after a time limit, and not after a termination. The last steps of a batch
    wait for the next, so a sum is never cut short by the end of a batch.

    Args:
        frame: Zeros like one frame, by name.
        num_envs: The envs of each batch.
        config: Has the number of steps and the discount.
        device: Where batches lie.
    """

    def __init__(
        self, frame: Data, num_envs: int, config: ReplayConfig, device: torch.device
    ) -> None:
        self._num_envs, self._steps, self._gamma = num_envs, config.n_step, config.gamma
        self._waiting = {
            name: value.new_zeros((num_envs, config.n_step - 1, *value.shape), device=device)
            for name, value in frame.items()
        }
        self._count = torch.zeros((), dtype=torch.int64)  # How many of those steps are real.

    def __call__(self, frames: Data) -> Data:
        """From a batch's frames, env after env, to those whose sums are now complete."""
        waited, joined = int(self._count), {}
        for name, kept in self._waiting.items():
            new = frames[name].unflatten(0, (self._num_envs, -1))
            joined[name] = torch.cat([kept[:, :waited], new], 1)
        length = joined["reward"].shape[1]
        ready = max(0, length - self._steps + 1)
        for name, kept in self._waiting.items():
            kept[:, : length - ready] = joined[name][:, ready:]
        self._count.fill_(length - ready)
        sums = summed(joined, ready, self._steps, self._gamma)
        return {name: value.flatten(0, 1) for name, value in sums.items()}

    def finish(self) -> Data:
        """The frames that still wait, once every env's episode has ended. No sum reads further."""
        return self({name: kept.flatten(0, 1) for name, kept in self._waiting.items()})

    def state_dict(self) -> dict[str, Tensor]:
        return {"waiting": self._count, **{f"waiting.{k}": v for k, v in self._waiting.items()}}


def summed(joined: Data, ready: int, n_step: int, gamma: float) -> Data:
    """The frames that begin at the first `ready` of these [envs, steps]."""
    reward, done = joined["reward"], joined["done"]
    total, steps = reward[:, :ready].clone(), torch.ones_like(reward[:, :ready])
    goes_on = ~done[:, :ready]
    for ahead in range(1, n_step if ready else 1):
        total += gamma**ahead * reward[:, ahead : ahead + ready] * goes_on
        steps += goes_on
        goes_on = goes_on & ~done[:, ahead : ahead + ready]
    places = torch.arange(done.numel(), device=done.device).view_as(done)[:, :ready]
    last = (places + steps.long() - 1).flatten()
    sums = {name: value[:, :ready] for name, value in joined.items()}
    for name, value in joined.items():
        if name.startswith("next.") or name in ("done", "terminated"):
            sums[name] = value.flatten(0, 1).index_select(0, last).view(sums[name].shape)
    return sums | {"reward": total, STEPS: steps}
