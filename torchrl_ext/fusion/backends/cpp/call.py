"""An op as the lowering rules see it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from torchrl_ext.fusion.backends.cpp.primitives import Code, Map, Operand, Primitive, Unsupported
from torchrl_ext.fusion.ir.ops import Buffer, Op, View


@dataclass
class Call:
    """An op being lowered.

    A rule reads arguments by their names in the schema, as in `call["dim"]`. It adds to
    `primitives` through `map` and `code`, or leaves the op to torch through `require`.

    Attributes:
        invariant: The buffers whose values stay the same from step to step.
    """

    op: Op
    name: str  # Without the underscore of an in-place op.
    arguments: dict[str, Any]
    invariant: set[Buffer]
    make_temporary: Callable[[torch.dtype, tuple[int, ...], str], View]
    primitives: list[Primitive] = field(default_factory=list)

    def __getitem__(self, name: str) -> Any:
        if name not in self.arguments:
            raise Unsupported  # Another overload than the rule was written for.
        return self.arguments[name]

    @property
    def out(self) -> View:
        return self.op.outputs[0]

    def temporary(self, dtype: torch.dtype, size: tuple[int, ...], kind: str = "temp") -> View:
        return self.make_temporary(dtype, size, kind)

    def map(
        self, out: View, expression: str, *inputs: Operand, dtype: torch.dtype | None = None
    ) -> View:
        require(all(isinstance(operand, Operand) for operand in inputs))
        self.primitives.append(Map(out, expression, inputs, dtype))
        return out

    def code(self, body: str, writes: tuple[View, ...], *reads: View, **options: Any) -> None:
        self.primitives.append(Code(body, writes, reads, **options))


def require(condition: object) -> None:
    if not condition:
        raise Unsupported
