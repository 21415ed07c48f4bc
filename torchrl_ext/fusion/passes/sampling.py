"""Opens `multinomial` up, so that a compiler can fuse its arithmetic with the ops around it."""

from __future__ import annotations

from dataclasses import replace

import torch

from torchrl_ext.fusion.ir import schemas
from torchrl_ext.fusion.ir.ops import Guard, Op, View
from torchrl_ext.fusion.ir.tree import Block, Tree
from torchrl_ext.fusion.passes.emitter import Emitter

aten = torch.ops.aten


def expand_multinomial(tree: Tree, device: torch.device) -> Tree:
    """One sample is the argmax of the weights over exponential noise, as in torch's own kernels.

    Their check of the weights becomes a guard. So bad weights hand the step to Python, and torch
    raises its own error.
    """
    emitter = Emitter(device, "sampled")
    return tree.with_roots({layout: _visit(root, emitter) for layout, root in tree.roots.items()})


def _visit(block: Block, emitter: Emitter) -> Block:
    if block.sized:
        return block
    at = next((i for i, op in enumerate(block.ops) if _takes_one(op, emitter.device)), None)
    if at is None:
        return replace(block, branches=[_visit(branch, emitter) for branch in block.branches])
    op = block.ops[at]
    weights, out = op.args[0], op.outputs[0]
    emitter.ops = block.ops[:at]
    guard = Guard("value", Op(aten._local_scalar_dense.default, (_valid(weights, emitter),)), True)
    head, emitter.ops = Block(emitter.ops, guard, edges={((), True): 0}), []
    noise = emitter.emit(aten.empty_like.default, weights, weights)
    draw = Op(aten.exponential_.default, (noise,), op.kwargs, (), (noise,), op.rng, op.where)
    emitter.ops.append(draw)
    scores = emitter.emit(aten.div.Tensor, weights, weights, noise)
    emitter.ops.append(Op(aten.argmax.default, (scores, -1, True), results=(out,), where=op.where))
    head.branches.append(_visit(replace(block, ops=emitter.ops + block.ops[at + 1 :]), emitter))
    return head


def _takes_one(op: Op, device: torch.device) -> bool:
    return (
        op.target is aten.multinomial.default
        and schemas.arguments(op.target, op.args, op.kwargs)["num_samples"] == 1
        and op.args[0].contiguous
        and op.args[0].buffer.device == device
    )


def _valid(weights: View, emitter: Emitter) -> View:
    """Whether no weight is negative, infinite or NaN, and every row has one above zero."""
    emit, flags = emitter.emit, weights._replace(dtype=torch.bool)
    rows, scalar = flags._replace(size=(*flags.size[:-1], 1)), flags._replace(size=())
    bounds = (
        emit(aten.ge.Scalar, flags, weights, 0),
        emit(aten.lt.Scalar, flags, weights, torch.inf),
    )
    some = emit(aten.any.dim, rows, emit(aten.gt.Scalar, flags, weights, 0), -1, True)
    each = emit(
        aten.logical_and.default, flags, emit(aten.logical_and.default, flags, *bounds), some
    )
    return emit(aten.all.default, scalar, each)
