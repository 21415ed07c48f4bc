"""Moves a block's random draws to its start, so that all other ops can be compiled as one graph.

The draws stay with torch's own kernels and keep their order. So they give the numbers that the
uncompiled step would, from any generator, and compiled code can be compared with it.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from torchrl_ext.fusion.ir import schemas
from torchrl_ext.fusion.ir.ops import Buffer, Op
from torchrl_ext.fusion.ir.tree import Block, Tree

aten = torch.ops.aten

# The in-place op that each of these is, on new memory.
FILLS = {"rand": aten.uniform_.default, "randn": aten.normal_.default}
IN_PLACE = {"uniform_", "normal_", "exponential_", "random_", "bernoulli_"}


def hoist_random(tree: Tree) -> Tree:
    serial = itertools.count()
    return tree.with_roots({layout: _visit(root, serial) for layout, root in tree.roots.items()})


def _visit(block: Block, serial: Iterator[int]) -> Block:
    ops: list[Op] = []
    first_free = 0  # No draw may pass an earlier one.
    for op in block.ops:
        draw = None if op.rng is None or op in block.variants else _as_fill(op)
        if draw is None:
            ops.append(op)
            if op.rng is not None or op.target is schemas.RECEIVE:
                first_free = len(ops)
            continue
        (out,), (target, args, kwargs) = op.outputs, draw
        noise = out._replace(buffer=Buffer("random", next(serial), out.buffer.device), offset=0)
        ops.insert(first_free, Op(target, (noise, *args), kwargs, (), (noise,), op.rng, op.where))
        first_free += 1
        if op.writes:
            ops.append(Op(aten.copy_.default, (out, noise), writes=(out,), where=op.where))
        else:
            ops.append(Op(aten.clone.default, (noise,), results=(out,), where=op.where))
    return replace(block, ops=ops, branches=[_visit(each, serial) for each in block.branches])


def _as_fill(op: Op) -> tuple[Any, tuple[Any, ...], dict[str, Any]] | None:
    """A draw that needs nothing but a size: its in-place op, and that op's further arguments."""
    if len(op.outputs) != 1 or op.outputs[0].memory_order is None:
        return None
    name = schemas.name_of(op.target).removesuffix("_like")
    named = schemas.arguments(op.target, op.args, op.kwargs)
    generator = {"generator": named.get("generator")}
    if name in IN_PLACE and len(op.reads) == 1:
        return op.target, op.args[1:], op.kwargs
    if name in FILLS:
        return FILLS[name], (), generator
    if name == "randint" and type(named["high"]) is int:
        return getattr(aten.random_, "from"), (named.get("low", 0), named["high"]), generator
    return None
