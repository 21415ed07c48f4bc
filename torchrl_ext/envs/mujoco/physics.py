"""Steps many MuJoCo worlds in one call, as a function from their rows to their next rows."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import mujoco
import numpy as np
import torch
from gymnasium.envs.mujoco.mujoco_rendering import MujocoRenderer

from torchrl_ext.devices.cores import usable_cores
from torchrl_ext.envs.gym.single import quiet_mujoco
from torchrl_ext.errors import UsageError, nearest
from torchrl_ext.fusion import HostKernel

try:
    from mujoco import batch
except ImportError:
    raise UsageError(
        f"MuJoCo {mujoco.__version__} has no mujoco.batch: pip install 'mujoco>=4.1'. "
        "gym: envs work without it."
    ) from None

STATE = ("time", "qpos", "qvel", "act", "ctrl", "qfrc_applied", "xfrc_applied", "mocap_pos")
# A step leaves these out. As in Gymnasium, they are worked out after it, and are 0 after a reset.
AFTER_STEP = ("cacc", "cfrc_int", "cfrc_ext")
FLAG = -1  # The last column: whether a world has diverged in a step, or is due for a new pose.
UNSTABLE = slice(int(mujoco.mjtWarning.mjWARN_BADQPOS), int(mujoco.mjtWarning.mjWARN_BADQACC) + 1)


def load_model(path: Path) -> Any:
    if not path.is_file():
        raise UsageError(f"There is no MJCF file {str(path)!r}.")
    try:
        with quiet_mujoco():
            return mujoco.MjModel.from_xml_path(str(path))
    except ValueError as error:
        raise UsageError(f"MuJoCo cannot load {path}: {' '.join(str(error).split())}") from None


class Physics(HostKernel):
    """A row holds all of a world: its state, some derived fields, its own model fields, and a flag.

    Applying it takes a step.

    Args:
        model: The MjModel.
        count: How many worlds.
        frame_skip: MuJoCo's steps in each of ours.
        derived: Fields of MjData to keep beside the state.
        varied: Fields of MjModel that each world has its own values of.

    Attributes:
        places: The columns and the shape of each field.
        first: The rows of worlds that are as the model has them.
    """

    def __init__(
        self, model: Any, count: int, frame_skip: int, derived: Sequence[str], varied: Sequence[str]
    ) -> None:
        super().__init__("mj_step", self.bind_step)
        self._renderer: Any = None
        for names, known, kind in (
            (derived, batch.DATA_FIELDS, "MjData"),
            (varied, batch.MODEL_FIELDS, "MjModel"),
        ):
            if unknown := sorted({*names} - known):
                hint = nearest(unknown[0], known)
                raise UsageError(f"{kind} has no field {unknown[0]!r} for each world.{hint}")
        threads = min(torch.get_num_threads(), usable_cores(), count)
        late = [name for name in derived if name in AFTER_STEP]
        self._batch = worlds = batch.Batch(model, count, threads, persistent=bool(late))
        self._frame_skip, self._data, self._told = frame_skip, mujoco.MjData(model), False
        self._model, self._state = copy.copy(model), slice(worlds.nstate)
        self._unstable = worlds.warning[:, UNSTABLE, 1]
        self.places: dict[str, tuple[slice, tuple[int, ...]]] = {}
        arrays = {name: worlds.bind(name) for name in (*STATE, *derived)}
        arrays |= {name: worlds.expand(name) for name in varied}
        self._outputs: list[tuple[slice, np.ndarray]] = []
        self._inputs: list[tuple[slice, np.ndarray]] = []
        self._late: list[tuple[slice, np.ndarray]] = []
        width = worlds.nstate
        for name, array in arrays.items():
            size = array[0].size
            if np.may_share_memory(array, worlds.state):
                start = (array.ctypes.data - worlds.state.ctypes.data) // array.itemsize
            else:
                start, width = width, width + size
                if name in late:
                    self._late.append((slice(start, width), getattr(self._data, name).reshape(-1)))
                elif size:
                    copied = self._inputs if name in varied else self._outputs
                    copied.append((slice(start, width), array.reshape(count, -1)))
            self.places[name] = slice(start, start + size), array.shape[1:]
        self.first = np.zeros((count, width + 1))
        worlds.reset()
        for target, values in self._results(self.first):
            target[...] = values

    def bind_step(self, rows: np.ndarray, out: np.ndarray) -> Callable[[], None]:
        """A world that diverges stays as it was, and is flagged."""
        worlds, given, flags = self._batch, rows[:, self._state], out[:, FLAG]
        results, stable = self._results(out), bytes(self._unstable.nbytes)

        def step() -> None:
            worlds.state[...], failed = given, False
            if self._inputs:
                self._read_model_fields(rows)
            try:
                worlds.step(nstep=self._frame_skip)
            except batch.SimulationError:
                failed = True
            for target, values in results:
                target[...] = values
            if self._late:
                self._write_late_fields(out)
            flags.fill(0)
            # Bytes are searched in a fraction of the time that NumPy takes to set up a reduction.
            if failed or self._unstable.tobytes() != stable or 0 in np.isfinite(out).tobytes():
                bad = self._unstable.any(1) | ~np.isfinite(out).all(1) | (worlds.status != 0)
                out[bad], flags[bad] = rows[bad], 1
                self._report(np.flatnonzero(bad))

        return step

    def bind_pose(self, rows: np.ndarray, out: np.ndarray) -> Callable[[], None]:
        """Brings the derived fields of the flagged worlds up to date."""

        def pose() -> None:
            due = rows[:, FLAG] != 0
            self._read(rows)
            with suppress(batch.SimulationError):  # Its next step fails too, and reports that.
                self._batch.forward(due)
            out[:] = rows
            for columns, values in self._outputs:
                out[due, columns] = values[due]

        return pose

    def render(self, rows: np.ndarray, camera: dict[str, Any]) -> np.ndarray:
        """A picture of the first world."""
        self._read(rows)
        model, data = self._model_of(0), self._batch.get_data(0, self._data)
        mujoco.mj_forward(model, data)
        self._renderer = self._renderer or MujocoRenderer(model, data, camera, 480, 480)
        return self._renderer.render("rgb_array")

    def close(self) -> None:
        if self._renderer is not None:
            self._renderer.close()
        self._renderer = None

    def _model_of(self, world: int) -> Any:
        return self._batch.get_model(world, self._model) if self._inputs else self._model

    def _read(self, rows: np.ndarray) -> None:
        self._batch.state[:] = rows[:, self._state]
        if self._inputs:
            self._read_model_fields(rows)

    def _read_model_fields(self, rows: np.ndarray) -> None:
        changed: Any = False
        for columns, values in self._inputs:
            changed |= (values != rows[:, columns]).any(1)
            values[:] = rows[:, columns]
        if changed.any():
            self._batch.set_const(changed)

    def _results(self, out: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
        """Parts of the rows, each with the batch's array that fills it."""
        parts = (self._state, self._batch.state), *self._outputs, *self._inputs
        return [(out[:, columns], values) for columns, values in parts]

    def _write_late_fields(self, out: np.ndarray) -> None:
        for world in range(len(out)):
            model, data = self._model_of(world), self._batch.get_data(world, self._data)
            mujoco.mj_rnePostConstraint(model, data)
            for columns, values in self._late:
                out[world, columns] = values

    def _report(self, worlds: np.ndarray) -> None:
        self._unstable[:] = 0
        if not self._told:
            self._told = True
            cause = self._batch.error(worlds[0]) or "its state is not finite"
            warnings.warn(
                f"torchrl_ext: the MuJoCo worlds {worlds.tolist()} diverged: {cause}. Each such "
                "episode is terminated without a reward. This is said only once; try a smaller "
                "timestep.",
                stacklevel=2,
            )
