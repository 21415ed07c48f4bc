"""Makes a predicated step store its own row and state, so that those copies can be fused."""

from __future__ import annotations

from typing import NamedTuple

import torch

from torchrl_ext.fusion.ir.ops import Buffer, View
from torchrl_ext.fusion.ir.traces import StepResult
from torchrl_ext.fusion.ir.tree import Block, Tree
from torchrl_ext.fusion.passes.emitter import Emitter
from torchrl_ext.fusion.passes.instructions import state_allocations, state_moves

aten = torch.ops.aten

ALIGNMENT = 16


class WrittenBack(NamedTuple):
    """A step that leaves nothing to do after its ops.

    Attributes:
        tree: Its one block.
        packed: The bytes of the row, so that one copy can keep all of it.
        columns: Where each entry of the row lies in those.
        position: A counter that each step raises by one, for whoever keeps the rows.
    """

    tree: Tree
    packed: View
    columns: list[View]
    position: View


def write_back(tree: Tree, device: torch.device) -> WrittenBack:
    ((layout, block),) = tree.roots.items()
    result, state = block.end, state_allocations(tree, layout)
    assert isinstance(result, StepResult)
    emitter, buffer, nbytes = Emitter(device, "written"), Buffer("control", "row", device), 0
    emitter.ops, columns = list(block.ops), []
    for value in result.row:
        column = View.dense(buffer, value.dtype, value.size)
        columns.append(column._replace(offset=nbytes // value.dtype.itemsize))
        nbytes += -(-column.extent // ALIGNMENT) * ALIGNMENT
        emitter.put(columns[-1], value)
    nbytes = max(nbytes, ALIGNMENT)
    position = View.dense(Buffer("control", "position", device), torch.int64, (1,))
    emitter.put(position, emitter.emit(aten.add.Scalar, position, position, 1))

    moves = {to: source for to, source in state_moves(tree, result).items() if to != source}
    for target, source in moves.items():
        if source.buffer in state:  # One move may overwrite what another reads.
            moves[target] = emitter.emit(aten.clone.default, source, source)
    for target, source in moves.items():
        emitter.put(target, source)
    sources = tuple(view.buffer for view in layout.slots)
    result = result._replace(row=(), carry=tuple(layout.carry.carried), sources=sources)
    written = tree.with_roots({layout: Block(emitter.ops, result)})
    written.capacity = {**tree.capacity, buffer: nbytes}
    return WrittenBack(written, View.dense(buffer, torch.uint8, (nbytes,)), columns, position)
