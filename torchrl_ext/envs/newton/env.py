"""The base class for a task on Newton's physics."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import newton
import torch
import warp
from gymnasium import spaces
from torch import Tensor
from torchrl.envs import EnvBase

from torchrl_ext.devices import Device, interop, resolve_device
from torchrl_ext.envs.adapter import Adapter, first_seed
from torchrl_ext.envs.infos import InfoKeys
from torchrl_ext.envs.spaces import space_of


@warp.kernel(enable_backward=False)
def _rewind(
    due: warp.array[warp.bool],
    first_q: warp.array2d[float],
    first_qd: warp.array2d[float],
    q: warp.array2d[float],
    qd: warp.array2d[float],
    ages: warp.array[warp.int32],
) -> None:
    """Put the worlds that are due back to the start. Not every solver's `reset` does."""
    world = warp.tid()
    if due[world]:
        ages[world] = 0
        for i in range(q.shape[1]):
            q[world, i] = first_q[world, i]
        for i in range(qd.shape[1]):
            qd[world, i] = first_qd[world, i]


class NewtonEnv(Adapter):
    """Copies of one Newton world, each an env. A task defines `build`, `act`, `observe`, `score`.

    It may also define `make_solver`, `randomize` and `info`. The class itself serves as a `py:`
    factory. Actions lie between -1 and 1.

    Args:
        num_envs: How many worlds.
        device: Where the tensors lie. Newton runs there if Warp can, and otherwise on the host.
        info_keys: The entries of `info()` to store.
        max_episode_steps: In place of the class's own time limit.

    Attributes:
        action_size: The length of one continuous action.
        dt: The seconds of one step.
        substeps: The solver's steps in each of the env's.
        max_episode_steps: The time limit.
        joint_q: [envs, coordinates]. This and the next two are Newton's own memory.
        joint_qd: [envs, degrees of freedom].
        joint_f: The forces to apply, as `joint_qd`.
        generator: For `randomize` to draw from, so that seeds reproduce.
        model: Newton's `Model`.
        state: Newton's `State`.
        control: Newton's `Control`.
        solver: What `make_solver` returned.

    Examples:
        >>> import newton
        >>> from torchrl_ext.envs.newton import NewtonEnv
        >>> class Slide(NewtonEnv):
        ...     action_size, dt = 1, 0.02
        ...     def build(self):
        ...         world = newton.ModelBuilder()
        ...         world.add_shape_sphere(ball := world.add_link(), radius=0.1)
        ...         world.add_articulation([world.add_joint_prismatic(-1, ball, axis=(1, 0, 0))])
        ...         return world
        ...     def act(self, action):
        ...         self.joint_f[:] = action
        ...     def observe(self):
        ...         return self.joint_q
        ...     def score(self, action):
        ...         return self.joint_qd[:, 0], self.joint_q[:, 0] > 1
        >>> Slide(4).rollout(5)["observation"].shape
        torch.Size([4, 5, 1])
    """

    action_size: int
    dt = 1 / 60
    substeps = 2
    max_episode_steps = 1000

    def __init__(
        self,
        num_envs: int,
        device: str | torch.device | Device = "cpu",
        info_keys: InfoKeys = (),
        max_episode_steps: int | None = None,
    ) -> None:
        handle = resolve_device(device)
        home = interop.simulation_device(handle)
        EnvBase.__init__(self, batch_size=[num_envs])  # So that the task can keep tensors.
        with home.activate(), interop.compiling_warp(), interop.warp_scope(home):
            self._make_worlds(num_envs, home)
            observations = space_of(self.observe())
        actions = spaces.Box(-1, 1, (self.action_size,))
        super().__init__(num_envs, handle, observations, actions, info_keys, home=home)
        self.max_episode_steps = max_episode_steps or self.max_episode_steps

    def build(self) -> Any:
        """A `newton.ModelBuilder` that holds one world."""
        raise NotImplementedError

    def make_solver(self, model: Any) -> Any:
        """A solver that keeps the joint coordinates up to date and finds contacts itself."""
        return newton.solvers.SolverMuJoCo(model)

    def act(self, action: Tensor) -> None:
        """Write the controls, such as `joint_f`, in place."""
        raise NotImplementedError

    def observe(self) -> Tensor | Mapping[str, Tensor]:
        """The observations of all envs."""
        raise NotImplementedError

    def score(self, action: Tensor) -> tuple[Tensor, Tensor]:
        """After a step: the reward of each env, and whether it has terminated."""
        raise NotImplementedError

    def randomize(self, mask: Tensor) -> None:
        """Vary `joint_q[mask]` and `joint_qd[mask]`, which have just been set to the model's."""

    def info(self) -> Mapping[str, Tensor]:
        """Further values of each env, by name, of which `info_keys` chooses."""
        return {}

    def advance(self, action: Tensor) -> tuple[Any, Any, Any]:
        with self.home.activate(), interop.warp_scope(self.home):
            action = action.clone()  # A task may write into it, and the batch keeps the original.
            self.act(action)
            warp.capture_launch(self._graph)
            self._steps.add_(1)
            reward, terminated = self.score(action)
            self.store(self.observe(), self.info() if self.info_shapes else {})
        return reward, terminated, self._steps >= self.max_episode_steps

    def restart(self, mask: Tensor, seeds: list[int | None]) -> None:
        if (seed := first_seed(seeds)) is not None:
            self.generator.manual_seed(seed)
        with self.home.activate(), interop.warp_scope(self.home):
            self._reset_worlds(mask)
            self.randomize(mask)
            warp.capture_launch(self._pose_graph)
            # Picking the rows would make a GPU wait for the host. TorchRL takes only those.
            self.store(self.observe(), self.info() if self.info_shapes else {})

    def age_episodes(self, shares: Tensor) -> None:
        self._steps.copy_(shares * self.max_episode_steps)

    def _make_worlds(self, count: int, home: Device) -> None:
        builder = newton.ModelBuilder()
        builder.replicate(self.build(), count)
        self.model = model = builder.finalize(device=str(home))
        self.solver = self.make_solver(model)
        self.state, self._spare, self.control = model.state(), model.state(), model.control()
        shared = (self.state.joint_q, self.state.joint_qd, self.control.joint_f)
        self.joint_q, self.joint_qd, self.joint_f = (
            warp.to_torch(array).view(count, -1) for array in shared
        )
        self._ages = warp.zeros(count, dtype=warp.int32)
        self._steps = warp.to_torch(self._ages)
        self._mask = warp.zeros(count + 1, dtype=warp.bool)  # The last is for shared objects.
        self._due = warp.to_torch(self._mask)[:-1]
        self.generator = torch.Generator(home.torch)
        self.generator.seed()
        self._pose()
        self._simulate()  # Loads the kernels and allocates, which a capture cannot.
        self._clear()
        self._graph, self._pose_graph, self._clear_graph = (
            interop.warp_capture(home, work) for work in (self._simulate, self._pose, self._clear)
        )
        self._reset_worlds(torch.ones_like(self._due))

    def _reset_worlds(self, mask: Tensor) -> None:
        self._due.copy_(mask)
        warp.capture_launch(self._clear_graph)

    def _simulate(self) -> None:
        now, following = self.state, self._spare
        for _ in range(self.substeps):
            now.clear_forces()
            self.solver.step(now, following, self.control, None, self.dt / self.substeps)
            now, following = following, now
        if now is not self.state:
            self.state.assign(now)

    def _clear(self) -> None:
        self.solver.reset(self.state, world_mask=self._mask)
        model, state, count = self.model, self.state, len(self._ages)
        joints = (model.joint_q, model.joint_qd, state.joint_q, state.joint_qd)
        rows = [array.reshape((count, -1)) for array in joints]
        warp.launch(_rewind, count, [self._mask, *rows, self._ages])

    def _pose(self) -> None:
        newton.eval_fk(self.model, self.state.joint_q, self.state.joint_qd, self.state)
