"""`newton:` envs, from the assets that Newton ships."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import newton
import torch
from torch import Tensor
from torchrl.envs import EnvBase

from torchrl_ext.devices import Device
from torchrl_ext.envs.newton.env import JOINTS, NewtonEnv
from torchrl_ext.errors import UsageError, check_call, nearest

ASSETS = Path(newton.__file__).parent / "examples" / "assets"


class _Task(NewtonEnv):
    def jitter(self, values: Tensor, mask: Tensor, size: float) -> None:
        noise = torch.empty_like(values).uniform_(-size, size, generator=self.generator)
        values.addcmul_(noise, mask.unsqueeze(1))

    def info(self) -> dict[str, Tensor]:
        return {"x_position": self.joint_q[:, 0]}

    def _after_init(self) -> None:
        super()._after_init()
        if type(self) in TASKS.values():  # They keep to the mask, so their joints need no copies.
            self._inherited |= JOINTS


class CartPole(_Task):
    """Pays 1 a step until the pole leans by 12 degrees or the cart is 2.4 m out."""

    action_size, dt, substeps, max_episode_steps = 1, 0.02, 2, 500

    def build(self) -> Any:
        robot = ElementTree.parse(ASSETS / "cartpole.urdf").getroot()
        for name in ("pole2", "pole1_to_pole2"):  # The asset is a double pendulum.
            for element in robot.findall(f"*[@name='{name}']"):
                robot.remove(element)
        world = newton.ModelBuilder()
        world.add_urdf(ElementTree.tostring(robot, "unicode"), floating=False)
        return world

    def make_solver(self, model: Any) -> Any:
        return newton.solvers.SolverMuJoCo(model, disable_contacts=True)

    def act(self, action: Tensor) -> None:
        self.joint_f[:, :1] = 10 * action.clamp(-1, 1)

    def observe(self) -> Tensor:
        return torch.cat([self.joint_q, self.joint_qd], 1)

    def score(self, action: Tensor) -> tuple[Tensor, Tensor]:
        position, angle = self.joint_q.abs().unbind(1)
        return torch.ones_like(angle), (position > 2.4) | (angle > math.radians(12))

    def randomize(self, mask: Tensor) -> None:
        self.jitter(self.joint_q, mask, 0.05)
        self.jitter(self.joint_qd, mask, 0.05)


class Ant(_Task):
    """Pays its speed along x, plus 0.5 for staying up, less the cost of its torques."""

    action_size, dt, substeps = 8, 1 / 60, 2

    def build(self) -> Any:
        world = newton.ModelBuilder()
        world.add_mjcf(str(ASSETS / "nv_ant.xml"), ignore_names=["floor"], up_axis="Z")
        world.add_ground_plane()
        world.joint_q[:7] = [0.0, 0.0, 0.6, 0.0, 0.0, 0.0, 1.0]
        world.joint_q[7:] = [0.0, 1.0, 0.0, -1.0, 0.0, -1.0, 0.0, 1.0]
        return world

    def make_solver(self, model: Any) -> Any:
        return newton.solvers.SolverMuJoCo(model, njmax=128, nconmax=32)

    def act(self, action: Tensor) -> None:
        self.joint_f[:, 6:] = 7.5 * action.clamp(-1, 1)

    def observe(self) -> Tensor:
        return torch.cat([self.joint_q[:, 2:], self.joint_qd], 1)

    def score(self, action: Tensor) -> tuple[Tensor, Tensor]:
        height = self.joint_q[:, 2]
        cost = 0.05 * action.clamp(-1, 1).square().sum(1)
        return self.joint_qd[:, 0] + 0.5 - cost, (height < 0.3) | (height > 2)

    def randomize(self, mask: Tensor) -> None:
        self.jitter(self.joint_q[:, 7:], mask, 0.1)
        self.jitter(self.joint_qd, mask, 0.1)


TASKS = {"CartPole": CartPole, "Ant": Ant}


def make(name: str, num_envs: int, device: Device, /, **kwargs: Any) -> EnvBase:
    if name not in TASKS:
        raise UsageError(
            f"There is no newton:{name}.{nearest(name, TASKS)} There are {', '.join(TASKS)}; "
            "a NewtonEnv of your own is py:FILE:CLASS."
        )
    check_call(f"newton:{name}", TASKS[name].__init__, None, num_envs, device, **kwargs)
    return TASKS[name](num_envs, device, **kwargs)
