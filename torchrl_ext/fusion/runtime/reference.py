"""Runs one step of a tree as it was traced: no pass, no generated code, and torch's own kernels."""

from __future__ import annotations

from collections import deque
from collections.abc import Hashable
from functools import partial
from typing import NamedTuple

import torch
from tensordict import TensorDictBase
from torch import Tensor

from torchrl_ext.fusion.ir.interpreter import allocate, bind, bind_guard
from torchrl_ext.fusion.ir.ops import Buffer, Constant, Guard, View
from torchrl_ext.fusion.ir.traces import Layout
from torchrl_ext.fusion.ir.tree import Block, Sizes, Tree
from torchrl_ext.fusion.ir.tree_spec import dense_copy, flatten, unflatten
from torchrl_ext.fusion.trace.callbacks import RecordedCall


class Outcome(NamedTuple):
    """All that a step gives. `given` are the arguments of its callbacks."""

    row: TensorDictBase
    carry: TensorDictBase
    given: list[TensorDictBase]
    slots: list[Tensor] | None


def run_reference(
    tree: Tree,
    layout: Layout,
    slots: list[Tensor],
    carry: list[Tensor],
    calls: list[RecordedCall] | None,
    outcomes: dict[Block, Hashable],
) -> Outcome | None:
    """It writes in the storages of `slots`, and draws from the real generators.

    It notes the outcome of each guard in `outcomes`, and follows those that are there already.
    Callbacks are answered from `calls`, or made if that is None.

    Returns:
        None if no trace holds, or if the one that does makes other calls than these.
    """
    storages: dict[Buffer, torch.UntypedStorage] = {}
    views = (*layout.slots, *layout.carry.carried)
    for view, value in zip(views, (*slots, *map(dense_copy, carry)), strict=True):
        storages.setdefault(view.buffer, value.untyped_storage())

    def tensor(view: View) -> Tensor:
        buffer = view.buffer
        if not view.numel:
            return view.empty()
        if isinstance(buffer.name, Constant):
            return view.over(buffer.name.tensor.untyped_storage())
        if buffer not in storages:
            storages[buffer] = allocate(tree.capacity[buffer], buffer.device)
        return view.over(storages[buffer])

    block, pending = tree.roots[layout], deque(calls or ())
    sizes: Sizes = ()
    given: list[TensorDictBase] = []
    while True:
        for op, dead in zip(block.ops, _dying(block), strict=True):
            bind(block.variant(op, sizes), tensor)()
            for buffer in dead:
                storages.pop(buffer, None)
        if not isinstance(end := block.end, Guard):
            break
        op = block.variant(end.op, sizes)
        received: list[Tensor] = []
        if end.kind != "callback":
            if block not in outcomes:
                outcomes[block] = bind_guard(end, op, tensor)()
            outcome = outcomes[block]
        elif calls is None or (pending and pending[0].callback is op.target):
            given.append(unflatten(op.kwargs["spec"], map(tensor, op.args)))
            answer = op.target if calls is None else partial(pending.popleft().repeat, op.target)
            result = answer(given[-1].clone())
            outcome, received = flatten(result, layout.carry.strides is not None)
        else:
            return None
        if (following := block.branch(sizes, outcome)) is None:
            return None
        block, sizes = following, (*sizes, outcome) if end.sizes else sizes
        for i, value in enumerate(received):
            tensor(block.ops[0].outputs[i]).copy_(value)
    pairs = zip(end.layout.slots, end.sources, strict=True)
    return Outcome(
        unflatten(end.row_spec, map(tensor, end.row)),
        unflatten(end.layout.carry, map(tensor, end.carry)),
        given,
        [tensor(view._replace(buffer=source)) for view, source in pairs],
    )


def _dying(block: Block) -> list[list[Buffer]]:
    """For each op, the temporaries that nothing uses after it."""
    live: set[Buffer] = set()
    for each in block.walk():
        ops = each.all_ops[len(block.ops) if each is block else 0 :]
        live.update(buffer for op in ops for buffer in op.buffers)
        if not isinstance(end := each.end, Guard):
            live.update(end.sources, (view.buffer for view in (*end.row, *end.carry)))
    dying = []
    for op in reversed(block.ops):
        dying.append([each for each in op.buffers if each.kind == "temp" and each not in live])
        live.update(op.buffers)
    return dying[::-1]
