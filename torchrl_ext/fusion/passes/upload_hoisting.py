"""Moves the host's own arithmetic, and the uploads of its results, to the start of their block.

An optimiser works out a few numbers on the host for each parameter. Left where they are, each would
cut the accelerator's ops in two. Moved up, they make one transfer before one device graph.
"""

from __future__ import annotations

from dataclasses import replace

from torchrl_ext.fusion.ir import schemas
from torchrl_ext.fusion.ir.ops import Buffer, Op, is_transfer, on_cpu
from torchrl_ext.fusion.ir.tree import Block, Tree

HOST, UPLOAD, REST = range(3)


def hoist_uploads(tree: Tree) -> Tree:
    return tree.with_roots({layout: _visit(root) for layout, root in tree.roots.items()})


def _visit(block: Block) -> Block:
    ops = block.ops
    if not block.sized and sum(_kind(op) == UPLOAD for op in ops) > 1:
        stages = _stages(ops)
        ops = sorted(ops, key=stages.__getitem__)
    return replace(block, ops=ops, branches=list(map(_visit, block.branches)))


def _kind(op: Op) -> int:
    if op.target is schemas.RECEIVE or all(map(on_cpu, op.buffers)):
        return HOST
    return UPLOAD if is_transfer(op) and on_cpu(op.reads[0].buffer) else REST


def _stages(ops: list[Op]) -> dict[Op, int]:
    """No op gets an earlier stage than one that it has to follow."""
    stages: dict[Op, int] = {}
    read: dict[Buffer, int] = {}
    written: dict[Buffer, int] = {}
    for op in ops:
        outputs = [*(view.buffer for view in op.outputs), *filter(None, [op.rng])]
        after = [written.get(b, HOST) for b in op.buffers] + [read.get(b, HOST) for b in outputs]
        stages[op] = stage = max([_kind(op), *after])
        read.update((buffer, max(stage, read.get(buffer, HOST))) for buffer in op.buffers)
        written.update(dict.fromkeys(outputs, stage))
    return stages
