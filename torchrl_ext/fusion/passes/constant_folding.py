"""Takes uploads out of a step where what they carry is the same at every step.

A device graph cannot hold an upload. Yet steps are full of them, as in `x[:, [0, 2]]`. What the CPU
computes from constants is worked out here, and put on the accelerator once. State on the CPU that
is loop-invariant, such as a list of indices, gets a copy that is uploaded before each run.
The CPU's ops are left for dead code elimination to drop.
"""

from __future__ import annotations

from dataclasses import replace

import torch

from torchrl_ext.fusion.ir import schemas
from torchrl_ext.fusion.ir.interpreter import try_out
from torchrl_ext.fusion.ir.ops import Buffer, Constant, Op, View, is_transfer, map_views, on_cpu
from torchrl_ext.fusion.ir.tree import Block, Tree
from torchrl_ext.fusion.passes.instructions import invariant_buffers

aten = torch.ops.aten

Known = dict[Buffer, torch.UntypedStorage]  # The temporaries whose contents are known here.


def fold_constants(tree: Tree, hoist: bool = False) -> Tree:
    """`hoist` is as for `schedule`."""
    roots = {
        layout: _fold(root, {}, invariant_buffers(tree, layout) if hoist else set())
        for layout, root in tree.roots.items()
    }
    return tree.with_roots(roots)


def _fold(block: Block, known: Known, invariant: set[Buffer]) -> Block:
    ops = []
    for op in block.ops:
        fixed = op not in block.variants and op.target is not schemas.RECEIVE
        if fixed and not all(on_cpu(view.buffer) for view in op.outputs):
            op = _substitute(op, known, invariant)
        elif fixed and op.outputs and _is_constant(op, known):
            _evaluate(op, known)
        else:
            for view in op.writes:
                known.pop(view.buffer, None)
        ops.append(op)
    return replace(
        block, ops=ops, branches=[_fold(b, dict(known), invariant) for b in block.branches]
    )


def _is_constant(op: Op, known: Known) -> bool:
    return op.rng is None and all(
        on_cpu(view.buffer) and (view.buffer.kind == "const" or view.buffer in known)
        for view in op.reads
    )


def _evaluate(op: Op, known: Known) -> None:
    """What it writes in place is copied first, as another branch may need the old contents."""

    def storage(buffer: Buffer) -> torch.UntypedStorage:
        constant = buffer.name
        return (
            constant.tensor.untyped_storage() if isinstance(constant, Constant) else known[buffer]
        )

    scratch = try_out([op], storage, op.outputs)
    known.update((view.buffer, scratch(view).untyped_storage()) for view in op.outputs)


def _substitute(op: Op, known: Known, invariant: set[Buffer]) -> Op:
    """An op of an accelerator, reading constants or uploaded state in place of the CPU's memory."""
    if is_transfer(op):
        (source,), (out,) = op.reads, op.outputs
        if source.buffer in known:
            value = source.over(known[source.buffer]).to(out.dtype).to(out.buffer.device)
            return Op(aten.clone.default, (Constant(value).view,), results=(out,), where=op.where)
        if source.buffer in invariant and source.dtype == out.dtype:
            copy = source._replace(buffer=Buffer("uploaded", source.buffer.name, out.buffer.device))
            return Op(aten.clone.default, (copy,), results=(out,), where=op.where)

    def constant(view: View) -> View:
        return Constant(view.over(known[view.buffer])).view if view.buffer in known else view

    folded = any(view.buffer in known for view in op.reads)
    return replace(op, args=map_views(constant, op.args, tuple)) if folded else op
