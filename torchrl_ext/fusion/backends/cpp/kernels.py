"""Joins primitives into loops, and writes each loop as a C++ function."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass, field

from torchrl_ext.fusion.backends.base import Kernel
from torchrl_ext.fusion.backends.cpp.primitives import (
    C_TYPES,
    Code,
    Map,
    Operand,
    Primitive,
    collapse,
    expand,
    loops,
    position,
)
from torchrl_ext.fusion.ir.ops import Buffer, View

MAX_MAPS = 48  # In one loop. Longer ones run out of registers and compile slowly.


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


def fuse(primitives: list[Primitive], needed: set[Buffer]) -> list[CppKernel]:
    """The kernels for some primitives. Temporaries that are not `needed` later may vanish."""
    groups: list[_Group] = []
    for primitive in primitives:
        _join(groups, _squeezed(primitive) if isinstance(primitive, Map) else primitive)
    users = Counter(buffer for group in groups for buffer in group.touched)
    kernels = []
    for group in groups:
        if isinstance(group.members[0], Code):
            kernels.append(_write_code(group.members[0]))
        else:
            private = {b for b in group.touched if b.kind == "temp" and users[b] == 1} - needed
            kernels.append(_write_loop([m for m in group.members if isinstance(m, Map)], private))
        kernels[-1].writes = {view.buffer for member in group.members for view in member.writes}
        kernels[-1].may_fail = bool(re.search("fault|return", kernels[-1].body))
    return kernels


def _squeezed(item: Map) -> Map:
    """The same map with every view in the shape of the result, less its dimensions of one."""
    dims = [d for d, n in enumerate(item.out.size) if n > 1]

    def fit(view: View) -> View:
        view = expand(view, item.out.size)
        size, stride = (tuple(values[d] for d in dims) for values in (view.size, view.stride))
        return view._replace(size=size, stride=stride)

    inputs = tuple(fit(x) if isinstance(x, View) else x for x in item.inputs)
    return Map(fit(item.out), item.expression, inputs, item.dtype, item.group)


class _Group:
    """The primitives of one kernel: a `Code` alone, or maps that share a loop."""

    def __init__(self) -> None:
        self.members: list[Primitive] = []
        self.touched: dict[Buffer, list[tuple[View, bool, object]]] = {}

    def add(self, primitive: Primitive) -> None:
        self.members.append(primitive)
        for access in _accesses(primitive):
            self.touched.setdefault(access[0].buffer, []).append(access)

    def conflicts(self, primitive: Primitive) -> list[bool]:
        """For each access whose order matters, whether one loop would keep that order."""
        return [
            view == other or (group is not None and group is other_group)
            for view, writes, group in _accesses(primitive)
            for other, other_writes, other_group in self.touched.get(view.buffer, ())
            if writes or other_writes
        ]

    def suits(self, item: Map) -> bool:
        first = self.members[0]
        return (
            isinstance(first, Map)
            and first.out.size == item.out.size
            and len(self.members) < MAX_MAPS
        )


def _accesses(primitive: Primitive) -> list[tuple[View, bool, object]]:
    group = primitive.group if isinstance(primitive, Map) else None
    return [(v, False, None) for v in primitive.reads] + [
        (v, True, group) for v in primitive.writes
    ]


def _join(groups: list[_Group], primitive: Primitive) -> None:
    """Add a map to the latest loop that it can move up to, or start a new group."""
    for group in reversed(groups[-16:]) if isinstance(primitive, Map) else ():
        conflicts = group.conflicts(primitive)
        if isinstance(primitive, Map) and group.suits(primitive) and all(conflicts):
            group.add(primitive)
            return
        if conflicts:
            break
    groups.append(_Group())
    groups[-1].add(primitive)


def _write_code(code: Code) -> CppKernel:
    kernel = CppKernel(scalars=list(code.scalars), invariant=code.invariant)
    pointers = [kernel.pointer(view) for view in (*code.writes, *code.reads)]
    kernel.body = re.sub(r"\$(\d+)", lambda match: pointers[int(match[1])], code.body)
    return kernel


def _write_loop(maps: list[Map], private: set[Buffer]) -> CppKernel:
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
