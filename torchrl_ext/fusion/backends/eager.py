"""The back end that takes every op: it calls torch's own kernels, one for each."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from torchrl_ext.devices import resolve_device
from torchrl_ext.devices.transfer import Transfer
from torchrl_ext.fusion.backends.base import Backend, Kernel
from torchrl_ext.fusion.ir import interpreter
from torchrl_ext.fusion.ir.interpreter import Resolver
from torchrl_ext.fusion.ir.ops import Buffer, Op, is_transfer, on_cpu


@dataclass(eq=False)
class EagerKernel(Kernel):
    """One op, or several transfers in the same direction, which are packed into one copy."""

    ops: list[Op] = field(default_factory=list)


class EagerBackend(Backend):
    name = "eager"

    def lower(self, op: Op, invariant: set[Buffer]) -> list[Op]:
        return [op]

    def fuse(self, lowered: list[Op], live_out: set[Buffer]) -> list[EagerKernel]:
        groups = [lowered] if all(map(is_transfer, lowered)) else [[op] for op in lowered]
        return [
            EagerKernel([view for op in ops for view in (*op.reads, *op.outputs)], ops=ops)
            for ops in groups
        ]

    def bind(self, kernel: EagerKernel, tensor: Resolver) -> Callable[[], object]:
        if not is_transfer(kernel.ops[0]):
            return interpreter.bind(kernel.ops[0], tensor)
        device = next(view.buffer.device for view in kernel.views if not on_cpu(view.buffer))
        targets = [tensor(op.outputs[0]) for op in kernel.ops]
        return Transfer(resolve_device(device), targets, [tensor(op.reads[0]) for op in kernel.ops])
