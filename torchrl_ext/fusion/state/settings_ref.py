"""The global switches that a simulator may set in mid-batch, as a place in the step's state."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from torchrl_ext import upstream
from torchrl_ext.devices import CPU


class SettingsRef:
    """A `Ref` to them all. So a change is noticed after the call, and can be undone and redone.

    It has those of `torch_settings` that change more than rounding. It is read at every step.
    """

    def __init__(self) -> None:
        accelerator = torch.accelerator.current_accelerator()
        kinds = [CPU.kind] if accelerator is None else [CPU.kind, accelerator.type]
        self._switches: list[tuple[Callable[[], Any], Callable[[Any], Any]]] = [
            (torch.get_default_dtype, torch.set_default_dtype),
            *((mode.get_mode, mode.set_mode) for mode in map(upstream.find, upstream.MODES)),
        ]
        for kind in kinds:
            self._switches += [
                (
                    partial(torch.is_autocast_enabled, kind),
                    partial(torch.set_autocast_enabled, kind),
                ),
                (partial(torch.get_autocast_dtype, kind), partial(torch.set_autocast_dtype, kind)),
            ]
        self._known: dict[tuple[Any, ...], tuple[Any, ...]] = {}

    def get(self) -> tuple[Any, ...]:
        """Equal values are the same object, as changes are found by identity."""
        values = tuple([read() for read, _ in self._switches])
        return self._known.setdefault(values, values)

    def set(self, value: tuple[Any, ...]) -> None:
        for (_, write), each in zip(self._switches, value, strict=True):
            write(each)
