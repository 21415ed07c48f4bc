"""The base class for a task on Newton's physics."""

from __future__ import annotations

from collections.abc import Mapping
from numbers import Integral
from typing import Any

import newton
import torch
import warp
from gymnasium import spaces
from torch import Tensor
from torchrl.envs import EnvBase

from torchrl_ext.devices import Device, interop, resolve_device
from torchrl_ext.envs.adapter import Adapter, first_seed
from torchrl_ext.envs.after_init import AfterInit
from torchrl_ext.envs.infos import InfoKeys, info_shapes
from torchrl_ext.envs.newton.edits import ModelEdits
from torchrl_ext.envs.spaces import space_of
from torchrl_ext.envs.task_state import only_for, rehearse
from torchrl_ext.errors import UsageError

JOINTS = frozenset({"joint_q", "joint_qd", "joint_f"})
SET_LATER = ("_inherited", "_graph", "_pose_graph", "_clear_graph", "_timing", "_is_spec_locked")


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


class NewtonEnv(Adapter, metaclass=AfterInit):
    """Copies of one Newton world, each an env. A task defines `build`, `act`, `observe`, `score`.

    It may also define `make_solver`, `randomize` and `info`. The class itself serves as a `py:`
    factory. Actions lie between -1 and 1.

    Args:
        num_envs: How many worlds.
        device: Where the tensors lie. Newton runs there if Warp can, and otherwise on the host.
        info_keys: The entries of `info()` to store, or their shapes by name. An array without a
            shape gives its mean.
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
        model: Newton's `Model`. The solver is told of edits of its arrays before the next step.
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
        own, self._handle = set(vars(self)), resolve_device(device)
        EnvBase.__init__(self, batch_size=[num_envs], device=self._handle.torch)
        self.home = home = interop.simulation_device(self._handle)
        self.info_shapes = {name: x or None for name, x in info_shapes(info_keys).items()}
        self.max_episode_steps = max_episode_steps or self.max_episode_steps
        inherited = set(vars(self))
        with home.activate(), interop.compiling_warp(), interop.warp_scope(home):
            builder = newton.ModelBuilder()
            builder.replicate(self.build(), num_envs)
            self.model = builder.finalize(device=str(home))
            self.solver = self.make_solver(self.model)
            own |= set(vars(self)) - inherited - {"model", "solver"}  # What those hooks have set.
            self._make_worlds(num_envs)
        # An unmasked write to the joints must not move the other worlds either.
        self._inherited = frozenset({*vars(self), *SET_LATER}) - own - JOINTS

    def __setattr__(self, name: str, value: Any) -> None:
        present = vars(self).get(name)
        if present is not None and value is not present:
            if name in JOINTS:  # The physics reads only Newton's own memory.
                present[...] = torch.as_tensor(value, device=present.device)
                return
            is_captured = name == "solver" and "_pose_graph" in vars(self)
            if is_captured or name in ("model", "state", "control"):
                raise UsageError(
                    f"{name} cannot be replaced once the worlds are built. Edit it in place, or "
                    "change what build and make_solver return."
                )
        super().__setattr__(name, value)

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
        """Vary `joint_q` and `joint_qd`, which are the model's, and the task's own tensors.

        Only the envs in the mask keep their new rows.
        """

    def info(self) -> Mapping[str, Tensor]:
        """After a step: further values of each env, by name, of which `info_keys` chooses."""
        return {}

    def advance(self, action: Tensor) -> tuple[Any, Any, Any]:
        with self.home.activate(), interop.warp_scope(self.home):
            action = action.clone()  # A task may write into it, and the batch keeps the original.
            self.act(action)
            self._edits.publish(self.solver, captured=True)
            if self._timing != (self.dt, self.substeps):
                self._capture_step()
            warp.capture_launch(self._graph)
            self._steps.add_(1)
            reward, terminated = self.score(action)
            self.store(self.observe(), self.info() if self.info_shapes else {})
        return reward, terminated, self._steps >= self.max_episode_steps

    def restart(self, mask: Tensor, seeds: list[int | None]) -> None:
        if (seed := first_seed(seeds)) is not None:
            self.generator.manual_seed(seed)
        with self.home.activate(), interop.warp_scope(self.home):
            # Picking the rows would make a GPU wait for the host. TorchRL takes only those.
            self.store(self._begin(mask), {})

    def age_episodes(self, shares: Tensor) -> None:
        self._steps.copy_(shares * self.max_episode_steps)

    def _after_init(self) -> None:
        """Capture the physics as the task has left it, and learn the shapes of its observations."""
        home, everyone = self.home, torch.ones_like(self._due)
        with home.activate(), interop.compiling_warp(), interop.warp_scope(home):
            self._edits.publish(self.solver, captured=False)
            self._check_timing()
            self._simulate()  # Loads the kernels and allocates, which a capture cannot.
            self._clear()
            self._capture_step()
            self._pose_graph = interop.warp_capture(home, self._pose)
            self._clear_graph = interop.warp_capture(home, self._clear)
            seen = rehearse(lambda: self._begin(everyone), self, self._inherited, self.generator)
            self._reset_worlds(everyone)
        observations, actions = space_of(seen), spaces.Box(-1, 1, (self.action_size,))
        # `Module.__init__` runs a second time, and would drop the task's buffers and networks.
        known = set(vars(self))
        parts = {name: vars(self)[name] for name in ("_buffers", "_modules", "_parameters")}
        count, own_actions = len(everyone), self.full_action_spec.clone()
        Adapter.__init__(
            self, count, self._handle, observations, actions, self.info_shapes, home=home
        )
        self.__dict__.update(parts)
        if not own_actions.is_empty():
            self.full_action_spec = own_actions
        self._inherited |= set(vars(self)) - known

    def _begin(self, mask: Tensor) -> Tensor | Mapping[str, Tensor]:
        """Reset the envs in the mask, and observe all."""
        self._reset_worlds(mask)
        with only_for(mask, self, self._inherited):
            self.randomize(mask)
        warp.capture_launch(self._pose_graph)
        with only_for(mask, self, self._inherited | JOINTS):  # It may keep a history.
            return self.observe()

    def _check_timing(self) -> None:
        if not (self.dt > 0 and isinstance(self.substeps, Integral) and self.substeps > 0):
            raise UsageError(
                "dt must be positive and substeps a whole number of at least 1, not "
                f"{self.dt!r} and {self.substeps!r}."
            )

    def _capture_step(self) -> None:
        self._check_timing()
        self._graph = interop.warp_capture(self.home, self._simulate)
        self._timing = self.dt, self.substeps

    def _make_worlds(self, count: int) -> None:
        model = self.model
        self._edits = ModelEdits(model)
        self.state, self._spare, self.control = model.state(), model.state(), model.control()
        shared = (self.state.joint_q, self.state.joint_qd, self.control.joint_f)
        self.joint_q, self.joint_qd, self.joint_f = (
            warp.to_torch(array).view(count, -1) for array in shared
        )
        self._ages = warp.zeros(count, dtype=warp.int32)
        self._steps = warp.to_torch(self._ages)
        self._mask = warp.zeros(count + 1, dtype=warp.bool)  # The last is for shared objects.
        self._due = warp.to_torch(self._mask)[:-1]
        self.generator = torch.Generator(self.home.torch)
        self.generator.seed()
        self._pose()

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
