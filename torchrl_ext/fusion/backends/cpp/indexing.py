"""Rules for ops that read or write at positions held in a tensor. Every position is checked."""

from __future__ import annotations

import math

import torch

from torchrl_ext.fusion.backends.cpp.call import Call, Rule, require
from torchrl_ext.fusion.backends.cpp.primitives import (
    Split,
    expand,
    loops,
    narrow,
    position,
    unsqueeze,
)
from torchrl_ext.fusion.ir.ops import View


def _across(index: View, dim: int, size: tuple[int, ...]) -> View:
    """An index whose dimensions start at `dim`, repeated along the others."""
    for _ in range(dim):
        index = unsqueeze(index, 0)
    while len(index.size) < len(size):
        index = unsqueeze(index, len(index.size))
    return expand(index, size)


def _lookup(size: tuple[int, ...], index: View, limit: int, statement: str, wrap: bool) -> str:
    """Loops that run a statement with `k` read from the index, which is `$2`."""
    inner = len(size)
    while inner and not index.stride[inner - 1]:
        inner -= 1
    rest = loops(size).removeprefix(loops(size[:inner]))
    return (
        f"{loops(size[:inner])}{{ i64 k = $2[{position(index.stride)}]; "
        f"{f'k += k < 0 ? {limit} : 0; ' if wrap else ''}"
        f"if (k < 0 || k >= {limit}) return 1; {rest}{statement}; }}"
    )


def _without(stride: tuple[int, ...], dim: int, count: int = 1) -> tuple[int, ...]:
    return (*stride[:dim], *[0] * count, *stride[dim + 1 :])


def _gather(call: Call) -> None:
    source, out = call["self"], call.out
    require(source.size)
    if call.name == "index":
        given = [(d, index) for d, index in enumerate(call["indices"]) if index is not None]
        require(len(given) == 1 and given[0][1].dtype in (torch.int64, torch.int32))
        dim, index = given[0]
    else:
        dim, index = call["dim"] % len(source.size), call["index"]
    count = len(out.size) - len(source.size) + 1
    if call.name != "gather":
        index = _across(index, dim, out.size)
    require(index.size == out.size)
    read = f"$1[{position(_without(source.stride, dim, count))} + k * {source.stride[dim]}]"

    def body(out: View, _: View, index: View) -> str:
        statement = f"$0[{position(out.stride)}] = {read}"
        return _lookup(out.size, index, source.size[dim], statement, wrap=call.name == "index")

    in_source = [*range(dim), *[None] * count, *range(dim + 1, len(source.size))]
    splits = [Split((d, in_source[d], d)) for d in range(len(out.size))]
    call.code(body, (out,), source, index, splits=splits, cycles=_cycles(index))


def _cycles(index: View) -> float:
    """Each position is likely to miss the cache."""
    positions = math.prod(n for n, step in zip(index.size, index.stride, strict=True) if step)
    return 4 * positions + index.numel / 4


def _scatter(call: Call) -> None:
    out, index = call.out, call["index"]
    require(out.size and len(index.size) == len(out.size) and "reduce" not in call.arguments)
    dim, source = call["dim"] % len(out.size), call.arguments.get("src")
    if source is None:
        value = call.map(call.temporary(out.dtype, ()), "{0}", call["value"])
        source = expand(value, index.size)
    require(len(source.size) == len(out.size))
    if out != call["self"]:
        call.map(out, "{0}", call["self"])
    target = f"$0[{position(_without(out.stride, dim))} + k * {out.stride[dim]}]"
    assign = "+=" if call.name == "scatter_add" else "="
    statement = f"{target} {assign} $1[{position(source.stride)}]"

    def body(out: View, _: View, index: View, __: View) -> str:
        return _lookup(index.size, index, out.size[dim], statement, False)

    splits = [Split((d,) * 4) for d in range(len(out.size)) if d != dim]
    # What it does not write stays, so the result is an input too.
    call.code(body, (out,), source, index, out, splits=splits, cycles=_cycles(index))


def _put_by_mask(call: Call) -> None:
    """`x[mask] = value`, where the value is the same for each position."""
    out, values = call.out, call["values"]
    require(len(call["indices"]) == 1 and not call["accumulate"])
    (mask,) = call["indices"]
    require(mask.dtype is torch.bool and len(values.size) <= len(out.size) - len(mask.size))
    call.map(out, "{0} ? {1} : {2}", _across(mask, 0, out.size), values, call["self"])


def _pad_slice(call: Call) -> None:
    """The gradient of `select` or `slice`."""
    out, grad = call.out, call["grad_output"]
    dim = call["dim"] % len(out.size)
    if call.name == "select_backward":
        start, grad = call["index"] % out.size[dim], unsqueeze(grad, dim)
    else:
        require(call["step"] == 1)
        start = slice(call["start"], None).indices(out.size[dim])[0]
    call.map(out, "{0}", 0)
    call.map(narrow(out, dim, start, grad.size[dim]), "{0}", grad)


RULES: dict[str, Rule] = {
    **dict.fromkeys(("gather", "index_select", "index"), _gather),
    **dict.fromkeys(("scatter", "scatter_add"), _scatter),
    **dict.fromkeys(("select_backward", "slice_backward"), _pad_slice),
    "index_put": _put_by_mask,
}
