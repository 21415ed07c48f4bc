"""`mujoco:` envs: Gymnasium's v5 tasks, with its models and the names of its arguments."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

import gymnasium
import torch
from torch import Tensor
from torchrl.envs import EnvBase

from torchrl_ext.devices import Device
from torchrl_ext.envs.mujoco.env import MuJoCoEnv
from torchrl_ext.errors import UsageError, nearest

ASSETS = Path(gymnasium.__file__).parent / "envs/mujoco/assets"
Terms = dict[str, Tensor]


def between(values: Tensor, bounds: Sequence[float]) -> Tensor:
    return (bounds[0] < values) & (values < bounds[1])


class GymnasiumTask(MuJoCoEnv):
    """Its reward is the sum of some terms, which `info` gives too."""

    reset_noise_scale = 0.1
    _normal_velocities = False

    def terms(self) -> Terms:
        raise NotImplementedError

    def fallen(self) -> Tensor:
        return torch.zeros(self.batch_size, dtype=torch.bool, device="cpu")

    def score(self, action: Tensor) -> tuple[Tensor, Tensor]:
        first, *others = self.terms().values()
        return sum(others, first), self.fallen()

    def info(self) -> Terms:
        return self.terms()

    def randomize(self) -> None:
        qpos, qvel, scale = self.data.qpos, self.data.qvel, self.reset_noise_scale
        qpos += scale * self.uniform(qpos)
        if self._normal_velocities:
            qvel += scale * torch.randn(qvel.shape, generator=self.generator, device="cpu")
        else:
            qvel += scale * self.uniform(qvel)

    def _after_init(self) -> None:
        """`info` needs no step here, so a wrong key is refused at once."""
        super()._after_init()
        self._infos(self.info())

    def _model_path(self, given: bool) -> Path:
        """As in Gymnasium, a name that does not begin as a path does is one of its own files."""
        own = not str(self.xml_file).startswith((".", "/", "~"))
        return ASSETS / self.xml_file if own else super()._model_path(given=True)


class Locomotion(GymnasiumTask):
    """Is paid for its speed along x."""

    forward_reward_weight = 1.0
    ctrl_cost_weight = 0.1
    exclude_current_positions_from_observation = True
    _axes = "x"  # The axes along the ground, whose positions come first in qpos.

    def place(self, data: Any) -> Tensor:
        return data.qpos[:, : len(self._axes)]

    def velocity(self) -> Tensor:
        return (self.place(self.data) - self.place(self.before)) / self.dt

    def parts(self) -> list[Tensor]:
        """The parts of the observation that follow the positions."""
        return [self.data.qvel]

    def observe(self) -> Tensor:
        skipped = len(self._axes) if self.exclude_current_positions_from_observation else 0
        return torch.cat([self.data.qpos[:, skipped:], *(x.flatten(1) for x in self.parts())], 1)

    def terms(self) -> Terms:
        return {
            "reward_forward": self.forward_reward_weight * self.velocity()[:, 0],
            "reward_ctrl": -self.ctrl_cost_weight * self.data.ctrl.square().sum(1),
        }

    def info(self) -> Terms:
        found, velocity = self.terms(), self.velocity()
        for index, axis in enumerate(self._axes):
            found[f"{axis}_position"] = self.data.qpos[:, index]
            found[f"{axis}_velocity"] = velocity[:, index]
        return found


class HalfCheetah(Locomotion):
    xml_file, frame_skip = "half_cheetah.xml", 5
    _normal_velocities = True


class Swimmer(Locomotion):
    xml_file, frame_skip = "swimmer.xml", 4
    ctrl_cost_weight = 1e-4
    _axes = "xy"


class Upright(Locomotion):
    """Is also paid for staying healthy."""

    healthy_reward = 1.0
    terminate_when_unhealthy = True

    def healthy(self) -> Tensor:
        raise NotImplementedError

    def fallen(self) -> Tensor:
        return ~self.healthy() if self.terminate_when_unhealthy else super().fallen()

    def terms(self) -> Terms:
        return super().terms() | {"reward_survive": self.healthy_reward * self.healthy().double()}


class Walker2d(Upright):
    xml_file, frame_skip = "walker2d_v5.xml", 4
    ctrl_cost_weight, reset_noise_scale = 1e-3, 5e-3
    healthy_z_range, healthy_angle_range = (0.8, 2.0), (-1.0, 1.0)

    def parts(self) -> list[Tensor]:
        return [self.data.qvel.clamp(-10, 10)]

    def healthy(self) -> Tensor:
        height, angle = self.data.qpos[:, 1], self.data.qpos[:, 2]
        return between(height, self.healthy_z_range) & between(angle, self.healthy_angle_range)


class Hopper(Walker2d):
    xml_file = "hopper.xml"
    healthy_z_range, healthy_angle_range = (0.7, math.inf), (-0.2, 0.2)
    healthy_state_range = (-100.0, 100.0)

    def healthy(self) -> Tensor:
        state = torch.cat([self.data.qpos[:, 2:], self.data.qvel], 1)
        return super().healthy() & between(state, self.healthy_state_range).all(1)


class Ant(Upright):
    xml_file, frame_skip, data_fields = "ant.xml", 5, ("xpos", "cfrc_ext")
    ctrl_cost_weight, contact_cost_weight = 0.5, 5e-4
    healthy_z_range, contact_force_range = (0.2, 1.0), (-1.0, 1.0)
    main_body: int | str = 1
    include_cfrc_ext_in_observation = True
    _axes, _normal_velocities = "xy", True

    def __init__(self, *arguments: Any, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        try:
            self._body = self.model.body(self.main_body).id
        except (KeyError, IndexError) as error:
            raise UsageError(f"main_body={self.main_body!r} is no body. {error}") from None

    def place(self, data: Any) -> Tensor:
        return data.xpos[:, self._body, :2]

    def forces(self) -> Tensor:
        return self.data.cfrc_ext.clamp(*self.contact_force_range)

    def parts(self) -> list[Tensor]:
        if self.include_cfrc_ext_in_observation:
            return [self.data.qvel, self.forces()[:, 1:]]
        return [self.data.qvel]

    def healthy(self) -> Tensor:
        height, (low, high) = self.data.qpos[:, 2], self.healthy_z_range
        return (low <= height) & (height <= high)

    def terms(self) -> Terms:
        cost = self.contact_cost_weight * self.forces().square().sum((1, 2))
        return super().terms() | {"reward_contact": -cost}


class Humanoid(Upright):
    xml_file, frame_skip, model_fields = "humanoid.xml", 5, ("body_mass",)
    data_fields = ("xipos", "cinert", "cvel", "qfrc_actuator", "cfrc_ext")
    forward_reward_weight, healthy_reward, contact_cost_weight = 1.25, 5.0, 5e-7
    healthy_z_range, contact_cost_range, reset_noise_scale = (1.0, 2.0), (-math.inf, 10.0), 0.01
    include_cinert_in_observation = include_cvel_in_observation = True
    include_qfrc_actuator_in_observation = include_cfrc_ext_in_observation = True
    _axes = "xy"

    def place(self, data: Any) -> Tensor:
        masses = data.body_mass
        return (masses.unsqueeze(-1) * data.xipos[..., :2]).sum(1) / masses.sum(1, keepdim=True)

    def parts(self) -> list[Tensor]:
        optional = (
            (self.data.cinert[:, 1:], self.include_cinert_in_observation),
            (self.data.cvel[:, 1:], self.include_cvel_in_observation),
            (self.data.qfrc_actuator[:, 6:], self.include_qfrc_actuator_in_observation),
            (self.data.cfrc_ext[:, 1:], self.include_cfrc_ext_in_observation),
        )
        return [self.data.qvel, *(part for part, included in optional if included)]

    def healthy(self) -> Tensor:
        return between(self.data.qpos[:, 2], self.healthy_z_range)

    def terms(self) -> Terms:
        cost = self.contact_cost_weight * self.data.cfrc_ext.square().sum((1, 2))
        return super().terms() | {"reward_contact": -cost.clamp(*self.contact_cost_range)}


class InvertedPendulum(GymnasiumTask):
    xml_file, frame_skip, reset_noise_scale = "inverted_pendulum.xml", 2, 0.01
    default_camera_config: ClassVar = {"trackbodyid": 0, "distance": 2.04}

    def observe(self) -> Tensor:
        return torch.cat([self.data.qpos, self.data.qvel], 1)

    def fallen(self) -> Tensor:
        return self.data.qpos[:, 1].abs() > 0.2

    def terms(self) -> Terms:
        return {"reward_survive": (~self.fallen()).double()}


class InvertedDoublePendulum(GymnasiumTask):
    xml_file, frame_skip = "inverted_double_pendulum.xml", 5
    data_fields = ("site_xpos", "qfrc_constraint")
    healthy_reward = 10.0
    _normal_velocities = True

    def observe(self) -> Tensor:
        data = self.data
        cart, angles = data.qpos[:, :1], data.qpos[:, 1:]
        limited = torch.cat([data.qvel, data.qfrc_constraint[:, :1]], 1).clamp(-10, 10)
        return torch.cat([cart, angles.sin(), angles.cos(), limited], 1)

    def fallen(self) -> Tensor:
        return self.data.site_xpos[:, 0, 2] <= 1

    def terms(self) -> Terms:
        tip, spin = self.data.site_xpos[:, 0], self.data.qvel
        return {
            "reward_survive": self.healthy_reward * (~self.fallen()).double(),
            "distance_penalty": -0.01 * tip[:, 0] ** 2 - (tip[:, 2] - 2) ** 2,
            "velocity_penalty": -1e-3 * spin[:, 1] ** 2 - 5e-3 * spin[:, 2] ** 2,
        }


_MOVING = (HalfCheetah, Hopper, Walker2d, Ant, Humanoid, Swimmer)
TASKS = {task.__name__: task for task in (*_MOVING, InvertedPendulum, InvertedDoublePendulum)}


def make(name: str, num_envs: int, device: Device, /, **kwargs: Any) -> EnvBase:
    if (task := TASKS.get(name.removesuffix("-v5"))) is None:
        raise UsageError(
            f"Unknown mujoco env {name!r}.{nearest(name, TASKS)} There are {', '.join(TASKS)}."
        )
    return task(num_envs, device, **kwargs)
