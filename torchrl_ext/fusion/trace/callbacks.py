"""Host callbacks: calls that Python has to make in every step, such as that to a simulator.

The graph stops at such a call, and goes on with its result. A call cannot be taken back. So when a
step has to be run again, the result that was recorded for it stands in for a second call.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Protocol

import torch
from tensordict import TensorDictBase
from torch import Tensor

from torchrl_ext.devices.compare import Pair, first_difference
from torchrl_ext.fusion.ir.tree_spec import Key, strided_copy

Shortcut = Callable[[], TensorDictBase | None]


class UnguardedCall(partial[None]):
    """A shortcut that runs no user code and draws no random numbers from torch.

    After any other call, a program checks what it changed. After this kind it does not.
    """


class NativeCall(UnguardedCall):
    """A host kernel's shortcut that a driver may replace by a C function.

    Python makes the call where that function returns anything but 0, and in a sample of the steps.

    Attributes:
        native: The address of `i64 function(char **, i64)`, and its two arguments.
    """

    native: tuple[int, int, int]


class HostCallback(Protocol):
    """A function over TensorDicts that Python runs at every step.

    Attributes:
        is_rare: If so, a step that calls it is run by Python, and its path joins no graph.
    """

    is_rare: bool = False

    def __call__(self, data: TensorDictBase) -> TensorDictBase: ...

    def fake(self, data: TensorDictBase) -> TensorDictBase:
        """A result of the right structure, without any effect. Dry runs use it."""

    def shortcut(self, inputs: dict[Key, Tensor], outputs: dict[Key, Tensor]) -> Shortcut | None:
        """A quicker way to make the call, if there is one.

        The function returned reads `inputs` and fills `outputs`, which both keep their memory.
        Where it cannot fill them, it returns the result of the call instead.
        """


class RecordedCall(NamedTuple):
    """A call that has been made, in a step that may have to be run again.

    Attributes:
        given: Its argument.
        result: What it returned.
        generators: Each generator, with its state after the call.
        redo: Makes its changes to Python objects again, if going back has undone any.
        strided: Whether the strides of the result matter.
    """

    callback: HostCallback
    given: TensorDictBase
    result: TensorDictBase
    generators: list[tuple[torch.Generator, Tensor]]
    redo: Callable[[], None] | None = None
    strided: bool = False

    def repeat(self, callback: HostCallback | None, data: TensorDictBase) -> TensorDictBase:
        """Have the effects of the call once more, without making it."""
        if callback is not self.callback:
            raise RuntimeError(
                f"A step called {self.callback} at first and {callback} when it was run again. "
                "It depends on something that fusion cannot see: pass fuse=False."
            )
        # The call may have changed a tensor that the policy reads. Its real input is what counts.
        for key, value in data.items(True, True):
            first = self.given.get(key, value)
            if isinstance(value, Tensor) and first_difference([Pair(str(key), value, first)], 1e-4):
                value.copy_(first)
        for generator, state in self.generators:
            generator.set_state(state)
        if self.redo is not None:
            self.redo()
        return strided_copy(self.result) if self.strided else self.result.clone()
