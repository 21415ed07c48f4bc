"""Turns the CPU's `_foreach_` ops into one op for each tensor, which generated code can hold.

tensordict uses them for `update_` and for all arithmetic, and so do optimisers and gradient
clipping. On the CPU, torch runs the same loop.
"""

from __future__ import annotations

from typing import Any

import torch

from torchrl_ext.fusion.ir.ops import Op, View, on_cpu
from torchrl_ext.fusion.ir.tree import Tree

aten = torch.ops.aten

_UNARY = ("abs", "exp", "log", "neg", "reciprocal", "sqrt")
_BINARY = {"Scalar": "Scalar", "ScalarList": "Scalar", "List": "Tensor", "Tensor": "Tensor"}
# For each name and overload of a `_foreach_` op, the overload of the op on one tensor.
_OVERLOADS = {
    **{name: {"default": "default"} for name in (*_UNARY, "copy")},
    "zero_": {"default": "default"},
    **dict.fromkeys(("add", "sub", "mul", "div", "lerp"), _BINARY),
    **{name: {"Scalar": "default"} for name in ("clamp_min", "clamp_max")},
    "pow": {"Scalar": "Tensor_Scalar"},
    "norm": {"Scalar": "default"},
}


def unroll(tree: Tree) -> Tree:
    return tree.map_ops(_unrolled)


def _unrolled(op: Op) -> list[Op]:
    family, _, rest = str(op.target).partition("._foreach_")
    name, _, overload = rest.partition(".")
    single = (_OVERLOADS.get(name) or _OVERLOADS.get(name.removesuffix("_"), {})).get(overload)
    if family != "aten" or single is None or not all(on_cpu(view.buffer) for view in op.reads):
        return [op]
    if name == "norm" and op.args[2:]:  # The op on one tensor takes a dtype only by name.
        return [op]
    packet = aten.linalg_vector_norm if name == "norm" else getattr(aten, name)
    target, count = getattr(packet, single), len(op.args[0])
    in_place = name.endswith("_")
    if not in_place and (len(op.results) != count or None in op.results):
        return [op]
    if op.results_share_a_buffer:  # Only one op may make a buffer.
        return [op]
    ops = []
    for i in range(count):
        args: tuple[Any, ...] = tuple(
            each[i] if isinstance(each, tuple | list) and not isinstance(each, View) else each
            for each in op.args
        )
        results, writes = ((None,), args[:1]) if in_place else ((op.results[i],), ())
        ops.append(Op(target, args, dict(op.kwargs), results, writes, where=op.where))
    return ops
