"""The base class for a task on MuJoCo's physics."""

from __future__ import annotations

import inspect
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.data import Bounded, Categorical, Composite, Unbounded
from torchrl.envs import EnvBase

from torchrl_ext.devices import Device, resolve_device
from torchrl_ext.envs import infos
from torchrl_ext.envs.after_init import AfterInit
from torchrl_ext.envs.infos import InfoKeys
from torchrl_ext.envs.mujoco.model import load_model, update_constants
from torchrl_ext.envs.mujoco.physics import FLAG, Physics
from torchrl_ext.envs.spaces import RESERVED, flag_specs
from torchrl_ext.envs.task_state import only_for, rehearse
from torchrl_ext.errors import UsageError, expand, nearest
from torchrl_ext.fusion import HostKernel

# The layout of the rows depends on these.
FIXED = frozenset({"xml_file", "data_fields", "model_fields", "model", "data", "before"})
SET_LATER = ("_inherited", "_timestep", "_is_spec_locked")
HOST_ARRAYS = (np.ndarray, list, tuple)


class MuJoCoEnv(EnvBase, metaclass=AfterInit):
    """Copies of one MJCF model, each an env. A task has an `xml_file`, `observe` and `score`.

    It may also define `act`, `randomize` and `info`, and draw from `uniform`. Written in torch,
    they fuse around the physics. The class itself serves as a `py:` factory. Actions lie in the
    actuators' ranges.

    Args:
        num_envs: How many worlds.
        device: Where its results lie. The physics and the task run on the CPU, in float64.
        info_keys: The entries of `info()` to store, or their shapes by name. An array without a
            shape gives its mean.
        **settings: New values for attributes of the class, those of the task included.

    Attributes:
        xml_file: The model. In a class, a path from that class's file.
        frame_skip: MuJoCo's steps in each of the env's.
        max_episode_steps: The time limit.
        data_fields: The fields of MjData that the task reads, beyond the state.
        model_fields: The fields of MjModel that each env has its own values of, as "body_mass".
        default_camera_config: Attributes of the camera, as in Gymnasium.
        data: Those fields and the state (qpos, qvel, ctrl, time...), with the envs first.
        before: `data` as it was before the last step. After a reset it equals `data`.
        steps: How many steps each env's episode has had, as [envs, 1]. The env counts them.
        dt: The seconds of one step.
        model: The MjModel. The task's constructor may edit it. Later edits are refused.
        generator: For `randomize` to draw from, so that seeds reproduce.

    Examples:
        >>> from gymnasium.envs.mujoco.mujoco_env import expand_model_path
        >>> from torchrl_ext.envs.mujoco import MuJoCoEnv
        >>> class Balance(MuJoCoEnv):
        ...     def observe(self):
        ...         return {"position": self.data.qpos, "velocity": self.data.qvel}
        ...     def score(self, action):
        ...         angle = self.data.qpos[:, 1]
        ...         return angle.cos(), angle.abs() > 0.2
        >>> env = Balance(4, xml_file=expand_model_path("inverted_pendulum.xml"))
        >>> env.reset()["position"].shape
        torch.Size([4, 2])
    """

    xml_file: str | Path = ""
    frame_skip = 1
    max_episode_steps = 1000
    data_fields: Sequence[str] = ()
    model_fields: Sequence[str] = ()
    default_camera_config: ClassVar[dict[str, Any]] = {}
    _has_frame_skip = True  # Or else TorchRL would repeat each step that often.
    _timestep = 0.0  # Until the model is final.

    def __init__(
        self,
        num_envs: int,
        device: str | torch.device | Device = "cpu",
        info_keys: InfoKeys = (),
        **settings: Any,
    ) -> None:
        own = {*vars(self), *settings}
        super().__init__(batch_size=[num_envs], device=resolve_device(device).torch)
        self._configure(settings)
        path = self._model_path(given="xml_file" in settings)
        self.model = load_model(path, self.model_fields)
        self._physics = physics = self._make_physics()
        self._pose: HostKernel | None = None
        self._first = torch.tensor(physics.first, device="cpu")
        self._rows, self._rows_before = self._first.clone(), self._first.clone()
        self.data, self.before = (Fields(physics, r) for r in (self._rows, self._rows_before))
        self.steps = torch.zeros(num_envs, 1, dtype=torch.int64, device="cpu")
        self._clock = torch.zeros(num_envs, dtype=torch.int64, device="cpu")
        self._diverged_at = torch.zeros_like(self._clock)
        seed = int(torch.randint(1 << 62, (), device="cpu"))
        self.generator = torch.Generator().manual_seed(seed)
        self.metadata = {"render_fps": self._frame_rate()}
        self._info_shapes = infos.info_shapes(info_keys)
        self.action_spec = self._actuator_spec = self._actuator_ranges()
        self.reward_spec = Unbounded((num_envs, 1), device=self.device)
        self.done_spec = flag_specs(num_envs, self.device)
        self.is_closed = False
        self._inherited = frozenset({*vars(self), *SET_LATER}) - own

    def __setattr__(self, name: str, value: Any) -> None:
        if name in FIXED and "_inherited" in vars(self) and value != getattr(self, name):
            raise UsageError(
                f"{name} cannot be replaced once the worlds are built. Set xml_file, data_fields "
                "and model_fields in the class or in env.kwargs, and edit the others in place."
            )
        if name == "frame_skip" and "_physics" in vars(self):
            self._physics.frame_skip = self.__dict__[name] = _whole_number(name, value)
            self.metadata["render_fps"] = self._frame_rate()
        else:
            super().__setattr__(name, value)

    @property
    def dt(self) -> float:
        return (self._timestep or self._draft_timestep()) * self.frame_skip

    @dt.setter
    def dt(self, value: float) -> None:
        self._check_dt(value)

    def observe(self) -> Tensor | Mapping[str, Tensor]:
        """The observations of all envs."""
        raise NotImplementedError

    def score(self, action: Tensor) -> tuple[Tensor, Tensor]:
        """After a step: the reward of each env, and whether it has terminated."""
        raise NotImplementedError

    def act(self, action: Tensor) -> None:
        """Write the controls in place."""
        self.data.ctrl[:] = action

    def randomize(self) -> None:
        """Vary `data`, which is as the model has it, and the task's own tensors, for all envs.

        Only the envs that reset keep their new rows.
        """

    def info(self) -> Mapping[str, Tensor]:
        """After a step: further values of each env, by name, of which `info_keys` chooses."""
        return {}

    def uniform(self, like: Tensor, low: float = -1.0, high: float = 1.0) -> Tensor:
        """Random numbers from `generator`, in the shape of a tensor."""
        return low + (high - low) * torch.rand(like.shape, generator=self.generator, device="cpu")

    def age_episodes(self, shares: Tensor) -> None:
        self.steps.copy_(shares[:, None] * self.max_episode_steps)

    def steps_to_divergence(self) -> Tensor:
        """The step, counted from 1, at which each env first diverged, or 0 if it has not.

        The count begins at a `reset()` without a mask. Episodes that end together do not clear it.
        """
        return self._diverged_at.clone()

    def physics_state(self) -> dict[str, Tensor]:
        """The worlds' rows under the names that checkpoints use. Loading writes into them."""
        rows = {"initial": self._first, "before": self._rows_before, "now": self._rows}
        return rows | {"clock": self._clock, "diverged_at": self._diverged_at}

    def render(self) -> np.ndarray:
        """A picture of the first env."""
        return self._physics.render(self._rows.numpy(), self.default_camera_config)

    def close(self, *, raise_if_closed: bool = True) -> None:
        self._physics.close()
        self.is_closed = True

    def _set_seed(self, seed: int | None) -> None:
        if seed is not None:
            self.generator.manual_seed(seed)

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        action = tensordict.get("action").detach().cpu().double()
        self._rows_before.copy_(self._rows)
        self.act(action)
        self._rows.copy_(self._physics.apply(self._rows))
        self.steps.add_(1)
        diverged = self._rows[:, FLAG] != 0
        self._clock.add_(1)
        is_first = diverged & (self._diverged_at == 0)
        self._diverged_at.copy_(torch.where(is_first, self._clock, self._diverged_at))
        reward, terminated = self.score(action)
        shapes = [tuple(getattr(each, "shape", ())) for each in (reward, terminated)]
        if not shapes[0] == shapes[1] == self.batch_size:
            raise UsageError(
                f"score gave the shapes {shapes[0]} and {shapes[1]}. It has to give one reward "
                "and one flag for each env."
            )
        terminated = (terminated.bool() | diverged).unsqueeze(-1)
        truncated = self.steps >= self.max_episode_steps
        flags = {"terminated": terminated, "truncated": truncated, "done": terminated | truncated}
        reward = torch.where(diverged, 0, reward).float().unsqueeze(-1)
        entries = {"reward": reward, **flags, **self._observations()}
        if self._info_shapes:
            entries |= self._infos(self.info())
        return TensorDict(entries, self.batch_size, self.device)

    def _reset(self, tensordict: TensorDictBase | None = None, **kwargs: Any) -> TensorDictBase:
        mask = None if tensordict is None else tensordict.get("_reset", None)
        if mask is None:
            mask = torch.ones_like(self.steps, dtype=torch.bool)
            self._clock.zero_()
            self._diverged_at.zero_()
        mask, kept = mask.cpu().reshape(-1, 1), self._rows.clone()
        steps = self.steps.masked_fill(mask, 0)
        # One block for both hooks, as `observe` may fill a history that `randomize` has emptied.
        with only_for(mask, self, self._inherited):
            self._rows.copy_(self._first)
            self.randomize()
            self._rows.copy_(torch.where(mask, self._rows, kept))
            if self._pose is not None:
                self._rows[:, FLAG:] = mask
                self._rows.copy_(self._pose.apply(self._rows))
            self._rows_before.copy_(torch.where(mask, self._rows, self._rows_before))
            self.steps.copy_(steps)
            entries = self._observations()
        for name, shape in self._info_shapes.items():
            entries["info", name] = torch.zeros(len(mask), *(shape or (1,)), device="cpu")
            entries["has_info", name] = torch.zeros_like(mask)
        return TensorDict(entries, self.batch_size, self.device)

    def _observations(self) -> dict[Any, Tensor]:
        seen = self.observe()
        seen = seen if isinstance(seen, Mapping) else {"observation": seen}
        if taken := RESERVED.intersection(seen):
            raise UsageError(f"TorchRL uses the name {min(taken)!r} itself. Rename it in observe.")
        for name, value in seen.items():
            if not isinstance(value, Tensor) or value.shape[:1] != self.batch_size:
                raise UsageError(f"observe has to give {name!r} as a tensor with the envs first.")
        return {name: value.to(torch.float32, copy=True) for name, value in seen.items()}

    def _infos(self, info: Mapping[str, Any]) -> dict[Any, Tensor]:
        count, entries = len(self.steps), {}
        for name, shape in self._info_shapes.items():
            if (found := infos.look_up(info, name)) is None:
                raise UsageError(f"This env has no info {name!r}. It has {', '.join(info)}.")
            values = infos.read_all(name, found[0], shape or None, count, self.steps.device)
            given = values.isfinite().reshape(count, -1).all(1, keepdim=True)
            entries["info", name] = values.where(given.view(-1, *[1] * (values.ndim - 1)), 0)
            entries["has_info", name] = given
        return entries

    def _after_init(self) -> None:
        """Take in the task's edits of the model, and learn the shapes of its observations."""

        def spec(value: Tensor) -> Any:
            flag = value.dtype is torch.bool
            return Categorical(2, value.shape, dtype=torch.bool) if flag else Unbounded(value.shape)

        self._refuse_early_values()
        if self._physics.watch.edited():
            update_constants(self.model)
            self._physics = self._make_physics()
            self._first.copy_(torch.from_numpy(self._physics.first))
            self.metadata["render_fps"] = self._frame_rate()
            if self.action_spec == self._actuator_spec:
                self.action_spec = self._actuator_ranges()
        if not self.action_spec.shape.numel():
            raise UsageError(
                f"{self.xml_file} has no actuator, so there is nothing to learn. Add one, or set "
                "self.action_spec in __init__ and apply the action in act."
            )
        self._timestep = self.model.opt.timestep
        self._check_dt(self.dt)
        if self.data_fields:
            self._pose = HostKernel("mj_forward", self._physics.bind_pose)
        first = rehearse(self._reset, self, self._inherited, self.generator)
        self._rows.copy_(self._first)
        self._rows_before.copy_(self._first)
        observed = {key: spec(value) for key, value in first.items(True, True)}
        observed |= dict(self.full_observation_spec.items(True, True))  # The task's own.
        self.observation_spec = Composite(observed, shape=self.batch_size).to(self.device)

    def _refuse_early_values(self) -> None:
        """Only a write of the task's own makes a model field in `data` differ from `before`."""
        for field in self.model_fields:
            name = field.replace(".", "_")
            if not torch.equal(getattr(self.data, name), getattr(self.before, name)):
                raise UsageError(
                    f"data.{name} was set in __init__, and each reset would undo that. Set it in "
                    f"randomize, or edit model.{field} for all envs."
                )

    def _make_physics(self) -> Physics:
        fields = self.data_fields, self.model_fields
        return Physics(self.model, self.batch_size[0], self.frame_skip, *fields)

    def _draft_timestep(self) -> float:
        """Apart from `dt`, as a step whose code mentions the MjModel cannot fuse."""
        return self.model.opt.timestep

    def _frame_rate(self) -> int:
        return max(1, round(1 / self.dt))

    def _check_dt(self, value: float) -> None:
        is_built = "_physics" in vars(self)
        if not (is_built and math.isclose(value, self.model.opt.timestep * self.frame_skip)):
            raise UsageError(
                "dt follows from the model's timestep and frame_skip. Set frame_skip, or "
                "model.opt.timestep in __init__."
            )

    def _actuator_ranges(self) -> Bounded:
        limited = self.model.actuator_ctrllimited[:, None]
        ranges = np.where(limited, self.model.actuator_ctrlrange, [-math.inf, math.inf])
        bounds = torch.tensor(ranges.T, dtype=torch.float32, device="cpu")
        low, high = bounds[:, None].repeat(1, self.batch_size[0], 1)
        return Bounded(low, high, low.shape, self.device)

    def _configure(self, settings: dict[str, Any]) -> None:
        own = (vars(cls) for cls in type(self).__mro__ if issubclass(cls, MuJoCoEnv))
        known = {
            name: default
            for members in reversed(list(own))
            for name, default in members.items()
            if name[0] != "_" and not (callable(default) or isinstance(default, property))
        }
        for name, value in settings.items():
            if name not in known:
                raise UsageError(
                    f"{type(self).__name__} takes no {name!r}.{nearest(name, known)} "
                    f"It takes {', '.join(known)}."
                )
            setattr(self, name, value)
        for name in ("frame_skip", "max_episode_steps"):
            _whole_number(name, getattr(self, name))

    def _model_path(self, given: bool) -> Path:
        if not self.xml_file:
            raise UsageError(f"{type(self).__name__} needs an xml_file.")
        owner = next(cls for cls in type(self).__mro__ if "xml_file" in vars(cls))
        path = expand(self.xml_file)
        return path if given or path.is_absolute() else Path(inspect.getfile(owner)).parent / path


def _whole_number(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < 1:
        raise UsageError(f"{name} must be a whole number of at least 1, not {value!r}.")
    return int(value)


class Fields:
    """Views of the worlds' rows, by name. "opt.gravity" becomes `opt_gravity`.

    Assigning to a field writes into it, as the physics reads only the rows.
    """

    def __init__(self, physics: Physics, rows: Tensor) -> None:
        for name, (columns, shape) in physics.places.items():
            vars(self)[name.replace(".", "_")] = rows[:, columns].view(len(rows), *shape)

    def __setattr__(self, name: str, value: Any) -> None:
        if value is not (field := getattr(self, name)):
            field[...] = field.new_tensor(value) if isinstance(value, HOST_ARRAYS) else value

    def __getattr__(self, name: str) -> Tensor:
        raise AttributeError(
            f"This env keeps no field {name!r}. List it in data_fields or model_fields."
        )
