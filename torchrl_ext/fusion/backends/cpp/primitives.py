"""The two things that ops are lowered to, and arithmetic on views."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from torchrl_ext.fusion.ir.ops import View

C_TYPES = {
    torch.bool: "bool",
    torch.uint8: "u8",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.bfloat16: "u16",  # Its bits.
    torch.float32: "float",
    torch.float64: "double",
}

Operand = View | bool | int | float


class Unsupported(Exception):
    """This use of an op has no native code, and is left to torch."""


@dataclass
class Map:
    """`out = expression(*inputs)` for each element, with broadcasting.

    Attributes:
        expression: C++, in which `{0}` is the first input.
        dtype: What inputs are converted to first; None leaves views as they are.
        group: Maps of one group write parts of a buffer that do not overlap.
    """

    out: View
    expression: str
    inputs: tuple[Operand, ...]
    dtype: torch.dtype | None = None
    group: object = None

    @property
    def reads(self) -> tuple[View, ...]:
        return tuple(operand for operand in self.inputs if isinstance(operand, View))

    @property
    def writes(self) -> tuple[View, ...]:
        return (self.out,)


class Split(NamedTuple):
    """A way to cut a piece of work into tiles that do not depend on each other.

    Attributes:
        dims: For each view, the dimension that is cut. With None, every tile has all of the view.
            If that view is the result, it is the sum of what the tiles give.
        least: Tiles with fewer rows than this would be slow.
    """

    dims: tuple[int | None, ...]
    least: int = 1


@dataclass
class Code:
    """C++ statements. `$0` points to the first element of `writes + reads`, and so on.

    They may set `fault`, which hands the step back to Python so that torch raises its own error.

    Attributes:
        body: The statements, or a function that writes them for any tile of `writes + reads`.
        splits: How it can be tiled, the best first.
        cycles: About how long a core takes for it.
        scalars: Available as `s[0]` and so on.
        invariant: The inputs are loop-invariant, so it is enough to run this before the first step.
    """

    body: str | Callable[..., str]
    writes: tuple[View, ...]
    reads: tuple[View, ...] = ()
    scalars: tuple[float, ...] = ()
    invariant: bool = False
    splits: Sequence[Split] = ()
    cycles: float = 0


Primitive = Map | Code


def expand(view: View, size: Sequence[int]) -> View:
    extra = len(size) - len(view.size)
    if extra < 0:
        if any(n != 1 for n in view.size[:-extra]):
            raise Unsupported
        return expand(view._replace(size=view.size[-extra:], stride=view.stride[-extra:]), size)
    stride = (0 if n == 1 else step for n, step in zip(view.size, view.stride, strict=True))
    return view._replace(size=tuple(size), stride=(*[0] * extra, *stride))


def narrow(view: View, dim: int, start: int, length: int) -> View:
    size = (*view.size[:dim], length, *view.size[dim + 1 :])
    return view._replace(size=size, offset=view.offset + start * view.stride[dim])


def unsqueeze(view: View, dim: int) -> View:
    size, stride = view.size, view.stride
    return view._replace(
        size=(*size[:dim], 1, *size[dim:]), stride=(*stride[:dim], 0, *stride[dim:])
    )


def transpose(view: View) -> View:
    """With its last two dimensions swapped."""
    size, stride = ((*each[:-2], each[-1], each[-2]) for each in (view.size, view.stride))
    return view._replace(size=size, stride=stride)


def outermost_first(view: View) -> list[int]:
    return sorted(range(len(view.size)), key=lambda dim: -view.stride[dim])


def loops(size: Sequence[int], name: str = "i") -> str:
    return "".join(
        f"for (i64 {name}{d} = 0; {name}{d} < {n}; ++{name}{d}) " for d, n in enumerate(size)
    )


def position(stride: Sequence[int], name: str = "i") -> str:
    """The offset of the element that `loops` is at."""
    return " + ".join(f"{name}{d} * {step}" for d, step in enumerate(stride) if step) or "0"


def collapse(
    size: Sequence[int], strides: list[Sequence[int]]
) -> tuple[list[int], list[list[int]]]:
    """The fewest loops that visit the same elements, in the memory order of the first view."""
    dims = sorted((d for d, n in enumerate(size) if n > 1), key=lambda d: -strides[0][d])
    sizes: list[int] = []
    innermost: list[int] = []  # Of the dimensions that each loop covers.
    for d in dims:
        if sizes and all(stride[innermost[-1]] == stride[d] * size[d] for stride in strides):
            sizes[-1] *= size[d]
            innermost[-1] = d
        else:
            sizes.append(size[d])
            innermost.append(d)
    return sizes, [[stride[d] for d in innermost] for stride in strides]
