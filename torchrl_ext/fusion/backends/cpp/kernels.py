"""Writes a group of primitives as a C++ function."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import torch

from torchrl_ext.fusion.backends.base import Kernel
from torchrl_ext.fusion.backends.cpp.primitives import (
    C_TYPES,
    Code,
    Map,
    Operand,
    Primitive,
    collapse,
    loops,
    position,
)
from torchrl_ext.fusion.ir.ops import Buffer, View


@dataclass(eq=False)
class CppKernel(Kernel):
    """A function body over the pointers `b0`, `b1`, ... and the floats `s[0]`, `s[1]`, ...

    Floats and offsets are arguments, so that a new curriculum value needs no compiling, and the
    steps of an unrolled loop share their code.

    Attributes:
        operands: For each `b`, the view at whose first element it points. No two share a buffer.
    """

    body: str = ""
    operands: list[View] = field(default_factory=list)
    scalars: list[float] = field(default_factory=list)

    @property
    def source(self) -> str:
        """A template for the definition, with NAME for the function's name."""
        count = range(len(self.operands))
        parameters = "".join(f", char *__restrict b{i}" for i in count)
        return (
            f"static __attribute__((noinline)) int NAME_(const double *s{parameters}) {{\n"
            f"int fault = 0;\n{self.body}\nreturn fault;\n}}\n"
            f'extern "C" int NAME(char **b, const double *s) '
            f"{{ return NAME_(s{''.join(f', b[{i}]' for i in count)}); }}\n"
        )

    def pointer(self, view: View) -> str:
        """C++ for a pointer to the view's first element. The view becomes one of the kernel's."""
        buffers = [operand.buffer for operand in self.operands]
        if view.buffer not in buffers:
            buffers.append(view.buffer)
            self.operands.append(view)
        self.views.append(view)
        index = buffers.index(view.buffer)
        shift = view.byte_offset - self.operands[index].byte_offset
        # Compilers vectorise bytes more readily than bools.
        kind = C_TYPES[view.dtype].replace("bool", "u8")
        return f"(({kind} *)(b{index} + {shift}))"


def write_kernel(members: Sequence[Primitive], private: Collection[Buffer]) -> CppKernel:
    """The kernel for a group. Nothing else reads the `private` buffers, so they may vanish."""
    if isinstance(members[0], Code):
        kernel = _write_code(members[0])
    else:
        kernel = _write_loop([m for m in members if isinstance(m, Map)], private)
    kernel.writes = {view.buffer for member in members for view in member.writes}
    kernel.may_fail = bool(re.search("fault|return", kernel.body))
    return kernel


def _write_code(code: Code) -> CppKernel:
    kernel = CppKernel(scalars=list(code.scalars), invariant=code.invariant)
    views = (*code.writes, *code.reads)
    pointers = [kernel.pointer(view) for view in views]
    body = code.body if isinstance(code.body, str) else code.body(*views)
    kernel.body = re.sub(r"\$(\d+)", lambda match: pointers[int(match[1])], body)
    return kernel


def _write_loop(maps: list[Map], private: Collection[Buffer]) -> CppKernel:
    kernel = CppKernel()
    views = list(dict.fromkeys(view for item in maps for view in (item.out, *item.reads)))
    written = {item.out for item in maps}
    loaded: set[View] = set()
    for i, item in enumerate(maps):
        loaded |= set(item.reads) - {earlier.out for earlier in maps[:i]}
    stored = [view for view in views if view.buffer not in private or view in loaded]
    size, strides = collapse(maps[0].out.size, [view.stride for view in stored or views])
    elements = {
        view: f"{kernel.pointer(view)}[{position(stride)}]"
        for view, stride in zip(stored, strides, strict=False)
    }
    values: dict[View, str] = {}
    head: list[str] = []
    lines: list[str] = []

    def define(view: View, expression: str) -> str:
        kind = C_TYPES[view.dtype]
        values[view] = name = f"v{len(lines)}"
        lines.append(f"{kind} {name} = ({kind})({expression});")
        return name

    def operand(value: Operand, item: Map) -> str:
        kind = C_TYPES[item.dtype or item.out.dtype]
        if isinstance(value, View):
            name = values.get(value) or define(value, elements[value])
            if value.dtype is torch.bool and item.out.dtype.is_floating_point:
                name = f"((i32){name})"  # g++ does not vectorise the direct conversion.
            return name if item.dtype is None else f"(({kind}){name})"
        if isinstance(value, float):
            kernel.scalars.append(value)
            head.append(f"const {kind} c{len(head)} = ({kind})s[{len(head)}];")
            return f"c{len(head) - 1}"
        return f"(({kind})(i64){int(value) % (1 << 64)}ull)"

    for item in maps:
        define(item.out, item.expression.format(*(operand(x, item) for x in item.inputs)))
    lines += [f"{elements[view]} = {values[view]};" for view in stored if view in written]
    kernel.body = "\n".join([*head, loops(size) + "{", *lines, "}"])
    return kernel
