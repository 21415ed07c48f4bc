"""Loads an MjModel, and notices when it is edited."""

from __future__ import annotations

import copy
import ctypes
from collections.abc import Collection
from pathlib import Path
from typing import Any

import mujoco
import numpy as np

from torchrl_ext.envs.gym.single import quiet_mujoco
from torchrl_ext.errors import UsageError

# The compiler marks a body as simple by the values of these, and MuJoCo then relies on the mark.
DECIDE_SIMPLE = {"body_ipos", "body_iquat", "jnt_pos", "jnt_axis"}
LARGE_BYTES = 1 << 16  # Larger arrays, such as meshes, are compared only once in `LARGE_EVERY`.
LARGE_EVERY = 64
ALIGNMENT = 64  # Of the arrays in a model's buffer.


def load_model(path: Path, varied: Collection[str]) -> Any:
    """Compile an MJCF file so that the `varied` fields may take any values."""
    if not path.is_file():
        raise UsageError(f"There is no MJCF file {str(path)!r}.")
    try:
        with quiet_mujoco():
            if DECIDE_SIMPLE.isdisjoint(varied):
                return mujoco.MjModel.from_xml_path(str(path))
            spec = mujoco.MjSpec.from_file(str(path))
            for body in spec.bodies[1:]:
                body.simple = False
            return spec.compile()
    except (ValueError, mujoco.FatalError) as error:
        raise UsageError(f"MuJoCo cannot load {path}: {' '.join(str(error).split())}") from None


def update_constants(model: Any) -> None:
    """After an edit, work out what the compiler derives, such as the masses of subtrees."""
    try:
        with quiet_mujoco():
            mujoco.mj_setConst(model, mujoco.MjData(model))
    except mujoco.FatalError as error:
        raise refused_values(str(error)) from None


def refused_values(cause: str) -> UsageError:
    return UsageError(
        f"MuJoCo refuses the model's new values: {cause}. Change them, or the MJCF as it says."
    )


class ModelWatch:
    """Compares a model with what it was. `check` reads raw memory, to be cheap in every step."""

    def __init__(self, model: Any) -> None:
        self._model, self._original, self._checks = model, copy.copy(model), 0
        arrays = [x for x in _fields(model).values() if isinstance(x, np.ndarray) and x.size]
        small = [_span(array) for array in arrays if array.nbytes <= LARGE_BYTES]
        large = [_span(array) for array in arrays if array.nbytes > LARGE_BYTES]
        options = model._address, _span(model.stat.center)[1]  # They lie in the struct itself.
        self._small, self._large = _pieces([options, *small]), _pieces(large)

    def edited(self) -> list[str]:
        """The names of the fields that differ."""
        now, before = _fields(self._model), _fields(self._original)
        before |= _fields(self._original.opt, "opt.")
        now |= _fields(self._model.opt, "opt.")
        return [name for name in now if not np.array_equal(now[name], before[name], equal_nan=True)]

    def check(self) -> None:
        """Refuse an edit. It would reach neither the worlds, nor checkpoints, nor evaluation."""
        pieces = self._small if self._checks % LARGE_EVERY else self._small + self._large
        for saved, memory in pieces:
            if saved != memory:
                self._refuse()
                saved[:] = bytes(memory)  # Only settings of the renderer differ.
        self._checks += 1

    def _refuse(self) -> None:
        if names := self.edited():
            raise UsageError(
                f"model.{names[0]} was edited after the task's __init__, which the physics cannot "
                f"follow. Edit it in __init__. To vary it, list {names[0]!r} in model_fields, and "
                f"set data.{names[0].replace('.', '_')} in randomize, from an attribute that "
                "set_env can change."
            )


def _fields(struct: Any, prefix: str = "") -> dict[str, Any]:
    """Its arrays and numbers. Textures are large, and no part of the physics."""
    names = [name for name in dir(struct) if name[0] != "_" and name != "tex_data"]
    found = {prefix + name: getattr(struct, name) for name in names}
    return {name: x for name, x in found.items() if isinstance(x, np.ndarray | int | float)}


def _span(array: np.ndarray) -> tuple[int, int]:
    return array.ctypes.data, array.ctypes.data + array.nbytes


def _pieces(spans: list[tuple[int, int]]) -> list[tuple[bytearray, Any]]:
    """A copy and a view of each stretch of memory, with neighbours joined."""
    joined: list[list[int]] = []
    for start, end in sorted(spans):
        if joined and start - joined[-1][1] < ALIGNMENT:
            joined[-1][1] = max(end, joined[-1][1])
        else:
            joined.append([start, end])
    views = [(ctypes.c_ubyte * (end - start)).from_address(start) for start, end in joined]
    return [(bytearray(view), view) for view in views]
