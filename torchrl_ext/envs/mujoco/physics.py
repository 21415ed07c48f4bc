"""Steps many MuJoCo worlds in one call, as a function from their rows to their next rows."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import mujoco
import numpy as np
import torch
from gymnasium.envs.mujoco.mujoco_rendering import MujocoRenderer

from torchrl_ext.devices.cores import usable_cores
from torchrl_ext.envs.mujoco.model import ModelWatch, refused_values
from torchrl_ext.errors import UsageError, nearest
from torchrl_ext.fusion import HostKernel

try:
    from mujoco import batch
except ImportError:
    raise UsageError(
        f"MuJoCo {mujoco.__version__} has no mujoco.batch: pip install 'mujoco>=4.1'. "
        "gym: envs work without it."
    ) from None

STATE = (
    *("time", "qpos", "qvel", "act", "ctrl"),
    *("qfrc_applied", "xfrc_applied", "mocap_pos", "mocap_quat"),
)
# A step leaves these out. As in Gymnasium, they are worked out after it, and are 0 after a reset.
AFTER_STEP = ("cacc", "cfrc_int", "cfrc_ext")
FLAG = -1  # The last column: whether a world has diverged in a step, or is due for a new pose.
UNSTABLE = slice(int(mujoco.mjtWarning.mjWARN_BADQPOS), int(mujoco.mjtWarning.mjWARN_BADQACC) + 1)
# With these flags, MuJoCo keeps state that no row holds.
STATEFUL = {"sleep": mujoco.mjtEnableBit.mjENBL_SLEEP, "ipc": mujoco.mjtEnableBit.mjENBL_IPC}


class Physics(HostKernel):
    """A row holds all of a world: its state, some derived fields, its own model fields, and a flag.

    Applying it takes a step.

    Args:
        model: The MjModel. A step refuses to run once it has been edited.
        count: How many worlds.
        frame_skip: MuJoCo's steps in each of ours.
        derived: Fields of MjData to keep beside the state.
        varied: Fields of MjModel that each world has its own values of.

    Attributes:
        places: The columns and the shape of each field.
        first: The rows of worlds that are as the model has them.
        frame_skip: It may change between steps.
        watch: Notices edits of the model.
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
        for flag, bit in STATEFUL.items():
            if model.opt.enableflags & int(bit):
                raise UsageError(
                    f"With the flag {flag}, MuJoCo keeps state that can be neither reset for one "
                    f'env nor saved. Remove {flag}="enable" from the model\'s <flag>.'
                )
        threads = min(torch.get_num_threads(), usable_cores(), count)
        late = [name for name in derived if name in AFTER_STEP]
        try:
            self._batch = worlds = batch.Batch(model, count, threads, persistent=bool(late))
        except (ValueError, mujoco.FatalError) as error:
            raise UsageError(f"MuJoCo cannot step copies of this model: {error}") from None
        self.frame_skip, self.watch = frame_skip, ModelWatch(model)
        self._data, self._told = mujoco.MjData(model), set[str]()
        self._silent = mujoco.MjLogConfig.get()
        self._silent.logto_console = self._silent.logto_file = False
        self._model, self._state = copy.copy(model), slice(worlds.nstate)
        self._warnings = worlds.warning[:, :, 1]  # How often each world has had each kind.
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
        try:
            self._call(worlds.reset)
        except batch.SimulationError as error:
            raise UsageError(f"MuJoCo cannot simulate this model: {error}") from None
        for target, values in self._results(self.first):
            target[...] = values

    def bind_step(self, rows: np.ndarray, out: np.ndarray) -> Callable[[], None]:
        """A world that diverges stays as it was, and is flagged."""
        worlds, given, flags = self._batch, rows[:, self._state], out[:, FLAG]
        results, stable = self._results(out), bytes(self._warnings.nbytes)

        def step() -> None:
            self.watch.check()
            worlds.state[...], failed = given, False
            if self._inputs:
                self._read_model_fields(rows)
            try:
                self._call(worlds.step, None, self.frame_skip)
            except batch.SimulationError:
                failed = True
            for target, values in results:
                target[...] = values
            if self._late:
                self._write_late_fields(out)
            flags.fill(0)
            # Bytes are searched in a fraction of the time that NumPy takes to set up a reduction.
            if failed or self._warnings.tobytes() != stable or 0 in np.isfinite(out).tobytes():
                unstable = self._warnings[:, UNSTABLE].any(1)
                bad = unstable | ~np.isfinite(out).all(1) | (worlds.status != 0)
                out[bad], flags[bad] = rows[bad], 1
                self._report(np.flatnonzero(bad))

        return step

    def bind_pose(self, rows: np.ndarray, out: np.ndarray) -> Callable[[], None]:
        """Brings the derived fields of the flagged worlds up to date."""

        def pose() -> None:
            due = rows[:, FLAG] != 0
            self._read(rows)
            with suppress(batch.SimulationError):  # Its next step fails too, and reports that.
                self._call(self._batch.forward, due)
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

    def _call(self, method: Callable[..., None], *arguments: Any) -> None:
        """Without MuJoCo's log, which would get a line for each warning of each world and step."""
        log = mujoco.MjLogConfig.get()
        is_on = log.logto_console or log.logto_file  # If not, another thread may restore it.
        if is_on:
            self._silent.set()
        try:
            method(*arguments)
        except ValueError as error:  # As for a callback that is written in Python.
            raise UsageError(f"MuJoCo cannot step copies of this model: {error}") from None
        finally:
            if is_on:
                log.set()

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
            try:
                self._call(self._batch.set_const, changed)
            except batch.SimulationError as error:
                for _, values in self._inputs:  # So that the next call tries again.
                    values[error.ids] = 0
                raise refused_values(self._batch.error(error.ids[0])) from None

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

    def _report(self, diverged: np.ndarray) -> None:
        """Give one warning of each kind."""
        messages = {}
        if diverged.size:
            cause = self._batch.error(diverged[0]) or "its state is not finite"
            messages["diverged"] = (
                f"the MuJoCo worlds {diverged.tolist()} diverged: {cause}. Each such episode is "
                "terminated without a reward. This is said only once; try a smaller timestep."
            )
        self._warnings[diverged] = 0
        for world, kind in np.argwhere(self._warnings):
            text = mujoco.mju_warningText(kind, self._batch.warning[world, kind, 0])
            messages[str(kind)] = f"MuJoCo warns of world {world}: {text} This is said only once."
        self._warnings[:] = 0
        for key in messages.keys() - self._told:
            self._told.add(key)
            warnings.warn(f"torchrl_ext: {messages[key]}", stacklevel=2)
