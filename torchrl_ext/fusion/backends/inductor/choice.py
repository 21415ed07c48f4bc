"""Decides whether a step goes through Inductor. It goes by counts, so that runs reproduce."""

from __future__ import annotations

import os

from torchrl_ext.devices import CPU, Device, resolve_device
from torchrl_ext.errors import UsageError
from torchrl_ext.fusion.backends.inductor.backend import InductorBackend
from torchrl_ext.fusion.ir.tree import Tree

VARIABLE = "TORCHRL_EXT_INDUCTOR"

# By its rates on an H100, compiling pays after 13,000 to 240,000 steps. Without a device graph a
# launch costs about ten times as much, from which the second number is estimated.
STEPS_WITH_CAPTURE = 50_000
STEPS_WITHOUT_CAPTURE = 5_000


class InductorChoice:
    """The Inductor back end of one loop. Once given up, it is never tried again.

    Attributes:
        notes: Why it was given up, if it was.

    Raises:
        UsageError: The variable has an unknown value.
    """

    def __init__(self) -> None:
        self._mode = os.environ.get(VARIABLE, "").strip().lower() or "auto"
        if self._mode not in ("auto", "on", "off", "cpu"):
            given = os.environ[VARIABLE]
            raise UsageError(f"{VARIABLE} must be auto, on, off or cpu, not {given!r}.")
        self.notes: list[str] = []
        self._backend: InductorBackend | None = None
        self._examined: object = None
        self._device: Device | None = None

    def choose(self, tree: Tree, run_length: float) -> InductorBackend | None:
        if self.notes or self._mode == "off":
            return None
        if self._backend is None and self._examined != (key := (tree, tree.version)):
            self._examined, accelerators = key, [*map(resolve_device, tree.accelerators)]
            usable = [device for device in accelerators if device.has_inductor()]
            self._device = (
                CPU if self._mode == "cpu" and not accelerators else next(iter(usable), None)
            )
        if self._backend is None and self._device is not None:
            least = STEPS_WITH_CAPTURE if self._device.can_capture else STEPS_WITHOUT_CAPTURE
            if run_length >= least or self._mode != "auto":
                self._backend = InductorBackend(self._device)
        return self._backend

    def give_up(self, reason: object) -> None:
        self.notes = [f"it runs without Inductor, as {reason}"]
