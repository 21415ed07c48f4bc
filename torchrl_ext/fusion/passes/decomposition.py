"""Rewrites the ops of an accelerator that would use the host inside their kernel.

A device graph cannot hold an upload or a read. So each is either taken out, or made an op of its
own, which constant folding may then remove.
"""

from __future__ import annotations

from dataclasses import replace

import torch

from torchrl_ext.devices import CPU
from torchrl_ext.fusion.ir import schemas
from torchrl_ext.fusion.ir.ops import Constant, Op, View, map_views, on_cpu
from torchrl_ext.fusion.ir.tree import Tree
from torchrl_ext.fusion.passes.emitter import Emitter

aten = torch.ops.aten

# These take tensors from the CPU, and upload them by themselves.
UPLOADING = {"index", "index_put", "index_put_", "_index_put_impl_", "where", "copy_"}


def decompose(tree: Tree) -> Tree:
    emitter = Emitter(CPU.torch, "decomposed")

    def rewrite(op: Op) -> list[Op]:
        if not op.outputs or on_cpu(op.outputs[0].buffer) or op.target is schemas.RECEIVE:
            return [op]
        emitter.ops, emitter.device = [], op.outputs[0].buffer.device
        name = schemas.name_of(op.target)
        if name == "normal":
            _normal(op, emitter)
        elif _fills_by_mask(op):
            _fill_by_mask(op, emitter)
        elif name in UPLOADING:
            _upload_operands(op, emitter)
        elif schemas.arguments(op.target, op.args, op.kwargs).get("dropout_p") == 0:
            _attention_without_dropout(op, emitter)
        else:
            return [op]
        return [replace(each, where=op.where) for each in emitter.ops]

    return tree.map_ops(rewrite)


def _normal(op: Op, emitter: Emitter) -> None:
    """Only `normal_` can be captured everywhere.

    The other forms read the smallest deviation back to check it, and on an NPU launch nothing.
    """
    named, out = schemas.arguments(op.target, op.args, op.kwargs), op.outputs[0]
    mean, std = named["mean"], named["std"]
    noise = emitter.emit(aten.empty.memory_format, out, out.size)
    arguments = (noise, 0.0, 1.0 if isinstance(std, View) else std)
    options = {"generator": named["generator"]}
    emitter.ops.append(Op(aten.normal_.default, arguments, options, writes=(noise,), rng=op.rng))
    if isinstance(std, View):
        noise = emitter.emit(aten.mul.Tensor, out, noise, std)
    if op.writes:
        emitter.put(out, emitter.emit(aten.add.Tensor, out, noise, mean))
    else:
        emitter.ops.append(Op(aten.add.Tensor, (noise, mean), results=(out,)))


def _fills_by_mask(op: Op) -> bool:
    """Whether it is `x[mask] = value` with one value, and a mask on the same device."""
    if "index_put" not in schemas.name_of(op.target):
        return False
    named = schemas.arguments(op.target, op.args, op.kwargs)
    indices = [index for index in named["indices"] if index is not None]
    if len(indices) != 1 or named["accumulate"] or named["values"].numel != 1:
        return False
    return indices[0].dtype is torch.bool and not on_cpu(indices[0].buffer)


def _fill_by_mask(op: Op, emitter: Emitter) -> None:
    """As a selection. torch would read either the value or the number of elements."""
    (target, indices, value), out = op.args[:3], op.outputs[0]
    first, mask = next((i, index) for i, index in enumerate(indices) if index is not None)
    rest = len(target.size) - first - len(mask.size)
    mask = mask._replace(size=(*mask.size, *[1] * rest), stride=(*mask.stride, *[0] * rest))
    value = value._replace(size=(), stride=())
    if on_cpu(value.buffer) or value.dtype is not out.dtype:
        value = emitter.emit(aten._to_copy.default, value._replace(dtype=out.dtype), value)
    if op.writes:
        emitter.put(out, emitter.emit(aten.where.self, out, mask, value, target))
    else:
        emitter.ops.append(Op(aten.where.self, (mask, value, target), results=(out,)))


def _upload_operands(op: Op, emitter: Emitter) -> None:
    def uploaded(view: View) -> View:
        is_mask = view.dtype in (torch.bool, torch.uint8) and "index" in schemas.name_of(op.target)
        if not on_cpu(view.buffer) or not view.numel or is_mask:  # A mask would be read back.
            return view
        # The accelerator may have no float64.
        like = view._replace(dtype=op.outputs[0].dtype) if view.dtype is torch.float64 else view
        return emitter.emit(aten._to_copy.default, like, view)

    args = map_views(uploaded, op.args, tuple)
    emitter.ops.append(replace(op, args=args))


def _attention_without_dropout(op: Op, emitter: Emitter) -> None:
    """CUDA's kernel returns the seed of its dropout on the CPU. Without dropout, any will do."""
    seeds = [view for view in op.results if view is not None and on_cpu(view.buffer)]
    results = tuple(None if view in seeds else view for view in op.results)
    emitter.ops.append(replace(op, results=results, rng=None))
    for view in seeds:
        zero = Constant(view.empty().zero_()).view
        emitter.ops.append(Op(aten.clone.default, (zero,), results=(view,)))
