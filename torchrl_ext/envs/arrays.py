"""The base of adapters for simulators that speak NumPy."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.data import Composite
from torchrl.envs import EnvBase

Arrays = dict[tuple[str, ...], np.ndarray]


class ArrayEnv(EnvBase):
    """An env that writes its results into arrays. The collector hands it those of its graph."""

    def step_into(self, action: np.ndarray, out: Arrays) -> None:
        """Step every env, and fill in the observations, the reward and the done flags."""
        raise NotImplementedError

    def reset_into(self, mask: np.ndarray, out: Arrays) -> None:
        """Reset the envs in the mask, and fill in their observations."""
        raise NotImplementedError

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        out = _zeros(self.full_observation_spec, self.full_reward_spec, self.full_done_spec)
        self.step_into(tensordict.get("action").detach().cpu().numpy().copy(), out)
        return self._wrap(out)

    def _reset(self, tensordict: TensorDictBase | None = None, **kwargs: Any) -> TensorDictBase:
        mask = None if tensordict is None else tensordict.get("_reset", None)
        out = _zeros(self.full_observation_spec, self.full_done_spec)
        everything = np.ones(self.batch_size, dtype=bool)
        self.reset_into(everything if mask is None else mask.cpu().numpy().reshape(-1), out)
        return self._wrap(out)

    def _wrap(self, arrays: Arrays) -> TensorDictBase:
        tensors = {key: torch.from_numpy(array).to(self.device) for key, array in arrays.items()}
        return TensorDict(tensors, self.batch_size, self.device)


def _zeros(*specs: Composite) -> Arrays:
    return {
        (key,) if isinstance(key, str) else key: torch.zeros(leaf.shape, dtype=leaf.dtype).numpy()
        for spec in specs
        for key, leaf in spec.items(True, True)
    }
