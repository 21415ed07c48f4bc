"""An op as the lowering rules see it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from torchrl_ext.fusion.ir import Buffer, Op, View
from torchrl_ext.fusion.native.primitives import Code, Map, Operand, Primitive, Unsupported


@dataclass
class Call:
    """An op being lowered. `call["dim"]` is an argument, and `primitives` collects the result."""

    op: Op
    name: str  # Without the underscore of an in-place op.
    arguments: dict[str, Any]
    steady: set[Buffer]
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
