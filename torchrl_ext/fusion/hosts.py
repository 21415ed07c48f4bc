"""Plain calls inside a fused step, such as the call to a simulator.

A call cannot be taken back. So when a step has to be run again, the journal answers in its place.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Protocol

import torch
from tensordict import TensorDictBase
from torch import Tensor

from torchrl_ext.fusion.eager import agree
from torchrl_ext.fusion.forms import Key

Shortcut = Callable[[], TensorDictBase | None]


class Inert(partial[None]):
    """A shortcut that runs no user code and draws nothing from torch, so needs no watching."""


class Host(Protocol):
    """A function over TensorDicts that Python runs at every step."""

    def __call__(self, data: TensorDictBase) -> TensorDictBase: ...

    def fake(self, data: TensorDictBase) -> TensorDictBase:
        """A result of the right form, without any effect."""

    def shortcut(self, inputs: dict[Key, Tensor], outputs: dict[Key, Tensor]) -> Shortcut | None:
        """A quicker way to make the call, if there is one.

        The function returned reads `inputs` and fills `outputs`, which both keep their memory.
        Where it cannot fill them, it returns the result of the call instead.
        """


class Answer(NamedTuple):
    """What a call got and returned, and what else it changed that going back a step undoes."""

    host: Host
    given: TensorDictBase
    result: TensorDictBase
    generators: list[tuple[torch.Generator, Tensor]]
    redo: Callable[[], None] | None = None

    def repeat(self, host: Host | None, data: TensorDictBase) -> TensorDictBase:
        if host is not self.host:
            raise RuntimeError(
                f"A step called {self.host} at first and {host} when it was run again. "
                "It depends on something that fusion cannot see: pass fuse=False."
            )
        # The call may have changed a tensor that the policy reads. Its real input is what counts.
        for key, value in data.items(True, True):
            first = self.given.get(key, value)
            if isinstance(value, Tensor) and not agree(value, first, 1e-4):
                value.copy_(first)
        for generator, state in self.generators:
            generator.set_state(state)
        if self.redo is not None:
            self.redo()
        return self.result.clone()
