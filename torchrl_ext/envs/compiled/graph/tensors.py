"""Runs a program as torch's ops, on all envs at once. That is how it runs on an accelerator."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchrl_ext.envs.compiled.graph.nodes import DOUBLE, Node, in_order
from torchrl_ext.envs.compiled.graph.program import FAULT, Key, Program
from torchrl_ext.envs.compiled.samplers.stream import BITS, INCREMENT, LAST_SHIFT, ROUNDS

Tensors = dict[Key, Tensor]
Disturb = Callable[[Node, Tensor], Tensor]

RENAMED = {"equal": "eq", "power": "pow", "rint": "round", "select": "where"}
REDUCTIONS = {
    "add": "sum",
    "multiply": "prod",
    "minimum": "amin",
    "maximum": "amax",
    "logical_or": "any",
    "logical_and": "all",
    "argmax": "argmax",
}


def torch_dtype(dtype: np.dtype, double: bool = True) -> torch.dtype:
    return torch.float32 if dtype == DOUBLE and not double else getattr(torch, dtype.name)


class TensorProgram:
    """Each node is a tensor of [envs, size], or with one row if it is constant.

    Args:
        program: What to run.
        device: Where.
        double: Whether float64 is to be had. If not, float32 takes its place.
        watched: Further nodes whose values `evaluate` keeps, with all that they depend on.
    """

    def __init__(
        self,
        program: Program,
        device: torch.device,
        double: bool = True,
        watched: Iterable[Node] | None = None,
    ) -> None:
        self._device, self._double = device, double
        results = program.results()
        self.nodes = in_order([*results, *(watched or ())])
        place = {node: i for i, node in enumerate(self.nodes)}
        last_use = {arg: node for node in self.nodes for arg in node.args}
        kept = set(results if watched is None else self.nodes)
        self._steps = tuple(
            (
                self._function(node),
                tuple(place[arg] for arg in node.args),
                tuple(place[x] for x in node.args if last_use[x] is node and x not in kept),
            )
            for node in self.nodes
        )
        self._faults = tuple(dict.fromkeys(place[fault.when] for fault in program.faults))
        self._outputs = tuple(
            (
                key,
                column.shape,
                torch_dtype(column.dtype, double),
                _parts(program, key, place),
            )
            for key, column in program.outputs.items()
        )

    def __call__(self, inputs: Mapping[Key, Tensor]) -> Tensors:
        return self.outputs(self.evaluate(inputs), len(next(iter(inputs.values()))))

    def evaluate(self, inputs: Mapping[Key, Tensor], disturb: Disturb | None = None) -> list[Any]:
        """The values of `nodes`."""
        values: list[Any] = []
        for function, args, finished in self._steps:
            value = function(*[values[i] for i in args]) if args else function(inputs)
            values.append(value if disturb is None else disturb(self.nodes[len(values)], value))
            for i in finished:
                values[i] = None
        return values

    def outputs(self, values: list[Any], count: int) -> Tensors:
        zeros = partial(torch.zeros, device=self._device)
        flags = [values[i] for i in self._faults]
        found = {
            FAULT: functools.reduce(torch.logical_or, flags, zeros(count, 1, dtype=torch.bool))
        }
        for key, shape, dtype, parts in self._outputs:
            columns = [
                zeros(count, size, dtype=dtype) if i is None else values[i].to(dtype)
                for i, size in parts
            ]
            found[key] = torch.cat([x.expand(count, -1) for x in columns], 1).view(count, *shape)
        return found

    def _function(self, node: Node) -> Callable[..., Tensor]:
        op, dtype = node.op, torch_dtype(node.dtype, self._double)
        if op == "constant":
            values = torch.tensor(node.detail, device="cpu").to(dtype).to(self._device)
            return partial(_given, values.view(1, -1))
        if op == "read":
            key, start = node.detail
            return partial(_read, key, start, node.size, dtype)
        if op in ("cast", "unit"):
            return partial(_cast if op == "cast" else _unit, dtype)
        if op in ("reduce", "accumulate", "argsort"):
            return partial(_along_rows, op, *node.detail)
        if op in ("floor_divide", "remainder", "fmod") and node.dtype.kind == "i":
            is_safe = node.args[1].low > 0
            return getattr(torch, op) if is_safe else partial(_divide, op)
        return _FUNCTIONS.get(op) or getattr(torch, RENAMED.get(op, op))


def _parts(program: Program, key: Key, place: dict[Node, int]) -> tuple[Any, ...]:
    """An output from left to right: places of nodes, or None for zeros, each with its size."""
    parts: list[tuple[int | None, int]] = []
    end, width = 0, math.prod(program.outputs[key].shape)
    own = ((start, node) for name, start, node in program.writes if name == key and node.size)
    for start, node in sorted(own, key=lambda write: write[0]):
        if start > end:
            parts.append((None, start - end))
        parts.append((place[node], node.size))
        end = start + node.size
    return (*parts, (None, width - end)) if end < width or not parts else tuple(parts)


def _given(values: Tensor, inputs: Any) -> Tensor:
    return values


def _read(key: Key, start: int, size: int, dtype: torch.dtype, inputs: Any) -> Tensor:
    columns = inputs[key]
    return columns.reshape(len(columns), -1)[:, start : start + size].to(dtype)


def _cast(dtype: torch.dtype, values: Tensor) -> Tensor:
    return values.to(dtype)


def _divide(op: str, a: Tensor, b: Tensor) -> Tensor:
    """As NumPy divides integers, where torch would raise or the processor trap."""
    is_odd = (b == 0) | (b == -1)
    result = getattr(torch, op)(a, torch.where(is_odd, 1, b))
    return torch.where(is_odd, a * b, result) if op == "floor_divide" else result


def _same_rows(*tensors: Tensor) -> list[Tensor]:
    count = max(map(len, tensors))
    return [tensor.expand(count, -1) for tensor in tensors]


def _take(source: Tensor, at: Tensor) -> Tensor:
    at = at.clamp(0, source.shape[1] - 1)
    if len(source) == 1:
        return source[0].index_select(0, at.reshape(-1)).view(at.shape)
    return source.gather(1, at.expand(len(source), -1))


def _put(source: Tensor, at: Tensor, values: Tensor) -> Tensor:
    source, at, values = _same_rows(source, at.clamp(0, source.shape[1] - 1), values)
    return source.scatter(1, at, values)


def _concat(*parts: Tensor) -> Tensor:
    return torch.cat(_same_rows(*parts), 1)


def _along_rows(op: str, name: str, length: int, values: Tensor) -> Tensor:
    rows = values.reshape(len(values), -1, length)
    if op == "reduce":
        rows = rows.to(torch.int32) if name == "argmax" and rows.dtype is torch.bool else rows
        return getattr(torch, REDUCTIONS[name])(rows, 2)
    if op == "argsort":
        rows = rows.argsort(dim=2, stable=True)
    elif name in ("add", "multiply"):
        rows = rows.cumsum(2) if name == "add" else rows.cumprod(2)
    else:
        rows = (rows.cummax(2) if name == "maximum" else rows.cummin(2)).values
    return rows.reshape(len(values), -1)


def _bits(counters: Tensor) -> Tensor:
    def signed(word: int) -> int:
        return word - (word >> 63 << 64)

    def shifted(words: Tensor, by: int) -> Tensor:
        return (words >> by) & ((1 << 64 - by) - 1)

    words = counters * signed(INCREMENT)
    for shift, factor in ROUNDS:
        words = (words ^ shifted(words, shift)) * signed(factor)
    return shifted(words ^ shifted(words, LAST_SHIFT), 64 - BITS)


def _unit(dtype: torch.dtype, counters: Tensor) -> Tensor:
    values = _bits(counters).to(dtype) * 2.0**-BITS
    return values if dtype is torch.float64 else values.clamp_max(1 - 2.0**-24)


_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "take": _take,
    "put": _put,
    "concat": _concat,
    "bits": _bits,
    "left_shift": torch.bitwise_left_shift,
    "right_shift": torch.bitwise_right_shift,
}
