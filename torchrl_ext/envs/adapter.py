"""What all adapters of simulators share: the specs, the order of steps and resets, and `info`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.data import Composite, Unbounded
from torchrl.envs import EnvBase

from torchrl_ext.devices import CPU, Device
from torchrl_ext.envs import spaces as specs
from torchrl_ext.errors import UsageError

Key = tuple[str, ...]
Columns = dict[Key, Any]  # Tensors, or NumPy's views of them.
InfoKeys = Sequence[str] | Mapping[str, Sequence[int]]

ALL = slice(None)


class Adapter(EnvBase):
    """An env that copies a simulator's results into given memory, such as the collector's.

    A subclass has `advance` and `restart`, and both report what they observe through `store`. All
    that it reports is copied at once, so the simulator may reuse its buffers.

    Args:
        num_envs: The batch size.
        device: Where the env's tensors lie.
        observation_space: Of one env.
        action_space: Of one env.
        info_keys: Dotted names of entries of `info` to store, or their shapes by name.
        home: Where the simulator runs, if not on `device`.

    Attributes:
        unguarded: Whether a step is sure to run no user code and to draw nothing from torch.
    """

    unguarded = False

    def __init__(
        self,
        num_envs: int,
        device: Device,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        info_keys: InfoKeys = (),
        home: Device | None = None,
    ) -> None:
        at = device.torch
        super().__init__(batch_size=[num_envs], device=at)
        self.home = home or device
        self.spaces = observation_space, action_space
        self.info_shapes = specs.info_shapes(info_keys)
        self.observation_spec = specs.observation_spec(
            observation_space, self.info_shapes, num_envs, at
        )
        self.action_spec = specs.action_spec(action_space, num_envs, at)
        self.reward_spec = Unbounded((num_envs, 1), device=at)
        self.done_spec = specs.flag_specs(num_envs, at)
        self.first_action = specs.first_value(action_space)
        self._parts = specs.observation_parts(observation_space)
        self._observed = self._views(self._zeros(self.full_observation_spec))
        # Where the simulator has already begun the next episode, and what it showed of it.
        self._ahead = self.view(torch.zeros(num_envs, dtype=torch.bool, device=self.home.torch))
        self._starts: Columns = {}
        self._seeds: list[int | None] = [None] * num_envs
        self.is_closed = False

    def advance(self, action: Any) -> tuple[Any, Any, Any]:
        """Step every env and `store` the result. Returns reward, terminated and truncated."""
        raise NotImplementedError

    def restart(self, mask: Any, seeds: list[int | None]) -> None:
        """Reset the envs in the mask and `store` them. Those with a seed start that stream."""
        raise NotImplementedError

    def release(self) -> None:
        """Free the simulator."""

    def view(self, tensor: Tensor) -> Any:
        """The tensor's memory, in the form that the simulator speaks."""
        return tensor

    def put(self, column: Any, rows: Any, values: Any) -> None:
        column[rows] = torch.as_tensor(values, dtype=column.dtype, device=column.device)

    def blend(self, column: Any, mask: Any, values: Any) -> None:
        """Copy the rows of the mask. Indexing by it would make the host wait for a card."""
        column.copy_(torch.where(mask.view(-1, *[1] * (column.ndim - 1)), values, column))

    def store(self, observation: Any, info: Any, rows: Any = ALL) -> None:
        """Take the observations of just the envs in `rows`, and the `info` of all."""
        self._write(self._observed, observation, info, rows)

    def store_autoreset(self, observation: Any, info: Any, ended: Any) -> None:
        """Take a step of a simulator that has already reset the envs that `ended`.

        It leaves their rows alone: their final observations are for a call of `store`.
        """
        self.keep_starts(observation, info, ended)
        going_on = ~ended
        for key, column in self._observed.items():
            self.blend(column, going_on, self._starts[key])

    def keep_starts(self, observation: Any, info: Any, ended: Any) -> None:
        """Keep the first observations of the next episodes, until TorchRL asks for the reset."""
        self._starts = self._starts or self._views(self._zeros(self.full_observation_spec))
        self._write(self._starts, observation, info, ALL)
        self._ahead[:] = ended

    def take_starts(self, mask: Any) -> Any:
        """Show the kept starts of the envs in the mask. Returns the envs of it that have none."""
        if not self._starts:
            return mask
        begun, others = mask & self._ahead, mask & ~self._ahead
        self._ahead[:] = self._ahead & ~begun
        for key, column in self._observed.items():
            self.blend(column, begun, self._starts[key])
        return others

    def look_up(self, info: Any, name: str) -> tuple[Any, Any] | None:
        """An entry's values for all envs, and which of them have one. None if none has."""
        present = True
        for part in (name,) if name in info else name.split("."):
            if not isinstance(info, Mapping) or part not in info:
                return None
            info, present = info[part], info.get(f"_{part}", present)
        return info, present

    def step_into(self, action: Any, out: Columns) -> None:
        """Step every env, and fill in the observations, the reward and the done flags."""
        if self._starts:
            self._ahead[:] = False
        results = self.advance(action)
        for name, values in zip(("reward", "terminated", "truncated"), results, strict=True):
            self.put(out[name,], (ALL, 0), values)
        out["done",][:] = out["terminated",] | out["truncated",]
        for key, column in self._observed.items():
            out[key][:] = column

    def reset_into(self, mask: Any, out: Columns) -> None:
        """Reset the envs in the mask, and fill in the observations of all."""
        if (mask := self.take_starts(mask)).any():
            seeds = self._seeds
            if seeds.count(None) < len(seeds):
                pairs = list(zip(seeds, mask.tolist(), strict=True))
                seeds = [seed if due else None for seed, due in pairs]
                self._seeds = [None if due else seed for seed, due in pairs]
            self.restart(mask, seeds)
        for key, column in out.items():
            column[:] = self._observed.get(key, False)

    def seed_each(self, seeds: list[int | None]) -> None:
        """Give each env the seed for its next reset."""
        self._seeds, self._ahead[:] = seeds, False

    def close(self, *, raise_if_closed: bool = True) -> None:
        if not self.is_closed:
            self.is_closed = True
            self.release()

    def columns(self, *, reward: bool) -> dict[Key, Tensor]:
        """Memory for the results of a step, or without the reward for those of a reset."""
        rewards = [self.full_reward_spec] * reward
        return self._zeros(self.full_observation_spec, self.full_done_spec, *rewards)

    def _set_seed(self, seed: int | None) -> None:
        if seed is not None:  # Hashed, so that the envs of neighbouring seeds share no stream.
            words = np.random.SeedSequence(seed).generate_state(len(self._seeds))
            self.seed_each((words >> 1).tolist())

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        out, action = self.columns(reward=True), tensordict.get("action").detach()
        self.step_into(self.view(action.to(self.home.torch)), self._views(out))
        return self._result(out)

    def _reset(self, tensordict: TensorDictBase | None = None, **kwargs: Any) -> TensorDictBase:
        mask = None if tensordict is None else tensordict.get("_reset", None)
        mask = torch.ones(self.batch_size, dtype=torch.bool) if mask is None else mask.reshape(-1)
        out = self.columns(reward=False)
        self.reset_into(self.view(mask.to(self.home.torch)), self._views(out))
        return self._result(out)

    def _write(self, columns: Columns, observation: Any, info: Any, rows: Any) -> None:
        for key, path, first in self._parts:
            values = observation
            for name in path:
                values = values[name]
            self.put(columns[key], rows, values if first is None else np.asarray(values) - first)
        for name, shape in self.info_shapes.items():
            column, present = columns["info", name], columns["has_info", name]
            column[rows], present[rows] = 0, False
            if (found := self.look_up(info, name)) is not None:
                values, given = (
                    self._per_env(name, *x) for x in ((found[0], shape), (found[1], ()))
                )
                self.put(column, rows, values.reshape(column.shape)[rows])
                self.put(present, rows, given.reshape(present.shape)[rows])

    def _per_env(self, name: str, values: Any, shape: tuple[int, ...]) -> Any:
        try:
            if self.home != CPU and isinstance(values, int | float):  # This needs no upload.
                values = torch.full((), float(values), device=self.home.torch)
            tensor = torch.as_tensor(values, device=self.home.torch)
            size = (len(self._seeds), *shape)
            return self.view(tensor.expand(size) if tensor.ndim == 0 else tensor.reshape(size))
        except (TypeError, ValueError, RuntimeError):
            raise UsageError(
                f"info[{name!r}] does not hold numbers of shape {list(shape)} for each env. "
                f"For an array, give its shape: info_keys={{{name!r}: [...]}}."
            ) from None

    def _zeros(self, *composites: Composite) -> dict[Key, Tensor]:
        return {
            (key,) if isinstance(key, str) else key: torch.zeros(
                leaf.shape, dtype=leaf.dtype, device=self.home.torch
            )
            for spec in composites
            for key, leaf in spec.items(True, True)
        }

    def _views(self, tensors: dict[Key, Tensor]) -> Columns:
        return {key: self.view(tensor) for key, tensor in tensors.items()}

    def _result(self, tensors: dict[Key, Tensor]) -> TensorDictBase:
        moved = {key: tensor.to(self.device) for key, tensor in tensors.items()}
        return TensorDict(moved, self.batch_size, self.device)


class ArrayAdapter(Adapter):
    """For a simulator that runs on the host and speaks NumPy."""

    def __init__(
        self,
        num_envs: int,
        device: Device,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        info_keys: InfoKeys = (),
    ) -> None:
        super().__init__(num_envs, device, observation_space, action_space, info_keys, CPU)
        self._shifted = bool(np.any(self.first_action))

    def view(self, tensor: Tensor) -> np.ndarray:
        return tensor.numpy()

    def put(self, column: np.ndarray, rows: Any, values: Any) -> None:
        column[rows] = values

    def blend(self, column: np.ndarray, mask: np.ndarray, values: np.ndarray) -> None:
        column[mask] = values[mask]

    def encode(self, action: np.ndarray) -> np.ndarray:
        """A copy of the actions, as the action space has them."""
        return (action + self.first_action if self._shifted else action).astype(
            self.spaces[1].dtype
        )


def take(batch: Any, rows: Any) -> Any:
    """Some envs' part of an observation, which may be a nested dict."""
    if isinstance(batch, Mapping):
        return {name: take(part, rows) for name, part in batch.items()}
    return batch[rows]
