"""Writes a program as C++ loops over tiles of envs. That is how it runs on the CPU."""

from __future__ import annotations

import ctypes
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from torchrl_ext.envs.compiled.graph.lanes import VECTORISED, Kind, Stage, kept, needs, staged
from torchrl_ext.envs.compiled.graph.nodes import BOOL, DOUBLE, FLOAT, Node
from torchrl_ext.envs.compiled.graph.program import FAULT, Key, Program
from torchrl_ext.fusion import load_native

MASK: Key = ("_mask",)  # An optional input. Envs outside it keep what the inputs have.
ON_STACK, IN_SOURCE = 128, 64  # The largest array, and the largest constant.
OPTIMISED_NODES = 1500  # The C++ compiler would take long over more.
LESS_EFFORT = '__attribute__((noinline, optimize("O1", "fp-contract=off", "wrapv")))'
PART = 500  # The nodes in one function of such a program.
HEADERS = ("numpy.h", "lanes.h")
TYPES = {"bool": "bool", "int64": "i64", "float32": "float", "float64": "double"}
TYPES |= {"uint8": "unsigned char"}
EXPRESSIONS = {
    "add": "{0} + {1}",
    "subtract": "{0} - {1}",
    "multiply": "{0} * {1}",
    "divide": "{0} / {1}",
    "negative": "-{0}",
    "less": "{0} < {1}",
    "less_equal": "{0} <= {1}",
    "equal": "{0} == {1}",
    "logical_and": "{0} & {1}",
    "logical_or": "{0} | {1}",
    "logical_not": "!{0}",
    "bitwise_and": "{0} & {1}",
    "bitwise_or": "{0} | {1}",
    "bitwise_xor": "{0} ^ {1}",
    "select": "{0} ? {1} : {2}",
    "cast": "{0}",
}
_FUNCTION = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64)


class BoundProgram(NamedTuple):
    """Calling it fills the outputs, and gives how many envs have a fault.

    Attributes:
        native: The address of the function, and its arguments.
        memory: What those point to.
    """

    function: Callable[[int, int], int]
    native: tuple[int, int, int]
    memory: object

    def __call__(self) -> int:
        return self.function(*self.native[1:])


class NativeProgram:
    """The source of a program, and once it is loaded, its function."""

    def __init__(self, program: Program) -> None:
        self._inputs, self._outputs = list(program.inputs), list(program.outputs)
        writer = _Writer(program)
        self.source, self._tables, self._scratch = writer.source(), writer.tables, writer.scratch
        self.address = 0

    def bind(
        self, inputs: Mapping[Key, np.ndarray], outputs: Mapping[Key, np.ndarray]
    ) -> BoundProgram:
        """For arrays that keep their memory.

        All arrays are contiguous. With a `MASK`, the inputs also have a value for each output.
        """
        arrays: list[np.ndarray | None] = [inputs[key] for key in self._inputs]
        arrays += [outputs[key] for key in self._outputs]
        arrays += [inputs.get(key) for key in self._outputs]
        more = [outputs[FAULT], inputs.get(MASK), np.empty(self._scratch, np.uint8), *self._tables]
        addresses = [None if x is None else x.ctypes.data for x in (*arrays, *more)]
        pointers = (ctypes.c_void_p * len(addresses))(*addresses)
        native = self.address, ctypes.addressof(pointers), len(outputs[FAULT])
        return BoundProgram(_FUNCTION(self.address), native, (pointers, arrays, more))


def load(programs: Sequence[NativeProgram]) -> None:
    addresses = load_native(program.source for program in programs)
    for program in programs:
        program.address = addresses[program.source]


class _Writer:
    """Within a stage, node 7 of the env in lane `l` is `v7`. Between stages it is `kept.v7[l]`."""

    def __init__(self, program: Program) -> None:
        self.tables: list[np.ndarray] = []
        self.scratch = 0
        program, self._stages = staged(program)
        self._program, self._nodes = program, program.nodes()
        self._kept = kept(program, self._stages)
        self._scratch_argument = len(program.inputs) + 2 * len(program.outputs) + 2
        self._names = {node: f"v{i}" for i, node in enumerate(self._nodes)}
        ordered = (node for stage in self._stages for node in stage.nodes)
        self._last_use: dict[Node, Node | None] = {x: n for n in ordered for x in n.args}
        self._last_use |= dict.fromkeys(program.results())
        self._inputs = {key: f"in{i}" for i, key in enumerate(program.inputs)}
        self._outputs = {key: f"out{i}" for i, key in enumerate(program.outputs)}
        self._made_in_output: dict[Node, tuple[Key, int]] = {}
        self._places = {
            node: (key, start)
            for key, start, node in program.writes
            if node.size > 1 and node.op != "read" and node.dtype == program.outputs[key].dtype
        }

    def source(self) -> str:
        last, is_large = self._scratch_argument, len(self._nodes) > OPTIMISED_NODES
        effort = LESS_EFFORT if is_large else ""
        columns = self._columns()
        rows = [
            *(Path(__file__).with_name(name).read_text() for name in HEADERS),
            f'extern "C" {effort} i64 NAME(char **p, i64 count) {{',
            f"bool *fault = (bool *)p[{last - 2}], *mask = (bool *)p[{last - 1}];",
            f"if (mask) {{ {self._keeping()} __builtin_memset(fault, 0, count); }}",
            "volatile int hidden = 0; const int zero = hidden;",
            *(f"{x} *const all_{name} = ({x} *)p[{i}];" for i, (name, x, _) in enumerate(columns)),
            *(self._constant(node) for node in self._nodes if node.is_constant),
            "struct alignas(64) {",
            *(self._lanes(node) for node in self._nodes if node in self._kept),
            "} kept = {};",  # Idle lanes compute on these zeros.
            "i64 faults = 0, next = 0, envs[lanes::COUNT];",
            "while (const int used = lanes::fill(envs, next, count, mask)) {",
            *(row for stage in self._stages for row in self._stage(stage)),
            "}\nreturn faults;\n}\n",
        ]
        return "\n".join(rows)

    def _columns(self) -> Iterator[tuple[str, str, int]]:
        columns = [*self._program.inputs.values(), *self._program.outputs.values()]
        names = [*self._inputs.values(), *self._outputs.values()]
        for name, (shape, dtype) in zip(names, columns, strict=True):
            yield name, TYPES[dtype.name], math.prod(shape)

    def _keeping(self) -> str:
        outputs, copies = self._program.outputs, []
        for i, (shape, dtype) in enumerate(outputs.values(), len(self._inputs)):
            size = math.prod(shape) * dtype.itemsize
            copies.append(f"__builtin_memcpy(p[{i}], p[{i + len(outputs)}], count * {size});")
        return " ".join(copies)

    def _lanes(self, node: Node) -> str:
        kind, name = TYPES[node.dtype.name], self._names[node]
        if node.size != 1:
            return f"{kind} {name}[lanes::COUNT][{node.size}];"
        # Bytes would have the compiler unroll a loop eight times.
        return f"{'i64' if node.dtype == BOOL else kind} {name}[lanes::COUNT];"

    def _stage(self, stage: Stage) -> Iterator[str]:
        names = self._names
        if stage.kind == Kind.CALLS:
            for node in stage.nodes:
                args = (
                    names[x] if x.is_constant else f"kept.{names[x]}" for x in (node, *node.args)
                )
                yield f"lanes::{node.op}(used, {', '.join(args)});"
            return
        if stage.kind == Kind.VECTOR:
            yield "for (int l = 0; l < lanes::COUNT; ++l) {"
        else:
            yield "for (int l = 0; l < used; ++l) {\nconst i64 e = envs[l];"
            for name, kind, size in self._columns():
                yield f"{kind} *__restrict {name} = all_{name} + e * {size};"
        if stage is self._stages[-1]:
            yield from self._zeroing()
        for node in needs(self._program, self._stages, stage):
            if node.op == "read" and stage.kind == Kind.SCALAR:
                yield self._read(node)
            else:
                kind = TYPES[node.dtype.name] if node.size == 1 else "auto"
                yield f"{kind} {names[node]} = kept.{names[node]}[l];"
        # The time to compile a function grows with the square of its length.
        length = PART if len(self._nodes) > OPTIMISED_NODES else OPTIMISED_NODES
        starts = range(0, len(stage.nodes), length)
        for start in starts:
            if start:
                yield f"[&]() {LESS_EFFORT} {{"
            yield from self._computing(stage.nodes[start : start + length])
        if stage is self._stages[-1]:
            yield from self._writes()
        yield "}();" * len(starts[1:]) + "}"

    def _computing(self, nodes: list[Node]) -> Iterator[str]:
        names = self._names
        for size, group in itertools.groupby(nodes, _loop_size):
            run = list(group)
            if size > 1:
                yield "".join(map(self._declare, run))
                yield _loop(size, ", ".join(map(self._assignment, run)))
            else:
                yield from map(self._statement, run)
            yield from (
                f"kept.{names[x]}[l] = {names[x]};" for x in run if x.size == 1 and x in self._kept
            )

    def _zeroing(self) -> Iterator[str]:
        program = self._program
        for key, (shape, _) in program.outputs.items():
            if sum(node.size for name, _, node in program.writes if name == key) < math.prod(shape):
                yield _loop(math.prod(shape), f"{self._outputs[key]}[i] = 0")

    def _writes(self) -> Iterator[str]:
        program = self._program
        for key, start, node in program.writes:
            if self._made_in_output.get(node) != (key, start):
                yield _loop(node.size, f"{self._outputs[key]}[{start} + i] = {self._at(node)}")
        faults = " | ".join(dict.fromkeys(self._at(fault.when) for fault in program.faults))
        yield f"faults += fault[e] = {faults or 'false'};"

    def _at(self, node: Node, index: str = "i") -> str:
        name = self._names[node]
        return name if node.size == 1 else f"{name}[{index}]"

    def _pointer(self, node: Node) -> str:
        return f"&{self._names[node]}" if node.size == 1 else self._names[node]

    def _declare(self, node: Node) -> str:
        kind, name = TYPES[node.dtype.name], self._names[node]
        if node in self._kept and node.size != 1:
            return f"{kind} *{name} = kept.{name}[l]; "
        if node in self._places:
            key, start = self._made_in_output[node] = self._places[node]
            return f"{kind} *{name} = {self._outputs[key]} + {start}; "
        if node.size <= ON_STACK:
            return f"{kind} {name}; " if node.size == 1 else f"{kind} {name}[{node.size}]; "
        start = self.scratch
        self.scratch += -(-node.size * node.dtype.itemsize // 64) * 64
        return f"{kind} *__restrict {name} = ({kind} *)(p[{self._scratch_argument}] + {start}); "

    def _statement(self, node: Node) -> str:
        op, args = node.op, node.args
        if op == "read":
            return self._read(node)
        if op == "put":
            return self._put(node)
        if op in ("reduce", "accumulate", "argsort"):
            return self._declare(node) + self._along_rows(node)
        if op == "concat":
            starts = np.cumsum([0, *(part.size for part in args)])
            copies = (
                _loop(part.size, f"{self._at(node, f'{start} + i')} = {self._at(part)}")
                for start, part in zip(starts, args, strict=False)
            )
            return self._declare(node) + " ".join(copies)
        return self._declare(node) + _loop(node.size, self._assignment(node))

    def _assignment(self, node: Node) -> str:
        op, args = node.op, node.args
        if op == "take":
            value = self._at(args[0], self._position(args[1], args[0]))
        elif op == "cast" and node.dtype.kind == "i" and args[0].dtype.kind == "f":
            value = f"np::integer({self._at(args[0])})"
        elif op == "cast" and (args[0].dtype, node.dtype) == (DOUBLE, FLOAT):
            value = f"np::narrowed({self._at(args[0])}, zero)"
        elif op == "select" and node.dtype == BOOL:  # g++ does not vectorise a choice of flags.
            value = "({0} & {1}) | (!{0} & {2})".format(*map(self._at, args))
        else:
            value = _expression(op, *map(self._at, args))
        return f"{self._at(node)} = {value}"

    def _position(self, at: Node, source: Node) -> str:
        is_inside = at.low >= 0 and at.high < source.size
        is_run = at.is_constant and np.array_equal(at.detail, np.arange(at.low, at.high + 1))
        if is_inside and is_run:
            return f"{at.low} + i"
        is_sure = is_inside and at.is_constant  # Bounds of inputs are not trusted with memory.
        return self._at(at) if is_sure else f"np::within({self._at(at)}, {source.size})"

    def _constant(self, node: Node) -> str:
        kind, name = TYPES[node.dtype.name], self._names[node]
        if node.size == 1:
            return f"const {kind} {name} = {_literal(node.detail[0])};"
        if 0 < node.size <= IN_SOURCE:
            return f"static const {kind} {name}[] = {{{', '.join(map(_literal, node.detail))}}};"
        self.tables.append(np.ascontiguousarray(node.detail))
        return f"const {kind} *{name} = ({kind} *)p[{self._scratch_argument + len(self.tables)}];"

    def _read(self, node: Node) -> str:
        key, start = node.detail
        if node.size > 1 and node.dtype == self._program.inputs[key].dtype:
            return f"const auto *{self._names[node]} = {self._inputs[key]} + {start};"
        copy = f"{self._at(node)} = {self._inputs[key]}[{start} + i]"
        return self._declare(node) + _loop(node.size, copy)

    def _put(self, node: Node) -> str:
        source, at, values = node.args
        is_spare = self._last_use[source] is node and source not in (at, values)
        is_spare &= node not in self._kept
        if is_spare and source.size > 1 and source.op not in ("constant", "read"):
            self._names[node], start = self._names[source], ""
        else:
            start = self._declare(node) + _loop(node.size, f"{self._at(node)} = {self._at(source)}")
        target = self._at(node, self._position(at, node))
        return start + _loop(at.size, f"{target} = {self._at(values)}")

    def _along_rows(self, node: Node) -> str:
        (name, length), (rows,) = node.detail, node.args
        row, own = f"({self._pointer(rows)} + i * {length})", self._at(node)
        if node.op == "argsort":
            work = f"np::argsort({row}, {self._pointer(node)} + i * {length}, {length})"
        elif node.op == "reduce" and name in ("add", "argmax"):
            work = f"{own} = np::{'sum' if name == 'add' else name}({row}, {length})"
        else:
            combined = _expression(name, "total", f"{row}[k]")
            work = f"{{ {TYPES[node.dtype.name]} total = {row}[0]; "
            if node.op == "reduce":
                work += f"for (i64 k = 1; k < {length}; ++k) total = {combined}; {own} = total; }}"
            else:
                own = self._at(node, f"i * {length} + k")
                work += (
                    f"for (i64 k = 0; k < {length}; ++k) {own} = total = k ? {combined} : total; }}"
                )
        return _loop(rows.size // length, work)


def _loop_size(node: Node) -> int:
    """Neighbours share a loop if it can be vectorised. Arrays that only it uses then vanish."""
    return node.size if node.op in VECTORISED else 0


def _expression(op: str, *args: str) -> str:
    return EXPRESSIONS[op].format(*args) if op in EXPRESSIONS else f"np::{op}({', '.join(args)})"


def _loop(count: int, statement: str) -> str:
    if count == 1:
        return f"{{ const i64 i = 0; {statement}; }}"
    return f"for (i64 i = 0; i < {count}; ++i) {statement};"


def _literal(value: np.generic) -> str:
    number = value.item()
    if isinstance(number, int):
        return str(number).lower() if abs(number) < 2**31 else f"(i64){number % 2**64}ull"
    if math.isfinite(number):
        return number.hex()
    return '__builtin_nan("")' if math.isnan(number) else f"{'-' * (number < 0)}__builtin_inf()"
