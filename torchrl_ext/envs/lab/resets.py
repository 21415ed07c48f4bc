"""Learns from mjlab which envs have ended, without a wait for the device."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from torchrl_ext.devices.traps import installed

MASK = "_manual_reset_pending"
KNOWN_VERSION = "1.6."  # The mask is private, so another version keeps its own, and waits.


class PendingResets:
    """Takes the place of mjlab's mask of the envs that are yet to be reset.

    With `auto_reset=False`, mjlab begins a step by asking whether any is set, and ends it by
    setting those that ended. On a device, the question is a wait, and so is finding those envs
    again. This keeps the indices that mjlab has found already.

    Attributes:
        ids: The envs that ended in the last step. None if there are none, and after a reset.
    """

    def __init__(self) -> None:
        self.ids: Tensor | None = None

    def __setitem__(self, ids: Tensor, pending: bool) -> None:
        self.ids = ids if pending else None

    def nonzero(self, as_tuple: bool = False) -> Tensor:
        """For mjlab's error, if someone else steps the env and does not reset it."""
        assert self.ids is not None
        return self.ids.unsqueeze(-1)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0].ids is not None if func is torch.any else NotImplemented


def watch_resets(env: Any) -> PendingResets | None:
    """Replace the env's mask, if it is one whose uses are known."""
    version = installed("mjlab")
    if not hasattr(env, MASK) or (version and not version.startswith(KNOWN_VERSION)):
        return None
    pending = PendingResets()
    setattr(env, MASK, pending)
    return pending
