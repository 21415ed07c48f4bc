"""Outside code that a traced step may call, because it keeps no state: a physics step, say."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar

from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from torchrl_ext.fusion.ir.tree_spec import Key
from torchrl_ext.fusion.trace.callbacks import HostCallback, Shortcut, UnguardedCall
from torchrl_ext.fusion.trace.watch import Step

Call = Callable[[HostCallback, TensorDictBase], TensorDictBase]
_call: ContextVar[Call | None] = ContextVar("call", default=None)


class HostKernel(HostCallback):
    """A function from a CPU tensor to one like it, whose result depends on nothing else.

    So all state stays in the step's tensors, where it is saved, and a call may be made again.

    Args:
        name: For dumps.
        bind: Given two NumPy arrays, returns a function that reads the first and fills the second.
            A replay binds once, and calls that at every step.
    """

    def __init__(self, name: str, bind: Callable[..., Callable[[], None]]) -> None:
        self._name, self._bind = name, bind

    def __str__(self) -> str:
        return self._name

    def apply(self, values: Tensor) -> Tensor:
        return self.run(TensorDict(values=values)).get("values")

    def run(self, data: TensorDictBase) -> TensorDictBase:
        """For a subclass that takes and gives other tensors."""
        call = _call.get()
        return self(data) if call is None else call(self, data)

    def __call__(self, data: TensorDictBase) -> TensorDictBase:
        result = (given := data.get("values")).new_empty(given.shape)
        self._bind(given.numpy(), result.numpy())()
        return TensorDict(values=result)

    def fake(self, data: TensorDictBase) -> TensorDictBase:
        return data.clone()

    def shortcut(self, inputs: dict[Key, Tensor], outputs: dict[Key, Tensor]) -> Shortcut | None:
        return UnguardedCall(self._bind(inputs["values",].numpy(), outputs["values",].numpy()))


def is_kernel(value: object) -> bool:
    return HostKernel in type(value).__mro__


def in_fused_step() -> bool:
    """Whether Python is running a step for a fused loop, which may be tracing it."""
    return _call.get() is not None


def calling_kernels(step: Step, call: Call) -> Step:
    """The step, with each use of a kernel made through `call`."""

    def routed(carry: TensorDictBase) -> tuple[TensorDictBase, TensorDictBase]:
        token = _call.set(call)
        try:
            return step(carry)
        finally:
            _call.reset(token)

    return routed
