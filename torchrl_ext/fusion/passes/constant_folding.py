"""Works out once what a step computes on the CPU from constants, as a device graph cannot."""

from __future__ import annotations

from dataclasses import replace

import torch

from torchrl_ext.fusion.errors import NeedsHost
from torchrl_ext.fusion.ir.interpreter import Scratch, bind
from torchrl_ext.fusion.ir.ops import Buffer, Constant, Op, View, map_views
from torchrl_ext.fusion.ir.tree import Tree


def fold_constants(tree: Tree, device: torch.device) -> Tree:
    """A predicated tree in which every op runs on `device`.

    Raises:
        NeedsHost: Some op on another device depends on more than constants.
    """
    roots = {at: replace(root, ops=_fold(root.ops, device)) for at, root in tree.roots.items()}
    return tree.with_roots(roots)


def _fold(ops: list[Op], device: torch.device) -> list[Op]:
    folded: list[Op] = []
    known: set[Buffer] = set()
    remaining = []
    for op in ops:
        local = all(view.buffer.device == device for view in (*op.reads, *op.outputs))
        if (
            local
            or not all(v.buffer.kind == "const" or v.buffer in known for v in op.reads)
            or op.rng
        ):
            remaining.append(op)
        else:
            folded.append(op)
            known.update(view.buffer for view in op.outputs)
    scratch = Scratch(folded, lambda buffer: buffer.name.tensor.untyped_storage())  # type: ignore[attr-defined]
    for op in folded:
        bind(op, scratch)()

    def constant(view: View) -> View:
        if view.buffer not in known:
            return view
        value = Constant(scratch(view))
        return View.of(Buffer("const", value, view.buffer.device), value.tensor)

    result = [
        Op(torch.ops.aten.clone.default, (constant(view),), results=(view,))
        for op in folded
        for view in op.outputs
        if view.buffer.device == device
    ]
    known = {buffer for buffer in known if buffer.device != device}
    for op in remaining:
        args = tuple(map_views(constant, argument, tuple) for argument in op.args)
        op = Op(op.target, args, op.kwargs, op.results, op.writes, op.rng, op.where)
        if any(
            v.buffer.device != device and v.buffer.kind != "const" for v in (*op.reads, *op.outputs)
        ):
            raise NeedsHost(f"{op.where} uses a tensor on another device")
        result.append(op)
    return result
