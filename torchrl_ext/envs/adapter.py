"""What all adapters of simulators share: the specs, the order of steps and resets, and `info`."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, partial
from typing import Any, ClassVar

import numpy as np
import torch
from gymnasium import spaces
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.data import Composite, Unbounded
from torchrl.envs import EnvBase

from torchrl_ext.devices import CPU, Device
from torchrl_ext.envs import goals, infos, state
from torchrl_ext.envs import spaces as specs
from torchrl_ext.envs.conversion import ActionEncoder, as_array, fitted, from_env, pick
from torchrl_ext.envs.extras import Extra
from torchrl_ext.envs.infos import InfoKeys
from torchrl_ext.envs.spaces import Entry, Key, as_key
from torchrl_ext.envs.unwrapping import overrides
from torchrl_ext.errors import UsageError
from torchrl_ext.fusion import Shortcut, UnguardedCall

Columns = dict[Key, Any]  # Tensors, or NumPy's views of them.

ALL = slice(None)


class SpacesEnv(EnvBase):
    """A batch of envs whose specs follow from Gymnasium's spaces.

    Args:
        num_envs: The batch size.
        device: Where the env's tensors lie.
        observation_space: The observation space of one env.
        action_space: The action space of one env.
        info_keys: Dotted names of entries of `info` to store, or their shapes by name.
        leave_out: Dotted names of entries of the observation to drop.

    Attributes:
        observation_entries: The arrays of an observation.
        action_entries: The arrays of an action.
        extras: What fills in each further observation that the trainer has asked for, by name.
    """

    def __init__(
        self,
        num_envs: int,
        device: Device,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        info_keys: InfoKeys = (),
        leave_out: Sequence[str] = (),
    ) -> None:
        at = device.torch
        super().__init__(batch_size=[num_envs], device=at)
        self.spaces = observation_space, action_space
        self.info_shapes, self.leave_out = infos.info_shapes(info_keys), leave_out
        self.observation_entries = entries = specs.observation_entries(observation_space, leave_out)
        self.action_entries = specs.action_entries(action_space)
        self.observation_spec = specs.observation_spec(entries, self.info_shapes, num_envs, at)
        self.full_action_spec = specs.action_spec(self.action_entries, num_envs, at)
        self.reward_spec = Unbounded((num_envs, 1), device=at)
        self.done_spec = specs.flag_specs(num_envs, at)
        self.extras: dict[str, Extra] = {}
        self.is_closed = False

    def set_extra(self, name: str, extra: Extra | None) -> None:
        """Add an observation, or with None take it away."""
        spec = self.observation_spec.clone()
        if extra is not None:
            self.extras[name], spec[name] = extra, extra.spec(self.batch_size[0], self.device)
        elif name in self.extras:
            del self.extras[name], spec[name]
        self.observation_spec = spec

    def audit(self) -> None:
        """Between batches: make any check for which a step would have to read a value."""

    def on_trial(self) -> AbstractContextManager[None]:
        """Around steps and resets that do not count. An env that can takes them back."""
        return nullcontext()

    def judge_goals(self, method: str, achieved: Any, desired: Any) -> np.ndarray | None:
        """A method such as `compute_reward` of the first env, as `goals.judge` calls it."""
        simulator = self.first_simulator()
        return goals.judge(simulator, self.observation_entries, method, achieved, desired)

    def first_simulator(self) -> Any:
        """The first env's own object, or one like it, if there is any in this process."""
        return None


class Adapter(SpacesEnv):
    """An env that copies a simulator's results into given memory, such as the collector's.

    A subclass has `advance` and `restart`, and both report what they observe through `store`. All
    that it reports is copied at once, so the simulator may reuse its buffers.

    Args:
        home: Where the simulator runs, if neither on `fixed_home` nor on `device`.

    Attributes:
        fixed_home: The only device on which the simulator can run, if it has no choice.
    """

    fixed_home: ClassVar[Device | None] = None

    def __init__(
        self,
        num_envs: int,
        device: Device,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        info_keys: InfoKeys = (),
        leave_out: Sequence[str] = (),
        home: Device | None = None,
    ) -> None:
        super().__init__(num_envs, device, observation_space, action_space, info_keys, leave_out)
        self.home = home or self.fixed_home or device
        self._observed = self._views(self._zeros(self.full_observation_spec))
        # Where the simulator has already begun the next episode, and what it showed of it.
        self._ahead = self.view(torch.zeros(num_envs, dtype=torch.bool, device=self.home.torch))
        self._starts: Columns = {}
        self._seeds: list[int | None] = [None] * num_envs

    def advance(self, action: Any) -> tuple[Any, Any, Any]:
        """Step every env and `store` the result. Returns reward, terminated and truncated."""
        raise NotImplementedError

    def restart(self, mask: Any, seeds: list[int | None]) -> None:
        """Reset the envs in the mask and `store` them. An env with a seed is seeded first."""
        raise NotImplementedError

    def release(self) -> None:
        """Free the simulator."""

    def is_unguarded(self) -> bool:
        """Whether a step is sure to run no user code and to draw nothing from torch."""
        return False

    def shortcut(self, method: str, inputs: Columns, outputs: Columns) -> Shortcut | None:
        """For the collector: a method as a call from some tensors into others, if it can be one."""
        key = {"_step": self.action_entries[0].key, "_reset": ("_reset",)}.get(method)
        if key not in inputs or overrides(self, Adapter, method):
            return None
        given = inputs[key]
        if any(tensor.device != self.home.torch for tensor in (given, *outputs.values())):
            return None
        if method == "_step":
            bind = UnguardedCall if self.is_unguarded() else partial
            return bind(self.step_into, self.action_from(inputs), self._views(outputs))
        if not given.is_contiguous():
            return None
        return partial(self.reset_into, self.view(given.view(-1)), self._views(outputs))

    def track_starts(self) -> bool:
        """Before the first step: give the observation "is_init". Says whether it can."""
        return False

    def track_masks(self) -> None:
        """Before the first step: give the extra `ACTION_MASKS`, if the simulator has such masks."""

    def track_own_returns(self) -> list[str]:
        """Before the first step: give `OWN_REWARD` and `OWN_DONE` where they differ from a step's.

        Returns a warning for each way in which returns will still not be the env's own.
        """
        return []

    def set_extra(self, name: str, extra: Extra | None) -> None:
        if extra is None and name not in self.extras:
            return
        super().set_extra(name, extra)
        if extra is None:
            del self._observed[name,]
        else:
            self._observed[name,] = self.view(self._zeros(self.observation_spec)[name,])
        self._starts = {}

    def extra_sizes(self) -> dict[str, tuple[int, torch.dtype]]:
        return {name: (extra.size, extra.dtype) for name, extra in self.extras.items()}

    def keep_log_totals(self) -> None:
        """From now on, sum up what the simulator logs, for `take_log_totals`."""

    def take_log_totals(self) -> dict[str, Tensor]:
        """The weighted sum and the weight of each logged term since the last call."""
        return {}

    def simulators(self) -> list[Any]:
        """The simulator's own objects: one for each env, one for all, or none."""
        return []

    def first_simulator(self) -> Any:
        return next(iter(self.simulators()), None)

    def save_envs(self) -> list[dict[str, Any]]:
        """The state of each of `simulators`. Nothing, if none has any."""
        saved = list(map(state.save_layers, self.simulators()))
        return saved if any(saved) else []

    def load_envs(self, saved: list[dict[str, Any]], frozen: bool) -> None:
        """Load what `save_envs` gave, with an item for each env."""
        for simulator, each in zip(self.simulators(), saved, strict=False):
            state.load_layers(simulator, each, frozen)

    def set_on_envs(self, name: str, value: Any) -> None:
        for simulator in self.simulators() or [self]:
            state.set_on_layers(simulator, name, value)

    def render(self) -> Any:
        """A picture of the first env, or None."""
        simulators = self.simulators()
        return simulators[0].render() if simulators else None

    def render_metadata(self) -> dict[str, Any]:
        """Gymnasium's `metadata` of what `render` draws, such as its "render_fps"."""
        return getattr((self.simulators() or [self])[0], "metadata", {})

    def action_from(self, tensors: Any) -> Any:
        """What `step_into` takes, from tensors by key: one array, or for several a dict by key."""
        if not self.action_entries[0].path:
            return self.view(tensors["action",].detach().to(self.home.torch))
        keys = (entry.key for entry in self.action_entries)
        return {key: self.view(tensors[key].detach().to(self.home.torch)) for key in keys}

    def view(self, tensor: Tensor) -> Any:
        """The tensor's memory, in the form that the simulator speaks."""
        return tensor

    def checked(self, values: Any, shape: tuple[int, ...], what: str) -> Any:
        """What the simulator gave for a batch of envs, in its form of memory and in this shape."""
        return fitted(torch.as_tensor(values, device=self.home.torch), shape, 1, what)

    def put(self, column: Any, rows: Any, values: Any) -> None:
        column[rows] = values.to(column.dtype)

    def blend(self, column: Any, mask: Any, values: Any) -> None:
        """Copy the rows of the mask. Indexing by it would make the host wait for a GPU."""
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
        return infos.look_up(info, name)

    def step_into(self, action: Any, out: Columns) -> None:
        """Step every env, and fill in the observations, the reward and the done flags."""
        if self._starts:
            self._ahead[:] = False
        self.store_outcome(self.advance(action), out)
        out["done",][:] = out["terminated",] | out["truncated",]
        for name, extra in self.extras.items():
            flags = out["terminated",][:, 0], out["truncated",][:, 0]
            extra.after_step(self._observed[name,], *flags)
        for key, column in self._observed.items():
            out[key][:] = column

    def store_outcome(self, results: tuple[Any, Any, Any], out: Columns) -> None:
        """Check and store what `advance` has returned."""
        for name, values in zip(("reward", "terminated", "truncated"), results, strict=True):
            column = out[name,]
            self.put(column, (ALL, 0), self.checked(values, column.shape[:1], f"a {name}"))

    def reset_into(self, mask: Any, out: Columns) -> None:
        """Reset the envs in the mask, and fill in the observations of all."""
        begun, mask = mask, self.take_starts(mask)
        if mask.any():
            seeds = self._seeds
            if seeds.count(None) < len(seeds):
                pairs = list(zip(seeds, mask.tolist(), strict=True))
                seeds = [seed if due else None for seed, due in pairs]
                self._seeds = [None if due else seed for seed, due in pairs]
            self.restart(mask, seeds)
        for name, extra in self.extras.items():
            extra.after_reset(self._observed[name,], begun)
        for key, column in out.items():
            column[:] = self._observed.get(key, False)

    def seed_each(self, seeds: list[int | None]) -> None:
        """Give each env the seed for its next reset."""
        self._seeds, self._ahead[:] = seeds, False
        for extra in self.extras.values():
            extra.before_seeding()

    def close(self, *, raise_if_closed: bool = True) -> None:
        if not self.is_closed:
            self.is_closed = True
            self.release()

    def columns(self, *, reward: bool) -> dict[Key, Tensor]:
        """Memory for the results of a step, or without the reward for those of a reset."""
        tensors = self._zeros(self.full_observation_spec) | self._zeros(self.full_done_spec)
        return tensors | self._zeros(self.full_reward_spec) if reward else tensors

    def _set_seed(self, seed: int | None) -> None:
        if seed is not None:  # Hashed, so that the envs of neighbouring seeds share no stream.
            words = np.random.SeedSequence(checked_seed(seed)).generate_state(len(self._seeds))
            self.seed_each((words >> 1).tolist())

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        out = self.columns(reward=True)
        self.step_into(self.action_from(tensordict), self._views(out))
        return self._result(out)

    def _reset(self, tensordict: TensorDictBase | None = None, **kwargs: Any) -> TensorDictBase:
        mask = None if tensordict is None else tensordict.get("_reset", None)
        if mask is None:
            mask = torch.ones(self.batch_size, dtype=torch.bool, device="cpu")
        out = self.columns(reward=False)
        self.reset_into(self.view(mask.reshape(-1).to(self.home.torch)), self._views(out))
        return self._result(out)

    def _write(self, columns: Columns, observation: Any, info: Any, rows: Any) -> None:
        count = len(self._seeds)
        for entry in self.observation_entries:
            column = columns[entry.key]
            shape = column.shape if rows is ALL else (int(rows.sum()), *entry.shape)
            values = self.checked(pick(observation, entry.path), shape, described(entry))
            self.put(column, rows, from_env(entry, values))
        for name, info_shape in self.info_shapes.items():
            column, present = columns["info", name], columns["has_info", name]
            column[rows], present[rows] = 0, False
            if (found := self.look_up(info, name)) is not None:
                values, has_value = found
                tensor = infos.read_all(name, values, info_shape, count, self.home.torch)
                given = tensor.isfinite().reshape(count, -1).all(1, keepdim=True)
                if has_value is not True:
                    given &= infos.read_all(name, has_value, (), count, self.home.torch) != 0
                tensor = tensor.where(given.view(-1, *[1] * (tensor.ndim - 1)), 0)
                self.put(column, rows, self.view(tensor.detach())[rows])
                self.put(present, rows, self.view(given)[rows])

    def _zeros(self, spec: Composite) -> dict[Key, Tensor]:
        zeros = partial(torch.zeros, device=self.home.torch)
        return {as_key(key): zeros(x.shape, dtype=x.dtype) for key, x in spec.items(True, True)}

    def _views(self, tensors: dict[Key, Tensor]) -> Columns:
        return {key: self.view(tensor) for key, tensor in tensors.items()}

    def _result(self, tensors: dict[Key, Tensor]) -> TensorDictBase:
        moved = {key: tensor.to(self.device) for key, tensor in tensors.items()}
        return TensorDict(moved, self.batch_size, self.device)


class ArrayAdapter(Adapter):
    """For a simulator that runs on the host and speaks NumPy."""

    fixed_home = CPU

    @cached_property
    def encode(self) -> ActionEncoder:
        return ActionEncoder(self.spaces[1], self.action_entries)

    def view(self, tensor: Tensor) -> np.ndarray:
        return tensor.numpy()

    def checked(self, values: Any, shape: tuple[int, ...], what: str) -> np.ndarray:
        return fitted(as_array(values, what), shape, 1, what)

    def put(self, column: np.ndarray, rows: Any, values: Any) -> None:
        if values.dtype.kind == "f" and column.dtype.kind in "iu" and (values % 1 != 0).any():
            raise UsageError(
                "The env gave fractions for an observation whose space holds whole numbers. "
                "Give the space a float dtype, or return whole numbers."
            )
        column[rows] = values

    def blend(self, column: np.ndarray, mask: np.ndarray, values: np.ndarray) -> None:
        column[mask] = values[mask]


def checked_seed(seed: Any) -> int:
    """NumPy hashes no other, and `random` takes none of NumPy's integers."""
    if not isinstance(seed, int | np.integer) or seed < 0:
        raise UsageError(f"seed must be a whole number of at least 0, not {seed!r}.")
    return int(seed)


def first_seed(seeds: list[int | None]) -> int | None:
    """The seed for a simulator that has one generator for all of its envs."""
    return next((seed for seed in seeds if seed is not None), None)


def described(entry: Entry) -> str:
    return f"an observation {entry.name!r}" if entry.path else "an observation"
