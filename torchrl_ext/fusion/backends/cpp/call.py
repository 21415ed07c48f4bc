"""An op as the lowering rules see it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from torchrl_ext.fusion.backends.cpp.primitives import (
    Code,
    Map,
    Operand,
    Primitive,
    Split,
    Unsupported,
    loops,
    position,
    transpose,
)
from torchrl_ext.fusion.ir.ops import Buffer, Op, View

MIN_TURNED = 64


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
        inputs = tuple(self._aligned(x, out) if isinstance(x, View) else x for x in inputs)
        self.primitives.append(Map(out, expression, inputs, dtype))
        return out

    def _aligned(self, view: View, out: View) -> View:
        """A large matrix that lies transposed to `out` is turned first, square by square."""
        if view.dtype is not torch.float32 or view.size != out.size or len(view.size) not in (2, 3):
            return view
        if out.stride[-2] == 1 != out.stride[-1]:
            return transpose(self._aligned(transpose(view), transpose(out)))
        crossed = view.stride[-2] == out.stride[-1] == 1 and view.stride[-1] > 1
        if not crossed or min(view.size[-2:]) < MIN_TURNED:
            return view
        return self.pack(self.temporary(view.dtype, view.size), view)

    def pack(self, out: View, matrices: View, invariant: bool = False) -> View:
        """Copy a matrix, or a batch of them, into contiguous rows. Longer rows end in zeros."""
        splits = [Split((len(out.size) - 2,) * 2)]
        self.code(_pack, (out,), matrices, invariant=invariant, splits=splits, cycles=out.numel)
        return out

    def code(
        self, body: str | Callable[..., str], writes: tuple[View, ...], *reads: View, **options: Any
    ) -> None:
        self.primitives.append(Code(body, writes, reads, **options))


Rule = Callable[[Call], None]


def _pack(out: View, matrices: View) -> str:
    shape = (*matrices.size[-2:], out.size[-1], out.stride[-2], *matrices.stride[-2:])
    return (
        f"{loops(out.size[:-2])}rx::pack<{', '.join(map(str, shape))}>"
        f"($0 + {position(out.stride[:-2])}, $1 + {position(matrices.stride[:-2])});"
    )


def require(condition: object) -> None:
    if not condition:
        raise Unsupported
