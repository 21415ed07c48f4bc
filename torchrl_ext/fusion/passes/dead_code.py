"""Drops the ops whose results nothing uses."""

from __future__ import annotations

from dataclasses import replace

from torchrl_ext.fusion.ir.ops import Buffer, Guard, Op
from torchrl_ext.fusion.ir.tree import Block, Tree


def eliminate_dead_code(tree: Tree) -> Tree:
    return tree.with_roots({layout: _prune(root)[0] for layout, root in tree.roots.items()})


def step_back(live: set[Buffer], op: Op) -> None:
    """Turn the buffers that are needed after an op into those that are needed before it."""
    live.update(op.buffers)
    live.difference_update(view.buffer for view in op.results if view is not None)


def _prune(block: Block) -> tuple[Block, set[Buffer]]:
    """The block without its dead ops, and the buffers that it needs from earlier blocks."""
    pruned = [_prune(branch) for branch in block.branches]
    live = {buffer for _, needed in pruned for buffer in needed}
    if isinstance(block.end, Guard):
        live.update(block.end.op.buffers)
    else:
        live.update(block.end.sources, (view.buffer for view in (*block.end.row, *block.end.carry)))
    ops = []
    for op in reversed(block.ops):
        used = any(view.buffer in live or view.buffer.kind != "temp" for view in op.outputs)
        # An op without outputs is an assertion. A random op advances its generator.
        if used or not op.outputs or op.rng is not None:
            ops.append(op)
            step_back(live, op)
    return replace(block, ops=ops[::-1], branches=[branch for branch, _ in pruned]), live
